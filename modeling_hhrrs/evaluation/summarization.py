"""Writes each row of a file with its prediction."""

import hashlib
import pickle
import sys
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from itertools import chain, islice, tee
from pathlib import Path
from typing import IO, NamedTuple

import pyarrow as pa
from accelerate.utils import gather_object

from ..data.overwriting import check_predictions_path
from ..data.read_options import ReadOptions
from ..data.reading import Reader
from ..data.review_table import ReviewTable
from ..data.tables import compute_table_fingerprint, create_table
from ..data.writers import check_output_format, write_json_lines, write_rows
from ..reviews import Prediction, Review, UserInputError, batched
from ..runtime.distributed import log_on_main_process
from ..runtime.loading import get_checkpoint_signature
from ..store.snapshot import StoreSnapshot, replace_rows
from .inference import InferenceOptions, Predictor
from .journal import open_journal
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
    escape_formulas: bool = field(
        default=True,
        metadata={
            "help": "In a .csv output, put ' before a cell that a spreadsheet would run. Disable it for an import."
        },
    )

    @property
    def writes_final_summary(self) -> bool:
        return self.only_missing or self.inference.min_confidence is not None


class _InputRow(NamedTuple):
    columns: Mapping[str, object]  # as in the source
    review: Review
    own_summary: str | None  # where `final_summary` is written, the customer's own summary as in the source


class _Input:
    """The rows of a job's data, with its store applied, and the history.

    The data are read once, into `spool`: so a bad row is reported before any prediction, and memory stays bounded.

    Attributes:
        fingerprint: A digest of the reviews as they were read.
    """

    def __init__(self, job: SummarizationJob, predictor: Predictor, spool: IO[bytes]) -> None:
        self._spool = spool
        self._batch_count = self.row_count = 0
        self._changed_rows: dict[int, Review | None] = {}
        options = replace(predictor.strict_read_options, needs_summaries=job.writes_final_summary)
        store = StoreSnapshot(options.store) if options.store else None
        reader = Reader(job.data, store.add_alias_columns(options) if store else options)
        table = self._write_spool(reader, keep_table=store is not None or not job.inference.history)
        for name in reader.source.ignored_files:
            log_on_main_process(f"Not read: {name}.")
        for warning in reader.get_warnings():
            log_on_main_process(warning)
        predictor.report_missing_ids(reader.columns, job.data)

        if store is not None:
            self._changed_rows, posted_reviews = store.list_changes(table, reader.columns, options.rating_scale)
            table, kept_rows = replace_rows(table, self._changed_rows)
            log_on_main_process(f"{store} Rows left out as deleted or erased: {self.row_count - len(kept_rows):,}.")
            self.row_count = len(kept_rows)
            self.fingerprint += compute_table_fingerprint(table)
            table = pa.concat_tables([table, create_table(posted_reviews)])
        self.history = predictor.read_history()[0] if job.inference.history else table

    def _write_spool(self, reader: Reader, keep_table: bool) -> pa.Table:
        """Sets `row_count` and `fingerprint`, and returns the reviews if `keep_table` is set."""

        def create_input_row(columns: Mapping[str, object], review: Review) -> _InputRow:
            is_kept = reader.options.needs_summaries and review["summary"] is not None
            return _InputRow(columns, review, str(reader.get_source_value(columns, "summary")) if is_kept else None)

        tables, hasher = [create_table([])], hashlib.sha256()
        for batch in batched((create_input_row(*pair) for pair in reader), _SPOOL_BATCH_SIZE):
            pickle.dump(batch, self._spool)
            self._batch_count += 1
            self.row_count += len(batch)
            reviews = [row.review for row in batch]
            hasher.update(repr(reviews).encode())
            if keep_table:
                tables.append(create_table(reviews))
        self.fingerprint = hasher.hexdigest()
        return pa.concat_tables(tables)

    def __iter__(self) -> Iterator[_InputRow]:
        """Reads the spool from its start, so only one iterator may be in use at a time."""
        self._spool.seek(0)
        rows: Iterator[_InputRow] = chain.from_iterable(pickle.load(self._spool) for _ in range(self._batch_count))
        for index, row in enumerate(rows):
            if index not in self._changed_rows:
                yield row
            elif (review := self._changed_rows[index]) is not None:
                # A post that omits the title does not make the exported one missing.
                has_new_summary = review["summary"] not in (None, row.review["summary"])
                yield _InputRow(row.columns, review, review["summary"] if has_new_summary else row.own_summary)


