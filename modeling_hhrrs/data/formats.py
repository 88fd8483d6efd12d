"""Readers of each file format. A reader yields rows as dicts, each with its location, such as "line 7"."""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
import warnings
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path, PurePath
from typing import IO, Any, TypeAlias, cast
from xml.etree.ElementTree import ParseError

import pyarrow as pa
import pyarrow.parquet as pq

from ..review_cleaning import MAX_FIELD_LENGTH
from ..reviews import UserInputError
from .class_labels import decode_class_labels, read_class_names
from .column_values import Row
from .columns import count_field_names, is_candidate_column, is_text_column
from .csv_escaping import is_escaped_file, unescape_formula
from .json_documents import iterate_reviews, read_outline, stream_reviews
from .json_stream import JsonStream
from .read_options import ReadOptions
from .xml_feeds import iterate_xml_reviews

File: TypeAlias = Path | zipfile.Path
Rows: TypeAlias = Iterator[tuple[str, Row]]

MAX_LINE_LENGTH = 16 * MAX_FIELD_LENGTH
ARROW_BATCH_SIZE = 4096
_HEADER_SEARCH_ROW_COUNT = 20
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*+"')
_DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda stream: pa.input_stream(stream, compression="zstd"),
}
_DECODING_ERRORS = (ValueError, EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, ParseError)


def get_format(name: str) -> str:
    """The suffix that identifies a file's format: ".csv" for "Reviews.CSV.gz"."""
    path = PurePath(name.lower())
    return (path.with_suffix("") if path.suffix in _DECOMPRESSORS else path).suffix


def read_rows(file: File, options: ReadOptions) -> Rows:
    if (reader := READERS.get(get_format(file.name))) is None:
        raise UserInputError(f"this format cannot be read; the formats are {', '.join(READERS)}")
    try:
        yield from reader(file, options)
    except UserInputError:
        raise
    except UnicodeError:
        raise UserInputError(
            f"the text is not {options.encoding or 'UTF-8'}; pass its encoding as --encoding, such as "
            "--encoding cp1252 for a file from Excel on Windows"
        ) from None
    except _DECODING_ERRORS as error:
        raise UserInputError(f"the file is truncated, corrupt or unreadable ({error})") from None


def read_arrow_rows(batches: Iterable[pa.RecordBatch], schema: pa.Schema) -> Rows:
    rows: Iterable[Row] = (row for batch in batches for row in batch.to_pylist())
    # pandas stores an index of consecutive integers in the metadata, not as a column.
    for index in (schema.pandas_metadata or {}).get("index_columns", ()):
        if isinstance(index, dict) and index["name"] is not None:
            rows = _add_index(rows, index["name"], range(index["start"], index["stop"], index["step"]))
    return number_rows(decode_class_labels(rows, read_class_names(schema)))


def _add_index(rows: Iterable[Row], name: str, index: range) -> Iterator[Row]:
    # The lengths differ if the table was sliced or concatenated after its conversion.
    values = iter(index)
    return ({name: next(values, None), **row} for row in rows)


def number_rows(values: Iterable[object]) -> Rows:
    for number, value in enumerate(values, 1):
        yield _locate_row(f"row {number}", value)


def _locate_row(location: str, value: object) -> tuple[str, Row]:
    if not isinstance(value, (dict, Mapping)):  # `dict` avoids the slower check of an abstract class
        raise UserInputError(f"{location}: a review is an object with fields, not a {type(value).__name__}")
    return location, value


@contextmanager
def _open_binary(file: File) -> Iterator[IO[bytes]]:
    decompress = _DECOMPRESSORS.get(PurePath(file.name.lower()).suffix)
    with file.open("rb") as stream:
        yield decompress(stream) if decompress else stream


@contextmanager
def _open_text(file: File, options: ReadOptions) -> Iterator[IO[str]]:
    with _open_binary(file) as stream:
        encoding: str = json.detect_encoding(stream.read(4))  # "utf-8" if there is no byte order mark
    if encoding == "utf-8" and options.encoding:
        encoding = options.encoding
    with _open_binary(file) as stream:
        yield io.TextIOWrapper(stream, encoding=encoding, newline="")


def _read_lines(file: File, options: ReadOptions) -> Iterator[str]:
    with _open_text(file, options) as stream:
        for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE_LENGTH), ""), 1):
            if len(line) == MAX_LINE_LENGTH:
                raise UserInputError(f"line {number} is too long: a field's limit is {MAX_FIELD_LENGTH:,} characters")
            yield line


