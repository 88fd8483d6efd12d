"""Small review files for the tests of the reader."""

import csv
import io
from datetime import datetime

from modeling_hhrrs.data.preparation import load_reviews, prepare_data
from modeling_hhrrs.data.read_options import ReadOptions
from modeling_hhrrs.reviews import FIELDS

ROWS = [
    ["007", "0042", 'A 12" café table; sturdy, too', "Sturdy", 4, datetime(2015, 8, 31)],
    ["008", "0042", '"Great" they said', None, None, datetime(2015, 2, 1)],
    [None, "0043", "No name on this one", "Fine", 1, datetime(2016, 1, 2)],
]
REVIEWS = [dict(zip(FIELDS, row, strict=True)) for row in ROWS]


def format_csv(header=FIELDS, date_format="%Y-%m-%d", rows=ROWS, **dialect):
    stream = io.StringIO()
    cells = [[*row[:5], row[5].strftime(date_format)] for row in rows]
    csv.writer(stream, **{"lineterminator": "\n"} | dialect).writerows([header, *cells])
    return stream.getvalue()


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def load_file(path, content, **options):
    return load_reviews(write_file(path, content), **options).to_list()


def create_rows(**columns):
    """Rows from lists of equal length. Each has a distinct text, unless `columns` has one."""
    rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    return [{"text": f"Review number {index}"} | row for index, row in enumerate(rows)]


def read_column(data, field, **options):
    """The values of `field` in the kept rows."""
    return prepare_data(data, ReadOptions(**options)).splits["train"][field].to_pylist()


def read_report(data, **options):
    return prepare_data(data, ReadOptions(**options)).report
