"""Converts a source to training, validation and test reviews, with a report that accounts for every row."""

import json
import logging
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypedDict
from uuid import uuid4

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ..reviews import FIELDS, HISTORY_FIELDS, UserInputError
from ..store.snapshot import StoreSnapshot, replace_rows
from .columns import format_columns
from .near_copies import get_first_row_mask, label_copies, label_near_copies
from .read_options import ReadOptions
from .reading import Reader
from .row_cleaning import MAX_UNREADABLE_FRACTION
from .scales import infer_scale, infer_scale_with_outliers
from .sources import PREPARED_FORMAT_VERSION, PREPARED_METADATA_KEY, SPLITS, PreparedSettings, read_prepared_settings
from .splits import Split, fits_length_filter
from .tables import create_table, get_text_mask, get_timestamps, get_validity_mask
from .writers import write_atomically

if TYPE_CHECKING:
    from datasets import Dataset

_MAX_LISTED_FILES = 5
_PUBLIC_OPTIONAL_COLUMNS = ("review_id", *HISTORY_FIELDS)

logger = logging.getLogger(__name__)


class RowCounts(TypedDict):
    kept: int
    splits: dict[str, int]
    kept_without: dict[str, int]  # by field


class PreparationReport(RowCounts):
    """What `hhrrs prepare` prints. `rows` is the sum of `kept` and `left_out`."""

    files: list[str]
    ignored_files: list[str]
    columns: dict[str, str]
    unused_columns: list[str]
    warnings: list[str]
    rows: int
    left_out: dict[str, int]  # by reason
    split_by: str | None
    generated_titles: dict[str, int]  # by kind
    rating_scale: int | None


@dataclass
class PreparedData:
    splits: dict[str, pa.Table]
    rating_scale: int | None  # None if no review is rated
    rule: Split | None  # None unless a `Split` made the splits
    has_own_splits: bool  # whether the source has its own held-out splits
    report: PreparationReport
    store_description: str = ""

    def __str__(self) -> str:
        report = self.report
        columns = ", ".join(f"{field}={column}" for field, column in report["columns"].items())
        sentences = [
            f"Read {report['rows']:,} rows ({columns}).",
            f"Kept: {_format_counts(report['splits'])}.",
            f"Left out: {_format_counts(report['left_out'])}.",
            f"Filler titles removed: {_format_counts(report['generated_titles'])}.",
        ]
        if self.store_description:
            sentences.append(self.store_description)
        if self.has_own_splits:
            sentences.append("The data keep their own splits.")
        sentences += [f"Not read: {name}." for name in report["ignored_files"][:_MAX_LISTED_FILES]]
        return "\n".join([" ".join(sentences), *report["warnings"]])


