"""Trains and scores the runs of a study."""

import gc
import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa
import torch

from ..backbone_cpu_kernels import has_fast_bf16
from ..checkpoint_files import read_private_files
from ..data.overwriting import check_data_not_overwritten
from ..data.preparation import drop_near_copies, prepare_data, write_prepared
from ..data.read_options import ReadOptions
from ..data.review_table import ReviewTable
from ..data.splits import Split
from ..data.tables import compute_table_fingerprint, sample_evenly
from ..data.trained_texts import compute_review_digests, read_trained_digests
from ..evaluation.inference import InferenceOptions, Predictor
from ..evaluation.report import create_report
from ..evaluation.runner import predict_reviews
from ..evaluation.selection import select_reviews
from ..evaluation.significance import Scores, get_true_ratings
from ..reviews import UserInputError
from ..runtime.distributed import redirect_stdout_to_stderr
from ..runtime.logging import log_message
from ..training.runner import TrainingJob, run_training
from ..training.saving import TimedSaveCallback
from .baselines import BASELINES
from .directory import StudyDirectory
from .migration import migrate_study
from .plan import Flags, Run, Tables, read_study, select_runs
from .report import REPORT_FILE_NAMES, write_report
from .time_estimate import estimate_training_seconds, format_duration

CHECKPOINT_INTERVAL_SECONDS = 15 * 60


@dataclass
class StudyJob:
    """The arguments of `hhrrs study`.

    Args:
        study: The name of a shipped study, or the path of a YAML file.
        data: The reviews: a file, a directory, a URL or a Hub data set.
        output_dir: The directory for the models, the results and the report.
        only: The names of the tables and rows to run. By default, all.
        split: The split to score.
        max_samples: The maximum number of reviews to score. By default, all.
        overrides: Flags of `hhrrs train` for each row that does not set them, such as `{"max_steps": ["3"]}`.
        read_options: How to read `data`.
        split_rule: How to split `data`, unless it is already split.
    """

    study: str
    data: str
    output_dir: str | Path
    only: Sequence[str] = ()
    split: Literal["validation", "test"] = "test"
    max_samples: int | None = None
    overrides: Flags = field(default_factory=dict)
    read_options: ReadOptions = field(default_factory=ReadOptions)
    split_rule: Split = field(default_factory=Split)

    def __post_init__(self) -> None:
        if self.split not in ("validation", "test"):
            raise UserInputError(f"split must be validation or test, got {self.split!r}.")
        if self.max_samples is not None and self.max_samples < 1:
            raise UserInputError(f"max_samples must be >= 1, got {self.max_samples}.")


def run_study(job: StudyJob) -> str:
    """Trains and scores each selected run that has no result, and updates the report after each.

    Returns:
        The report of all the study's results, as Markdown.
    """
    if (world_size := int(os.environ.get("WORLD_SIZE", 1))) > 1:
        raise UserInputError(
            f"A study runs in one process, but WORLD_SIZE is {world_size}. To use several devices, start one study for "
            "each, with different rows in --only."
        )
    if find_spec("matplotlib") is None:
        raise UserInputError("A study's plots need matplotlib: pip install 'hhrrs[study]'")
    tables = read_study(job.study, job.overrides)
    selected_tables = select_runs(tables, job.only)
    check_data_not_overwritten([Path(job.output_dir, name) for name in REPORT_FILE_NAMES], [job.data, job.study])
    # Reviews do not belong in an output directory, so the copy that every run reads is temporary.
    with tempfile.TemporaryDirectory(prefix="hhrrs-") as data_directory:
        return _StudyRunner(job, tables, Path(data_directory)).run_tables(selected_tables)


