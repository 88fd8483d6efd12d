"""Estimates a run's training time before it starts, from a few steps of a model that is then discarded."""

import math
import tempfile
from time import monotonic

import pyarrow as pa
import pyarrow.compute as pc
from transformers import PrinterCallback, TrainerCallback, TrainingArguments

from ..data.tables import sample_evenly
from ..history_timelines import HistorySource
from ..runtime.memory import retain_freed_memory
from ..training.arguments import copy_arguments
from ..training.dataset import select_labelled_rows
from ..training.runner import TrainingJob, initialize_job_model
from ..training.runs import RunDirectory, get_checkpoint_step
from ..training.trainer import HHRRSTrainer

_MEASURED_STEP_COUNT = 3
# Two epochs, of which the first is the warm-up, and nothing is saved, reported or uploaded.
_PROBE_ARGUMENTS = {
    "num_train_epochs": 2,
    "max_steps": -1,
    "save_strategy": "no",
    "eval_strategy": "no",
    "eval_on_start": False,
    "load_best_model_at_end": False,
    "early_stopping_patience": None,
    "push_to_hub": False,
    "report_to": [],
    "disable_tqdm": True,
    "dataloader_drop_last": False,
}


class _EpochTimer(TrainerCallback):
    """Holds the duration of the last epoch as `seconds`."""

    def on_epoch_begin(self, *args: object, **kwargs: object) -> None:
        self.start_time = monotonic()

    def on_epoch_end(self, *args: object, **kwargs: object) -> None:
        self.seconds = monotonic() - self.start_time


def estimate_training_seconds(
    job: TrainingJob, reviews: pa.Table, history: HistorySource, rating_scale: int | None
) -> float:
    """Estimates the time of the steps of `job` after its last checkpoint, with `reviews` as its training split."""
    retain_freed_memory()
    model = initialize_job_model(job, rating_scale)
    rows = select_labelled_rows(reviews, model.config.rating_task)
    arguments = job.training_arguments
    step_size = arguments.train_batch_size * arguments.gradient_accumulation_steps
    step_count = _count_remaining_steps(arguments, steps_per_epoch=math.ceil(len(rows) / step_size))
    if not step_count:
        return 0.0
    # Evenly spaced in length, so that a few steps have the mean length of all.
    lengths = pa.table({"row": rows, "length": pc.utf8_length(reviews["text"]).take(rows)}).sort_by("length")
    sample = reviews.take(sample_evenly(lengths, min(step_count, _MEASURED_STEP_COUNT) * step_size)["row"])
    timer = _EpochTimer()
    with tempfile.TemporaryDirectory(prefix="hhrrs-") as directory:
        probe_arguments = copy_arguments(arguments, **_PROBE_ARGUMENTS, output_dir=directory)
        trainer = HHRRSTrainer(
            model, probe_arguments, train_dataset=sample, callbacks=[timer], history=history, rating_scale=rating_scale
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return step_count * timer.seconds / math.ceil(len(sample) / step_size)


def _count_remaining_steps(arguments: TrainingArguments, steps_per_epoch: int) -> int:
    total = arguments.max_steps if arguments.max_steps > 0 else math.ceil(arguments.num_train_epochs * steps_per_epoch)
    checkpoints = RunDirectory(str(arguments.output_dir)).complete_checkpoints
    return total - (get_checkpoint_step(checkpoints[-1]) if checkpoints else 0)


def format_duration(seconds: float) -> str:
    return f"{seconds / 3600:.1f} h" if seconds >= 3600 else f"{seconds / 60:.1f} min"