def run_summarization(job: SummarizationJob) -> None:
    """Writes one row for each row of `job.data`, in order. Only the main process writes."""
    if job.output:
        check_output_format(job.output)
        check_predictions_path(job.output, [job.data, job.inference.history], job.inference.model)
    predictor = Predictor(job.inference, job.read_options)
    _check_model(job, predictor)
    predictor.create_pipeline(ReviewTable(), num_return_sequences=job.num_return_sequences)  # checks the options
    with tempfile.TemporaryFile() as spool:
        data = _Input(job, predictor, spool)
        if job.output:
            _write_file(job, job.output, predictor, data)
            return
        rows_to_predict, rows_to_write = tee(data)
        predictions = _predict_rows(job, predictor, data, rows_to_predict, data.row_count)
        output_rows = _create_output_rows(job, zip(rows_to_write, predictions, strict=True))
        if predictor.state.is_main_process:
            write_json_lines(output_rows, sys.stdout.buffer)
        else:
            deque(output_rows, maxlen=0)


def _check_model(job: SummarizationJob, predictor: Predictor) -> None:
    """Refuses a model that cannot give the columns of `job`."""
    name, config = job.inference.model, predictor.model.config
    if job.writes_final_summary and config.is_rating_only:
        raise UserInputError(
            f"--only_missing and --min_confidence need a model that writes summaries, but no training review of {name} "
            "had one. It predicts only ratings."
        )


def _write_file(job: SummarizationJob, output: Path, predictor: Predictor, data: _Input) -> None:
    """Predicts the rows that the journal of an interrupted run lacks, and then writes `output`."""
    job_identity = (
        get_checkpoint_signature(job.inference.model),
        replace(job.inference, model="", history=None, batch_size=None),
        (job.balance_ratings, job.num_return_sequences, job.only_missing),
        (data.fingerprint, compute_table_fingerprint(data.history)),
    )
    with open_journal(output, job_identity) if predictor.state.is_main_process else nullcontext() as journal:
        finished_count = gather_object([journal.prediction_count if journal else 0])[0]
        if finished_count:
            log_on_main_process(f"Resuming after {finished_count:,} of {data.row_count:,} rows.")
        remaining_rows = islice(data, finished_count, None)
        predictions = _predict_rows(job, predictor, data, remaining_rows, data.row_count - finished_count)
        if journal is None:
            deque(predictions, maxlen=0)
            return
        journal.append_predictions(predictions)
        output_rows = _create_output_rows(job, zip(data, journal.read_predictions(), strict=True))
        write_rows(output_rows, output, job.escape_formulas)


def _predict_rows(
    job: SummarizationJob, predictor: Predictor, data: _Input, rows: Iterable[_InputRow], row_count: int
) -> Iterator[Prediction]:
    def get_review_to_predict(row: _InputRow) -> Review:
        """Returns the review of `row`, or for a skipped row an empty one, for which the pipeline runs no model."""
        return {**row.review, "text": ""} if job.only_missing and row.own_summary is not None else row.review

    return predictor.predict(
        map(get_review_to_predict, rows),
        ReviewTable(data.history),
        row_count,
        balance_ratings=job.balance_ratings,
        num_return_sequences=job.num_return_sequences,
    )


def _create_output_rows(
    job: SummarizationJob, results: Iterable[tuple[_InputRow, Prediction]]
) -> Iterator[dict[str, object]]:
    """Yields a row for each of `results`. An input column with the name of an added one is renamed, with a message."""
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
        columns |= {"alternatives": [], "summary_score": None, "alternative_scores": []} | columns
    if job.writes_final_summary:
        is_generated = row.own_summary is None and bool(prediction["summary"]) and not prediction.get("needs_review")
        columns["final_summary"] = prediction["summary"] if is_generated else row.own_summary
        columns["summary_generated"] = is_generated
    return columns