class _StudyRunner:
    """Holds what all runs share: the prepared data, the reviews to score and the output directory."""

    def __init__(self, job: StudyJob, tables: Tables, data_directory: Path) -> None:
        self.tables = tables
        self.all_runs = [run for runs in tables.values() for run in runs]
        self.data_directory = data_directory

        prepared = prepare_data(
            job.data, job.read_options, job.split_rule, required=("text", "summary"), keep_near_copies=True
        )
        log_message(prepared)
        if not len(prepared.splits[job.split]):
            raise UserInputError(f"The {job.split} split is empty, so there is nothing to score.")
        write_prepared(drop_near_copies(prepared), data_directory)
        self.rating_scale = prepared.rating_scale
        self.training_reviews = prepared.splits["train"]
        self.history = ReviewTable(self.training_reviews)

        selection = select_reviews(prepared, job.split, _collect_trained_digests(self.training_reviews, self.all_runs))
        if excluded_count := sum(selection.left_out.values()):
            log_message(f"Not scored: {excluded_count:,} reviews that are training reviews or near copies.")
        self.scored_reviews = sample_evenly(selection.reviews, job.max_samples or len(selection.reviews))

        data_fingerprint = "".join(compute_table_fingerprint(prepared.splits[name]) for name in ("train", "validation"))
        self.directory = StudyDirectory(
            Path(job.output_dir),
            data_fingerprint,
            result_suffix=f"{job.split}-{compute_table_fingerprint(self.scored_reviews)[:6]}",
            true_ratings=get_true_ratings(self.scored_reviews.to_pylist()),
        )
        migrate_study(self.directory.path, self.all_runs, data_fingerprint, selection.reviews["summary"].to_pylist())

    def run_tables(self, selected_tables: Tables) -> str:
        queue = [(table_name, run) for table_name, runs in selected_tables.items() for run in runs]
        for _, run in queue:
            if not self.directory.has_result(run):
                self._create_training_job(run)  # raises for invalid training arguments, before any run trains
        self.directory.path.mkdir(parents=True, exist_ok=True)

        for run_number, (table_name, run) in enumerate(queue, 1):
            if run is selected_tables[table_name][0]:
                self._log_time_estimate(table_name, selected_tables[table_name])
            progress = f"Run {run_number} of {len(queue)}: {run.name}"
            if self.directory.has_result(run):
                log_message(f"{progress}, done already.")
                continue
            log_message(f"{progress}.")
            if self._needs_training(run):
                self._train_model(run)
            self._score_run(run)
            gc.collect()  # a trainer and its model form a reference cycle
            self._write_report()
        return self._write_report()

    def _log_time_estimate(self, table_name: str, runs: Sequence[Run]) -> None:
        # Rows with equal settings share one model.
        untrained_runs = {self.directory.get_model_path(run): run for run in runs if self._needs_training(run)}
        if not untrained_runs:
            return
        log_message(f"Timing a few steps of each model in the table {table_name}.")
        durations = {}
        for run in untrained_runs.values():
            job = self._create_training_job(run)
            durations[run.name] = estimate_training_seconds(job, self.training_reviews, self.history, self.rating_scale)
            gc.collect()
        details = ", ".join(f"{name}: {format_duration(seconds)}" for name, seconds in durations.items())
        log_message(
            f"Estimated training time of the table {table_name}: {format_duration(sum(durations.values()))} "
            f"({details}). Scoring and references are not included."
        )

    def _needs_training(self, run: Run) -> bool:
        return not (run.reference or self.directory.has_result(run) or self.directory.has_model(run))

    def _create_training_job(self, run: Run) -> TrainingJob:
        output_dir = self.data_directory / run.reference if run.reference else self.directory.get_model_path(run)
        flags = run.typed_flags | {"data": str(self.data_directory), "output_dir": str(output_dir)}
        flags["starter_corpus"] = False
        if (bf16 := self.directory.find_inherited_bf16(run, self.all_runs)) is not None:
            flags["bf16"] = bf16
        return TrainingJob.from_flags(flags)

    def _train_model(self, run: Run) -> None:
        bf16 = self.directory.find_inherited_bf16(run, self.all_runs)
        if bf16 not in (None, has_fast_bf16()):
            log_message(
                f"The study keeps its precision, {'bf16' if bf16 else 'fp32'}, which is slower on this machine."
            )
        callbacks = [TimedSaveCallback(CHECKPOINT_INTERVAL_SECONDS)]
        trainer, metrics = run_training(self._create_training_job(run), callbacks)
        device, mixed_precision = trainer.args.device, trainer.args.mixed_precision
        hardware = {
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
            "precision": "fp32" if mixed_precision == "no" else mixed_precision,
        }
        self.directory.write_training_metrics(run, {**metrics, **hardware})

    def _score_run(self, run: Run) -> None:
        if run.reference:
            texts = self.scored_reviews["text"].to_pylist()
            with redirect_stdout_to_stderr():
                predictions = BASELINES[run.reference](self._create_training_job(run), self.training_reviews, texts)
            allow_later_reviews = False
        else:
            options = InferenceOptions(
                str(self.directory.get_model_path(run)),
                use_rating=False,  # the paper's protocol: a prediction does not see the review's own rating
                trust_remote_code=bool(run.typed_flags.get("trust_remote_code")),
            )
            predictor = Predictor(options)
            predictions = predict_reviews(predictor, self.scored_reviews, self.history)
            allow_later_reviews = predictor.allow_later_reviews
        metrics = create_report(
            predictions,
            self.scored_reviews,
            self.history,
            rating_scale=self.rating_scale,
            allow_later_reviews=allow_later_reviews,
        )
        self.directory.write_result(run, metrics, Scores.from_predictions(self.scored_reviews.to_pylist(), predictions))

    def _write_report(self) -> str:
        return write_report(self.tables, self.directory.read_scores, self.directory.path)


def _collect_trained_digests(training_reviews: pa.Table, runs: Sequence[Run]) -> np.ndarray:
    """Collects the digests of `training_reviews`, and of the training reviews of each checkpoint of `runs`.

    All runs are scored on the same reviews, so a review that one of them has seen is excluded for all.
    """
    digests = [compute_review_digests(training_reviews).ravel()]
    for model_name in {str(run.settings["model_name_or_path"]) for run in runs}:
        if (trained_digests := read_trained_digests(read_private_files(Path(model_name)))) is not None:
            digests.append(trained_digests)
    return np.concatenate(digests)
