"""An output directory: which run it holds, who is writing to it, and which of its checkpoints are complete."""

import json
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import TypedDict

from filelock import BaseFileLock, FileLock, Timeout
from transformers import TrainingArguments

from ..checkpoint_files import CARD_NAME, STAGING_PREFIX, create_staging_directory, has_weights
from ..configuration_hhrrs import RERANKER_FIELDS, HHRRSConfig, get_earlier_settings
from ..reviews import UserInputError

_RECORD_NAME = "run.json"
_MANIFEST_NAME = "manifest.json"
_LOCK_NAME = "_train.lock"
_LENGTH_LIMITS = ("max_review_length", "max_summary_length")  # a new run takes them from its data
_CHANGED_DEFAULTS = ("rating_weight",)


class RunIdentity(TypedDict):
    """What distinguishes one run from another. `run.json` stores it, and each checkpoint's manifest repeats it."""

    data: str  # the fingerprint of the training reviews and of any extra history
    model: dict[str, object]
    training: dict[str, object]


def _read_identity(path: Path) -> RunIdentity | None:
    """Reads the identity in the record or manifest at `path`. Returns None if the file is missing or damaged.

    The settings that earlier format versions had no name for are filled in, and those of their reranker dropped.
    """
    try:
        stored = json.loads(path.read_bytes())
        model_settings = get_earlier_settings(1) | stored["model"]
        model_settings = {name: value for name, value in model_settings.items() if name not in RERANKER_FIELDS}
        return RunIdentity(data=stored["data"], model=model_settings, training=stored["training"])
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        return None


def _write_json_durably(path: Path, content: Mapping[str, object]) -> None:
    with create_staging_directory(path.parent) as staging:
        with (staging / path.name).open("w") as file:
            file.write(json.dumps(content, indent=2) + "\n")
            file.flush()
            os.fsync(file.fileno())  # or a power failure can leave the renamed file empty
        os.replace(staging / path.name, path)


def write_manifest(checkpoint: Path, identity: RunIdentity) -> None:
    """Marks `checkpoint` as a complete one of the run `identity`. Call it once every rank has written its files."""
    sizes = {path.name: path.stat().st_size for path in checkpoint.iterdir() if path.is_file()}
    sizes.pop(CARD_NAME, None)
    _write_json_durably(checkpoint / _MANIFEST_NAME, {**identity, "sizes": sizes})


def remove_manifest(checkpoint: Path) -> None:
    (checkpoint / _MANIFEST_NAME).unlink(missing_ok=True)


def _read_complete_checkpoint(checkpoint: Path) -> RunIdentity | None:
    """Returns the run identity of `checkpoint`, or None unless each file in its manifest has the recorded size."""
    identity = _read_identity(checkpoint / _MANIFEST_NAME)
    if identity is None:
        return None
    sizes = json.loads((checkpoint / _MANIFEST_NAME).read_bytes()).get("sizes")
    is_complete = sizes is not None and all(
        (checkpoint / name).is_file() and (checkpoint / name).stat().st_size == size for name, size in sizes.items()
    )
    return identity if is_complete else None


def get_checkpoint_step(checkpoint: Path) -> int:
    return int(checkpoint.name.partition("-")[2])


def _check_not_file(directory: Path) -> None:
    if directory.is_file():
        raise UserInputError(f"output_dir must be a directory, but {directory} is a file.")


class OutputLock:
    """Keeps other trainers out of an output directory. It is reentrant within a thread, and ends with the process."""

    def __init__(self) -> None:
        self._lock: BaseFileLock | None = None

    def acquire(self, args: TrainingArguments) -> None:
        """Locks `args.output_dir`, on the main process."""
        if self._lock is not None or args.process_index != 0:
            return
        directory = Path(str(args.output_dir))
        _check_not_file(directory)
        lock = FileLock(directory.resolve() / _LOCK_NAME, is_singleton=True)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise UserInputError(f"{directory} is in use by another training run. Choose another output_dir.") from None
        self._lock = lock

    def release(self) -> None:
        if self._lock is not None:
            self._lock.release()
            self._lock = None