def _read_parquet(file: File, options: ReadOptions) -> Rows:
    with _open_binary(file) as stream:
        parquet = pq.ParquetFile(stream, pre_buffer=False)
        yield from read_arrow_rows(parquet.iter_batches(ARROW_BATCH_SIZE), parquet.schema_arrow)


def _read_json(file: File, options: ReadOptions) -> Rows:
    """JSON Lines, or one document with reviews at any depth."""
    text_column = options.get_named_columns().get("text")
    if _is_json_lines(file, options):
        for number, line in enumerate(_read_lines(file, options), 1):
            if not line.isspace():
                for value in iterate_reviews(_parse_json(line, number), text_column):
                    yield _locate_row(f"line {number}", value)
        return
    with _open_text(file, options) as stream:
        head = stream.read(MAX_FIELD_LENGTH)
    if len(head) < MAX_FIELD_LENGTH:
        yield from number_rows(iterate_reviews(_parse_json(head, 1), text_column))
    else:
        yield from number_rows(_stream_reviews(file, options, text_column))


def _is_json_lines(file: File, options: ReadOptions) -> bool:
    """Whether the first line can be an entire object, within the limit of a line."""
    with _open_text(file, options) as stream:
        first_line = next(filter(str.strip, iter(lambda: stream.readline(MAX_LINE_LENGTH), "")), "")
    is_continued = len(first_line) == MAX_LINE_LENGTH or first_line.rstrip().endswith(("{", "[", ","))
    return not is_continued and not first_line.lstrip().startswith("[")


def _parse_json(text: str, first_line_number: int) -> object:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line_number = first_line_number + text.rstrip().count("\n", 0, error.pos)
        raise UserInputError(f"line {line_number} is not valid JSON ({error.msg})") from None
    except RecursionError:
        raise UserInputError(f"line {first_line_number} is nested too deeply") from None


def _stream_reviews(file: File, options: ReadOptions, text_column: str | None) -> Iterator[object]:
    """As `iterate_reviews`, for a document that is too large to decode at once."""
    with _open_text(file, options) as stream:
        document = JsonStream(stream, MAX_LINE_LENGTH)
        if document.peek_character() == "[":
            for item in document.iterate_array():
                yield from iterate_reviews(item, text_column, depth=1)
            document.check_end()
            return
        outline = cast(Row, read_outline(document))
        document.check_end()
    with _open_text(file, options) as stream:
        yield from stream_reviews(JsonStream(stream, MAX_LINE_LENGTH), outline, text_column)


def _read_xml(file: File, options: ReadOptions) -> Rows:
    """`options.encoding` overrides the document's own declaration, in which the parser supports no CJK encoding."""
    with _open_text(file, options) if options.encoding else _open_binary(file) as stream:
        yield from number_rows(iterate_xml_reviews(stream, MAX_LINE_LENGTH))


def _read_delimited(file: File, options: ReadOptions) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FIELD_LENGTH))
    first_lines = [line[:MAX_FIELD_LENGTH] for line in islice(_read_lines(file, options), _HEADER_SEARCH_ROW_COUNT)]
    delimiters = "\t,;|" if get_format(file.name) == ".tsv" else ",;\t|"
    candidates = [
        (line_index, delimiter, next(csv.reader([line], delimiter=delimiter)))
        for line_index, line in enumerate(first_lines)
        for delimiter in delimiters
    ]
    if (best_index := _find_header([cells for _, _, cells in candidates], options)) is None:
        return
    header_index, delimiter, header = candidates[best_index]
    if len(first_lines[header_index]) == MAX_FIELD_LENGTH:
        raise UserInputError(
            f"line {header_index + 1} is too long: a header's limit is {MAX_FIELD_LENGTH:,} characters"
        )

    def read_data_lines() -> Iterator[str]:
        return islice(_read_lines(file, options), header_index + 1, None)

    is_quoted = delimiter != "\t" or _has_quoted_cells(read_data_lines(), len(header))
    reader = csv.reader(
        read_data_lines(), delimiter=delimiter, quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE, strict=True
    )
    is_escaped = is_escaped_file(header)

    def read_records() -> Iterator[tuple[str, list[str]]]:
        line_number = header_index + 2
        try:
            for cells in reader:
                yield f"line {line_number}", list(map(unescape_formula, cells)) if is_escaped else cells
                line_number = header_index + 2 + reader.line_num
        except csv.Error as error:
            raise UserInputError(f"line {line_number} is malformed, perhaps by a stray quote ({error})") from None

    yield from _create_rows(header, read_records(), options)


