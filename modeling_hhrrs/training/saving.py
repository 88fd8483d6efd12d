"""Saving a trainer's checkpoints, so that an interruption at any time leaves a complete one."""

import logging
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from accelerate.utils import wait_for_everyone
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import rotate_checkpoints

from ..checkpoint_files import CARD_NAME, compute_weights_digest, create_staging_directory, replace_checkpoint
from ..modeling_hhrrs import HHRRSForConditionalGeneration
from ..reviews import UserInputError
from .model_card import TrainingSummary, write_model_card
from .pushing import CheckpointUploader
from .runs import RunDirectory, RunIdentity, write_manifest

logger = logging.getLogger(__name__)


@contextmanager
def stage_checkpoint(directory: Path, model: HHRRSForConditionalGeneration, summary: TrainingSummary) -> Iterator[Path]:
    """Yields a directory to save `model` in, and then moves its files into `directory`, with the card of `summary`."""
    with create_staging_directory(directory) as staging:
        yield staging
        if not any(staging.iterdir()):  # under FSDP, transformers saves only a full state dict here
            return
        if summary.is_adapter:  # PEFT saves nothing but the adapter's weights
            model.save_private_files(staging)
        for name in "training_args.bin", CARD_NAME:  # a pickle that can hold a token, and PEFT's boilerplate
            (staging / name).unlink(missing_ok=True)
        write_model_card(directory, summary, compute_weights_digest(staging))
        replace_checkpoint(staging, directory)


class CheckpointCallback(TrainerCallback):
    """Marks each checkpoint as complete. Only then does it apply `save_total_limit`, and call `uploader`."""

    def __init__(self, save_total_limit: int | None, uploader: CheckpointUploader) -> None:
        self._save_total_limit = save_total_limit
        self._uploader = uploader
        self._own_directories: set[Path] = set()  # the trainer may train in these again without resuming

    def start_run(
        self,
        args: TrainingArguments,
        model: HHRRSForConditionalGeneration,
        directory: Path,
        identity: RunIdentity,
        resume: str | Path | bool | None,
    ) -> Path | None:
        """Records the run `identity` of `model` in `directory`, and returns the checkpoint that `resume` selects."""
        run, checkpoint = RunDirectory(directory), None
        if resume or directory not in self._own_directories:
            checkpoint = run.select_checkpoint(identity, resume)
        self._own_directories.add(directory)
        self._model, self._directory, self._identity, self._resumed_checkpoint = model, directory, identity, checkpoint
        self._uploader.wait_until_idle()  # its snapshot would be deleted as an unfinished save
        wait_for_everyone()
        if args.should_save:
            run.initialize_run(identity)
        if checkpoint and args.process_index == 0:
            logger.warning("Resuming from %s.", checkpoint)
        return checkpoint

    def on_train_begin(self, *args: object, **kwargs: object) -> None:
        if self._resumed_checkpoint is not None:  # transformers has loaded only its weights
            self._model.load_private_files(self._resumed_checkpoint)

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object) -> None:
        checkpoint = self._directory / f"checkpoint-{state.global_step}"
        wait_for_everyone()
        if args.should_save:
            write_manifest(checkpoint, self._identity)
            best_checkpoint = state.best_model_checkpoint
            rotate_checkpoints(str(self._directory), self._save_total_limit, best_checkpoint, use_mtime=True)
        self._uploader.upload_in_background(checkpoint)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        # Rotation keeps both the last checkpoint and the best one.
        if args.should_save and self._save_total_limit == 1 and state.best_model_checkpoint is not None:
            for checkpoint in RunDirectory(self._directory).checkpoints:
                if not checkpoint.samefile(state.best_model_checkpoint):
                    shutil.rmtree(checkpoint)


class TimedSaveCallback(TrainerCallback):
    """Adds a checkpoint where none was saved for `seconds`. For one process only, since the ranks' clocks differ."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.last_save_time = time.monotonic()

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        if args.save_strategy != "no" and time.monotonic() - self.last_save_time >= self.seconds:
            control.should_save = True

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object) -> None:
        self.last_save_time = time.monotonic()


def check_deepspeed_config(config: Mapping[str, Mapping[str, object]]) -> None:
    """Refuses a DeepSpeed `config` under which a save would hold each rank's shards, and no complete weights."""
    zero_config = config.get("zero_optimization", {})
    if zero_config.get("stage") == 3 and not zero_config.get("stage3_gather_16bit_weights_on_model_save"):
        raise UserInputError("DeepSpeed's stage 3 needs stage3_gather_16bit_weights_on_model_save to be true.")
