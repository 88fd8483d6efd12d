"""Writes each row of a file with its prediction."""

import pickle
import sys
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, tee
from pathlib import Path
from typing import IO, NamedTuple

import pyarrow as pa

from ..data.overwriting import check_predictions_path
from ..data.read_options import ReadOptions
from ..data.reading import Reader
from ..data.review_table import ReviewTable
from ..data.tables import create_table
from ..data.writers import check_output_format, write_json_lines, write_rows
from ..reviews import Prediction, Review, UserInputError, batched
from ..runtime.distributed import log_on_main_process
from .inference import InferenceOptions, Predictor
from .prediction_files import get_prediction_columns

_RENAMED_COLUMN_PREFIX = "input_"
_SPOOL_BATCH_SIZE = 10_000


@dataclass
class SummarizationJob:
    """The arguments of `hhrrs summarize`."""

    data: str
    inference: InferenceOptions
    read_options: ReadOptions = field(default_factory=ReadOptions)
    output: Path | None = field(
        default=None, metadata={"help": "A .jsonl, .csv or .parquet file. By default, JSON Lines on stdout."}
    )
    balance_ratings: bool = field(
        default=False, metadata={"help": "Choose ratings after dividing by the training prior, which suits macro F1."}
    )
    num_return_sequences: int | None = field(
        default=None, metadata={"help": "Summaries for each review. All but the first go in `alternatives`."}
    )
    only_missing: bool = field(
        default=False,
        metadata={"help": "Generate only for blank and filler summaries. Adds final_summary and summary_generated."},
    )
    min_confidence: float | None = field(
        default=None,
        metadata={"help": "From 0 to 1. Adds final_summary, which stays empty for a less confident summary."},
    )

    def __post_init__(self) -> None:
        if self.min_confidence is not None and not 0 <= self.min_confidence <= 1:
            raise UserInputError(f"--min_confidence must be between 0 and 1, got {self.min_confidence}.")


class _InputRow(NamedTuple):
    columns: Mapping[str, object]  # as in the source
    review: Review
    kept_summary: str | None  # under `only_missing`, the customer's own summary as in the source


def run_summarization(job: SummarizationJob) -> None:
    """Writes one row for each row of `job.data`, in order. Only the main process writes."""
    if job.output:
        check_output_format(job.output)
        check_predictions_path(job.output, [job.data, job.inference.history], job.inference.model)
    predictor = Predictor(job.inference, job.read_options)
    if job.min_confidence is not None and getattr(predictor.model.config, "confidence_weights", None) is None:
        raise UserInputError(
            f"--min_confidence needs a model with a fitted confidence, but {job.inference.model} has none. "
            "Training fits one on the validation split."
        )
    with tempfile.TemporaryFile() as spool:
        input_rows, row_count, history = _read_input(job, predictor, spool)
        rows_to_predict, rows_to_write = tee(input_rows)
        predictions = predictor.predict(
            map(_get_review_to_predict, rows_to_predict),
            ReviewTable(history),
            row_count,
            balance_ratings=job.balance_ratings,
            num_return_sequences=job.num_return_sequences,
        )
        output_rows = _create_output_rows(job, zip(rows_to_write, predictions, strict=True))
        if not predictor.state.is_main_process:
            deque(output_rows, maxlen=0)
        elif job.output:
            write_rows(output_rows, job.output)
        else:
            write_json_lines(output_rows, sys.stdout.buffer)


def _read_input(
    job: SummarizationJob, predictor: Predictor, spool: IO[bytes]
) -> tuple[Iterator[_InputRow], int, pa.Table]:
    """The rows, their count and the history.

    The data are read once, into `spool`: so a bad row is reported before any prediction, and memory stays bounded.
    """
    reader = Reader(job.data, predictor.strict_read_options)

    def create_input_row(columns: Mapping[str, object], review: Review) -> _InputRow:
        is_kept = job.only_missing and review["summary"] is not None
        return _InputRow(columns, review, str(reader.get_source_value(columns, "summary")) if is_kept else None)

    batch_sizes, tables = [], [create_table([])]
    for batch in batched((create_input_row(*pair) for pair in reader), _SPOOL_BATCH_SIZE):
        pickle.dump(batch, spool)
        batch_sizes.append(len(batch))
        if not job.inference.history:
            tables.append(create_table(row.review for row in batch))
    for name in reader.source.ignored_files:
        log_on_main_process(f"Not read: {name}.")
    for warning in reader.get_warnings():
        log_on_main_process(warning)

    spool.seek(0)
    rows = chain.from_iterable(pickle.load(spool) for _ in batch_sizes)
    history = predictor.read_history() if job.inference.history else pa.concat_tables(tables)
    return rows, sum(batch_sizes), history


def _get_review_to_predict(row: _InputRow) -> Review:
    """The pipeline runs no model for an empty text, and returns nulls."""
    return row.review if row.kept_summary is None else {**row.review, "text": ""}


def _create_output_rows(
    job: SummarizationJob, results: Iterable[tuple[_InputRow, Prediction]]
) -> Iterator[dict[str, object]]:
    """An input column that has the name of an added one is renamed, with a message."""
    reported_names = set()
    for row, prediction in results:
        added_columns = _get_added_columns(job, row, prediction)
        input_columns = {}
        for name, value in row.columns.items():
            new_name = name
            if name in added_columns:
                while new_name in row.columns:
                    new_name = _RENAMED_COLUMN_PREFIX + new_name
                if name not in reported_names:
                    reported_names.add(name)
                    log_on_main_process(f"The input's column {name} is written as {new_name}.")
            input_columns[new_name] = value
        yield input_columns | added_columns


def _get_added_columns(job: SummarizationJob, row: _InputRow, prediction: Prediction) -> dict[str, object]:
    columns = get_prediction_columns(prediction)
    if (job.num_return_sequences or 1) > 1:
        columns.setdefault("alternatives", [])
    if job.only_missing or job.min_confidence is not None:
        generated_summary = _get_publishable_summary(prediction, job.min_confidence)
        columns["final_summary"] = row.kept_summary or generated_summary
        columns["summary_generated"] = generated_summary is not None
    return columns


def _get_publishable_summary(prediction: Prediction, min_confidence: float | None) -> str | None:
    summary, confidence = prediction["summary"] or None, prediction.get("confidence")
    if summary is None or min_confidence is None:
        return summary
    if confidence is None:
        raise UserInputError(
            "--min_confidence needs each summary's confidence, but the model gives none with these generation options."
        )
    return summary if confidence >= min_confidence else None