class RunDirectory:
    """The state of an output directory at the time when this object is created."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        _check_not_file(self.path)
        checkpoints = (path for path in self.path.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name))
        self.checkpoints = sorted(checkpoints, key=get_checkpoint_step)
        self.complete_checkpoints = [path for path in self.checkpoints if _read_complete_checkpoint(path)]
        self.has_model = has_weights(self.path)
        self.identity = _read_identity(self.path / _RECORD_NAME)
        if self.identity is None and self.complete_checkpoints and (self.path / _RECORD_NAME).exists():  # it is damaged
            self.identity = _read_complete_checkpoint(self.complete_checkpoints[-1])

    def is_interrupted(self, identity: RunIdentity) -> bool:
        """Returns whether the run `identity` started here, and did not finish."""
        return self.identity == identity and not self.has_model

    def get_inherited_settings(self) -> dict[str, object]:
        """Returns the settings that a resumed run keeps, although their defaults have changed since it started."""
        if not (self.identity and self.complete_checkpoints):
            return {}
        changed_names = [name for name, value in get_earlier_settings(1).items() if value != getattr(HHRRSConfig, name)]
        return {name: self.identity["model"][name] for name in (*changed_names, *_CHANGED_DEFAULTS, *_LENGTH_LIMITS)}

    def get_inherited_starter_corpus(self) -> bool | None:
        """Returns whether the run that would be resumed trains on the starter corpus, or None if there is none."""
        if not (self.identity and self.complete_checkpoints):
            return None
        return "starter_corpus" in self.identity["training"]

    def select_checkpoint(self, identity: RunIdentity, resume: str | Path | bool | None) -> Path | None:
        """Returns the checkpoint that `resume`, the value of `resume_from_checkpoint`, stands for.

        Raises:
            UserInputError: The run `identity` would resume or overwrite another run.
        """
        has_saved_state = self.has_model or bool(self.complete_checkpoints if self.identity else self.checkpoints)
        if has_saved_state and not (resume and self.identity):
            advice = ", or pass resume_from_checkpoint to resume that run" if self.identity else ""
            if self.identity and self.identity["data"] != identity["data"]:
                advice = ": the training data or the history have changed, so that run cannot be resumed"
            raise UserInputError(f"{self.path} already holds a run. Choose another output_dir{advice}.")
        if not resume:
            return None
        if has_saved_state and self.identity:
            _check_resumable(self.path, self.identity, identity)
        if resume is True:
            if self.has_model and not self.complete_checkpoints:
                raise UserInputError(f"{self.path} holds a finished model, and no checkpoint to resume from.")
            return self.complete_checkpoints[-1] if self.complete_checkpoints else None
        if (checkpoint_identity := _read_complete_checkpoint(Path(resume))) is None:
            raise UserInputError(
                f"resume_from_checkpoint={resume} is not a complete checkpoint. Pass true for the last complete one."
            )
        _check_resumable(Path(resume), checkpoint_identity, identity)
        return Path(resume)

    def initialize_run(self, identity: RunIdentity) -> None:
        """Records `identity`, and deletes the saves that an earlier attempt did not finish. Call it under the lock."""
        for directory in {*self.checkpoints, *self.path.glob(f"{STAGING_PREFIX}*")} - set(self.complete_checkpoints):
            shutil.rmtree(directory)
        _write_json_durably(self.path / _RECORD_NAME, identity)


def _check_resumable(path: Path, stored: RunIdentity, current: RunIdentity) -> None:
    if stored["data"] != current["data"]:
        raise UserInputError(
            f"Cannot resume {path}: the training data or the history have changed. To fine-tune on the new data, pass "
            "a checkpoint as model_name_or_path, with another output_dir."
        )
    changes = [
        f"{name} was {value}, and is now {current['model'].get(name)}"
        for name, value in stored["model"].items()
        if current["model"].get(name) != value
    ]
    if changes:
        raise UserInputError(f"Cannot resume {path}: {'; '.join(changes)}.")