def prepare_data(
    data: object,
    options: ReadOptions | None = None,
    rule: Split | None = None,
    required: Iterable[str] = ("text",),
    keep_near_copies: bool = False,
    *,
    keep_all_rows: bool = False,
    add_posted_reviews: bool = True,
) -> PreparedData:
    """Reads `data`, drops copies and rows without a text, and splits the remaining rows.

    Args:
        data: Anything that `load_reviews` accepts.
        rule: Applies unless `data` has its own splits. With neither, every row is in the training split.
        required: As in `match_columns`.
        keep_near_copies: Skips `drop_near_copies`, which is also skipped for data from `write_prepared`.
        keep_all_rows: Also keeps the copies and the rows without a text, whose ids a history needs.
        add_posted_reviews: Whether to add the reviews of `options.store` that `data` lacks.
    """
    options = options or ReadOptions()
    store = StoreSnapshot(options.store) if options.store else None
    reader = Reader(data, store.add_alias_columns(options) if store else options, required)
    table, split_indices = _read_parts(reader)
    text_mask = get_text_mask(table)
    if not text_mask.any():
        raise UserInputError(
            f"None of the {len(table):,} rows has a text in the column {reader.columns.get('text')!r}."
        )
    scale = reader.get_rating_scale()
    ratings = table.select(["rating"]).filter(text_mask)
    if scale is None and (scale := infer_scale_with_outliers(ratings, MAX_UNREADABLE_FRACTION)):
        # With the scale, the reader drops each outlier and names its line.
        reader.options = replace(reader.options, rating_scale=scale)
        table, split_indices = _read_parts(reader)
    scale = scale or infer_scale(ratings)

    row_count, left_out = len(table), {}
    if store:
        changed_rows, posted_reviews = store.list_changes(table, reader.columns, scale)
        table, kept_rows = replace_rows(table, changed_rows)
        left_out["deleted"] = row_count - len(table)
        posted_table = create_table(posted_reviews if add_posted_reviews else [])
        table, row_count = pa.concat_tables([table, posted_table]), row_count + len(posted_table)
        split_indices = np.pad(split_indices[kept_rows], (0, len(posted_table)))
        scale = scale or infer_scale(table)

    # Of several copies the earliest is kept or, across the source's own splits, the held-out one.
    text_mask, preference = get_text_mask(table), np.lexsort((get_timestamps(table), -split_indices))
    kept_mask = np.ones(len(table), dtype=bool)
    if not keep_all_rows:
        kept_mask = get_first_row_mask(label_copies(table), preference[text_mask[preference]])
    left_out |= {"no_text": int((~text_mask & ~kept_mask).sum()), "copy": int((text_mask & ~kept_mask).sum())}
    if rule and rule.length_filter:
        length_mask = fits_length_filter(table)
        left_out["length_filter"] = int((kept_mask & ~length_mask).sum())
        kept_mask &= length_mask

    parts = reader.source.parts
    stored_settings = parts[0].prepared_settings
    has_own_splits = any(part.split in SPLITS[1:] for part in parts)
    if has_own_splits:
        stored_rule = stored_settings.get("split")
        rule = Split(**stored_rule) if stored_rule else None
    elif rule:
        split_indices, rule = rule.apply(table, kept_mask)
    splits = {name: table.filter(kept_mask & (split_indices == index)) for index, name in enumerate(SPLITS)}
    report: PreparationReport = {
        "files": [part.name for part in parts],
        "ignored_files": reader.source.ignored_files,
        "columns": reader.columns,
        "unused_columns": reader.get_unused_columns(),
        "warnings": reader.get_warnings(),
        "rows": row_count,
        "left_out": left_out,
        **_count_rows(splits),
        "split_by": "the data's own files" if has_own_splits else rule.split_by if rule else None,
        "generated_titles": {"stars": 0, "excerpt": 0} | reader.count_filler_titles(),
        "rating_scale": scale,
    }
    prepared = PreparedData(splits, scale, rule, has_own_splits, report, str(store or ""))
    return prepared if keep_all_rows or keep_near_copies or stored_settings else drop_near_copies(prepared)


def drop_near_copies(prepared: PreparedData) -> PreparedData:
    """Drops each held-out review that has a near copy in an earlier split, or an earlier one in its own split.

    No review changes its split and the training split is unchanged, so this also holds for a model trained earlier.
    """
    sizes = [len(table) for table in prepared.splits.values()]
    if not any(sizes[1:]):
        return prepared
    table = pa.concat_tables(prepared.splits.values())
    split_indices = np.repeat(range(len(sizes)), sizes)
    preference = np.lexsort((table["text_digest"].to_numpy(), get_timestamps(table), split_indices))
    kept_mask = (split_indices == 0) | get_first_row_mask(label_near_copies(table), preference)
    if kept_mask.all():
        return prepared
    splits = prepared.splits | {
        name: prepared.splits[name].filter(kept_mask[split_indices == SPLITS.index(name)]) for name in SPLITS[1:]
    }
    left_out = prepared.report["left_out"] | {"near_copy": int((~kept_mask).sum())}
    return replace(prepared, splits=splits, report={**prepared.report, "left_out": left_out, **_count_rows(splits)})