def _has_quoted_cells(lines: Iterable[str], column_count: int) -> bool:
    """Whether a tab-separated file quotes its cells, as a spreadsheet does, or has bare quotes, as Amazon's has."""
    has_bare_quote = False
    for line in filter(str.strip, lines):
        if line.count("\t") != column_count - 1:
            return True  # a cell contains a tab or a line break
        if has_bare_quote:
            return False
        cells = line.rstrip("\r\n").split("\t") if '"' in line else ()
        has_bare_quote = any('"' in cell and not _QUOTED_CELL.fullmatch(cell) for cell in cells)
    return not has_bare_quote


def _read_xlsx(file: File, options: ReadOptions) -> Rows:
    import openpyxl  # slow to import, and seldom needed
    from openpyxl.utils.escape import unescape

    with _open_binary(file) as stream, warnings.catch_warnings(action="ignore"):
        try:
            workbook = openpyxl.load_workbook(io.BytesIO(stream.read()), read_only=True, data_only=True)
        except KeyError:
            raise UserInputError("the file is not an xlsx workbook") from None

    def read_records(sheet_name: str, header_index: int, column_count: int) -> Iterator[tuple[str, list[object]]]:
        for number, values in islice(enumerate(workbook[sheet_name].values, 1), header_index + 1, None):
            cells = [unescape(value) if isinstance(value, str) else value for value in values]  # such as "_x000D_"
            yield f"sheet {sheet_name!r}, row {number}", cells + [None] * (column_count - len(cells))

    headers = []
    for sheet in workbook.worksheets:
        if sheet.sheet_state != "visible":
            continue
        sheet.reset_dimensions()  # some programs store a wrong size, which would hide rows
        first_rows = [
            ["" if value is None else unescape(str(value)) for value in values]
            for values in islice(sheet.values, _HEADER_SEARCH_ROW_COUNT)
        ]
        if (header_index := _find_header(first_rows, options)) is not None:
            header = first_rows[header_index]
            headers.append((count_field_names(header, options.get_named_columns()), sheet.title, header_index, header))
    # A sheet of notes has few field names, and a sheet of products or totals has no text column.
    max_field_count = max((field_count for field_count, *_ in headers), default=0)
    text_column = options.get_named_columns().get("text")
    has_text = [any(is_text_column(name, text_column) for name in header) for *_, header in headers]
    for (field_count, sheet_name, header_index, header), sheet_has_text in zip(headers, has_text, strict=True):
        if field_count >= min(max_field_count, 2) and (sheet_has_text or not any(has_text)):
            yield from _create_rows(header, read_records(sheet_name, header_index, len(header)), options)


def _find_header(rows: list[list[str]], options: ReadOptions) -> int | None:
    """The index of the first row with the most field names or, if no row has any, with the most cells."""
    named_columns = options.get_named_columns()
    scores = [count_field_names(cells, named_columns) for cells in rows]
    if not any(scores):
        scores = [sum(map(bool, cells)) for cells in rows]
    nonblank_indices = [index for index, cells in enumerate(rows) if any(map(str.strip, cells))]
    return max(nonblank_indices, key=scores.__getitem__, default=None)


def _create_rows(header: list[str], records: Iterable[tuple[str, Sequence[object]]], options: ReadOptions) -> Rows:
    names = _create_column_names(header, options)
    min_cell_count = max(position for position, name in enumerate(header, 1) if name.strip())
    for location, cells in records:
        if len(cells) != len(names):
            is_blank = not any(str(cell or "").strip() for cell in cells)
            if is_blank and len(names) > 1:
                continue
            if not is_blank and (len(cells) < min_cell_count or any(cells[len(names) :])):
                raise UserInputError(f"{location} has {len(cells)} cells, but the header has {len(names)}")
        # A row is not padded to the header's unnamed last columns, which would cost rows times columns.
        yield location, dict(zip(names, cells or [""], strict=False))


def _create_column_names(header: list[str], options: ReadOptions) -> list[str]:
    """Unique names. Only a column that is not a field may repeat."""
    names = []
    counts: Counter[str] = Counter()
    named_columns = options.get_named_columns()
    for position, cell in enumerate(header, 1):
        name = cell.strip() or f"column {position}"
        counts[name] += 1
        if counts[name] > 1 and is_candidate_column(name, named_columns):
            raise UserInputError(f"the header has more than one column named {name!r}")
        names.append(name if counts[name] == 1 else f"{name} (column {position})")
    return names


READERS = {
    ".csv": _read_delimited,
    ".tsv": _read_delimited,
    ".txt": _read_delimited,
    ".json": _read_json,
    ".jsonl": _read_json,
    ".ndjson": _read_json,
    ".parquet": _read_parquet,
    ".xlsx": _read_xlsx,
    ".xml": _read_xml,
    ".atom": _read_xml,
}
