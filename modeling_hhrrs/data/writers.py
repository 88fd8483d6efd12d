"""Rows written as JSON Lines, CSV or Parquet. Files are written atomically."""

import csv
import json
import math
import os
import pickle
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import date, datetime
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from ..reviews import UserInputError, batched
from ..runtime.logging import log_message
from ..runtime.signals import exit_on_termination
from .column_values import Row
from .csv_escaping import escape_formula

FORMATS = (".jsonl", ".json", ".ndjson", ".csv", ".parquet")
# A table has a cell for every column in every row, so rows that each add a field would take quadratic space.
MAX_ADDED_COLUMNS = 1000


@contextmanager
def write_atomically(*paths: Path) -> Iterator[list[Path]]:
    """Temporary paths that replace `paths`, which share a directory, if the block succeeds."""
    paths[0].parent.mkdir(parents=True, exist_ok=True)
    with exit_on_termination(), tempfile.TemporaryDirectory(prefix=".writing-", dir=paths[0].parent) as directory:
        temporary_paths = [Path(directory, path.name) for path in paths]
        yield temporary_paths
        for temporary_path, path in zip(temporary_paths, paths, strict=True):
            os.replace(temporary_path, path)


def check_output_format(path: Path) -> None:
    if path.suffix.lower() not in FORMATS or path.is_dir():
        raise UserInputError(f"The output must be a file that ends in one of {', '.join(FORMATS)}, got {path}.")


def write_json_lines(rows: Iterable[Row], stream: IO[bytes]) -> None:
    for row in rows:
        # A lone surrogate in the input is written as a JSON escape.
        stream.write(_encode_json(row).encode(errors="backslashreplace") + b"\n")
        stream.flush()


def write_rows(rows: Iterable[Row], path: Path, escape_formulas: bool = True) -> None:
    """Streams `rows` to a file in the format of its suffix. `escape_formulas` applies to CSV."""
    suffix = path.suffix.lower()
    with write_atomically(path) as (temporary_path,):
        if suffix not in (".csv", ".parquet"):
            with temporary_path.open("wb") as stream:
                write_json_lines(rows, stream)
            return
        with _spool_rows(rows, temporary_path.parent) as (types, spooled_rows):
            if suffix == ".csv":
                _write_csv(spooled_rows, types, temporary_path, escape_formulas)
            else:
                _write_parquet(spooled_rows, types, temporary_path)


@contextmanager
def _spool_rows(rows: Iterable[Row], directory: Path) -> Iterator[tuple[dict[str, set[pa.DataType]], Iterator[Row]]]:
    """Each column's types, then the rows again: a table needs all its columns before its first row."""
    types: dict[str, set[pa.DataType]] = {}
    row_count = max_row_width = 0
    with tempfile.TemporaryFile(dir=directory) as spool:
        for row in rows:
            row_count += 1
            pickle.dump(row, spool)
            for name, value in row.items():
                types.setdefault(name, set()).update(() if value is None else [_get_arrow_type(value)])
            max_row_width = max(max_row_width, len(row))
            if len(types) - max_row_width > MAX_ADDED_COLUMNS:
                raise UserInputError(
                    f"The first {row_count:,} rows have {len(types):,} different fields, and none has more than "
                    f"{max_row_width:,}. CSV and Parquet allow {MAX_ADDED_COLUMNS:,} more; use a .jsonl output."
                )
        spool.seek(0)
        yield types, (pickle.load(spool) for _ in range(row_count))


def _write_csv(rows: Iterable[Row], names: Collection[str], path: Path, escape_formulas: bool) -> None:
    escaped_names: set[str] = set()

    def format_csv_cell(name: str, value: object) -> str:
        text = _format_cell(value) or ""
        if not (escape_formulas and isinstance(value, str)) or (escaped := escape_formula(text)) == text:
            return text
        escaped_names.add(name)
        return escaped

    with path.open("w", encoding="utf-8-sig", newline="") as stream:  # Excel needs the BOM to read UTF-8
        writer = csv.writer(stream)
        writer.writerow(format_csv_cell(name, name) for name in names)
        writer.writerows([format_csv_cell(name, row.get(name)) for name in names] for row in rows)
    if "final_summary" in escaped_names:
        log_message(
            f"Some cells of final_summary in {path.name} have a leading ', so that no spreadsheet runs them. To "
            "publish the exact text, write a .jsonl or .parquet file, or pass --escape_formulas false."
        )


def _write_parquet(rows: Iterable[Row], types: dict[str, set[pa.DataType]], path: Path) -> None:
    schema = pa.schema((name, _merge_arrow_types(name, value_types)) for name, value_types in types.items())
    with pq.ParquetWriter(path, schema) as writer:
        for batch in batched(rows, 10_000):
            columns = [
                [
                    _format_cell(row.get(column.name)) if column.type == pa.string() else row.get(column.name)
                    for row in batch
                ]
                for column in schema
            ]
            writer.write_table(pa.table(columns, schema=schema))


def _get_arrow_type(value: object) -> pa.DataType:
    """A type that holds `value` exactly. Here int32 stands for any integer that a float64 holds too."""
    if isinstance(value, bool):
        return pa.bool_()
    if isinstance(value, int) and abs(value) < 2**63:
        return pa.int32() if abs(value) <= 2**53 else pa.int64()
    if isinstance(value, float):
        return pa.float64()
    if isinstance(value, datetime):
        unit = "ns" if getattr(value, "nanosecond", 0) else "us"
        return pa.timestamp(unit, value.tzinfo)
    return pa.date32() if isinstance(value, date) else pa.string()


def _merge_arrow_types(name: str, value_types: set[pa.DataType]) -> pa.DataType:
    """A type that holds every value exactly. A column of nested values, or of several time zones, becomes text."""
    if name == "rating_scores":
        return pa.list_(pa.float64())
    if value_types and value_types <= {pa.int32(), pa.int64()}:
        return pa.int64()
    if value_types == {pa.int32(), pa.float64()}:
        return pa.float64()
    if all(map(pa.types.is_timestamp, value_types)) and len({value_type.tz for value_type in value_types}) == 1:
        return min(value_types, key=lambda value_type: value_type.unit != "ns")
    return next(iter(value_types)) if len(value_types) == 1 else pa.string()


def _format_cell(value: object) -> str | None:
    value = _convert_to_json_types(value)
    if value is None:
        return None
    return (value if isinstance(value, str) else _encode_json(value)).encode(errors="replace").decode()


def _encode_json(value: object) -> str:
    return json.dumps(_convert_to_json_types(value), ensure_ascii=False)


def _convert_to_json_types(value: object) -> object:
    if isinstance(value, Mapping):
        return {str(key): _convert_to_json_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_convert_to_json_types(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, date):
        return value.isoformat()
    return value if value is None or isinstance(value, str | int) else str(value)