def load_reviews(
    data: object,
    split: str | None = None,
    *,
    columns: Mapping[str, str | None] | str = "",
    date_order: Literal["dmy", "mdy"] | None = None,
    rating_scale: int | None = None,
    encoding: str | None = None,
    round_ratings: bool = False,
    store: str | None = None,
    **split_settings: Any,
) -> "Dataset":
    """Reads, cleans and splits reviews. Rows without a text are dropped, and copies count once.

    Args:
        data: A file, a directory, a URL, a Hub data set, a `Dataset`, a DataFrame, a list of dicts, or a dict of the
            last three by split.
        split: "train", "validation" or "test", or None for every review.
        columns: The column of each field that is not recognised, as in `{"text": "Body"}`. None disables a field.
        date_order: Day first or month first, where no date in the data shows which.
        rating_scale: The highest rating. By default 5 or 10, whichever the data fit.
        encoding: The encoding of text files without a byte order mark. By default UTF-8.
        round_ratings: Whether to round fractional ratings, which otherwise raise `UserInputError`.
        store: The server's store, whose posted reviews, deletions and erasures are applied to `data`.
        split_settings: The split flags of `hhrrs prepare`, such as `split_by="time"`.
    """
    from datasets import Dataset  # slow to import, and the commands do not need it

    if split not in (*SPLITS, None):
        raise UserInputError(f"split must be one of {', '.join(SPLITS)}, got {split!r}.")
    options = ReadOptions(
        columns=columns if isinstance(columns, str) else format_columns(columns),
        date_order=date_order,
        rating_scale=rating_scale,
        encoding=encoding,
        round_ratings=round_ratings,
        store=store,
    )
    rule = Split(**split_settings)
    prepared = prepare_data(data, options, rule if split else replace(rule, validation_size=0, test_size=0))
    if prepared.report["kept"] < prepared.report["rows"] or prepared.report["warnings"]:
        logger.warning("%s", prepared)
    table = prepared.splits[split] if split else pa.concat_tables(prepared.splits.values())
    # Without a fingerprint, `datasets` would serialise the entire table to compute one.
    return Dataset(_select_columns(table, _PUBLIC_OPTIONAL_COLUMNS), fingerprint=uuid4().hex)


def write_prepared(prepared: PreparedData, directory: Path) -> None:
    """Writes one Parquet file for each split. Existing files are replaced only after all three are written."""
    settings = PreparedSettings(
        format_version=PREPARED_FORMAT_VERSION,
        rating_scale=prepared.rating_scale,
        split=asdict(prepared.rule) if prepared.rule else None,
    )
    with write_atomically(*list_prepared_files(directory)) as paths:
        for path, table in zip(paths, prepared.splits.values(), strict=True):
            table = _select_columns(table, (*_PUBLIC_OPTIONAL_COLUMNS, "customer_aliases"))
            table = table.replace_schema_metadata({PREPARED_METADATA_KEY: json.dumps(settings)})
            pq.write_table(table, path, row_group_size=50_000)


def list_prepared_files(directory: Path) -> list[Path]:
    return [directory / f"{name}.parquet" for name in SPLITS]


def check_prepared_directory(directory: Path) -> None:
    """Refuses a directory where `write_prepared` would replace other data, or put reviews beside a model."""
    if (directory / "config.json").exists() or (directory / "run.json").exists():
        raise UserInputError(f"{directory} holds a model, which must not contain reviews. Choose another --output_dir.")
    for path in list_prepared_files(directory):
        if path.exists() and not read_prepared_settings(path):
            raise UserInputError(f"{path} exists and was not written by hhrrs prepare. Choose another --output_dir.")


def _read_parts(reader: Reader) -> tuple[pa.Table, np.ndarray]:
    """Every row, and (rows,): the index in `SPLITS` of its part."""
    parts = reader.source.parts
    tables = [reader.read_part_table(part) for part in parts]
    split_indices = np.repeat([SPLITS.index(part.split or "train") for part in parts], list(map(len, tables)))
    return pa.concat_tables(tables), split_indices


def _count_rows(splits: Mapping[str, pa.Table]) -> RowCounts:
    table = pa.concat_tables(splits.values())
    return {
        "kept": len(table),
        "splits": {name: len(rows) for name, rows in splits.items()},
        "kept_without": {name: table[name].null_count for name in FIELDS if name != "text"},
    }


def _format_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in counts.items() if count) or "none"


def _select_columns(table: pa.Table, optional_names: Iterable[str]) -> pa.Table:
    """The columns of `FIELDS`, and those of `optional_names` that have a value."""
    return table.select([*FIELDS, *(name for name in optional_names if get_validity_mask(table, name).any())])
