"""Tables of clean reviews: their schema, and functions that create and read one."""

import hashlib
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..history_timelines import UNDATED, TimelineEntry
from ..review_copies import compute_copy_digest
from ..reviews import FIELDS, HISTORY_FIELDS, Review, compute_digest

_ARROW_TYPES = {"rating": pa.int64(), "time": pa.timestamp("us")}
_REVIEW_FIELDS = [(name, _ARROW_TYPES.get(name, pa.string())) for name in FIELDS]
IDENTITY_COLUMNS = ("review_id", "customer_aliases", "shared_name")
# A table of clean reviews in memory. The digests avoid hashing each text again to split it and to find its copies.
SCHEMA = pa.schema(
    [
        *_REVIEW_FIELDS,
        *((name, pa.list_(pa.struct(_REVIEW_FIELDS))) for name in HISTORY_FIELDS),
        ("review_id", pa.string()),
        ("customer_aliases", pa.list_(pa.int64())),
        ("shared_name", pa.string()),
        ("text_digest", pa.int64()),
        ("copy_digest", pa.int64()),
    ]
)
_INPUT_FIELDS = [SCHEMA.field(name) for name in (*FIELDS, *HISTORY_FIELDS, *IDENTITY_COLUMNS)]


def create_table(reviews: Iterable[Review]) -> pa.Table:
    """Creates a table with `SCHEMA` from `reviews` that are already clean."""
    reviews = list(reviews)
    present_names = set[str]().union(*reviews)  # converting an absent column takes as long as a present one
    columns = [
        pa.array([review.get(field.name) for review in reviews], field.type)
        if field.name in present_names
        else pa.nulls(len(reviews), field.type)
        for field in _INPUT_FIELDS
    ]
    texts = [review["text"] for review in reviews]
    return pa.table([*columns, list(map(compute_digest, texts)), list(map(compute_copy_digest, texts))], schema=SCHEMA)


def get_review(table: pa.Table, row: int) -> Review:
    review: Review = table.slice(row, 1).to_pylist()[0]
    return review


def sample_evenly(table: pa.Table, size: int) -> pa.Table:
    """Takes at most `size` evenly spaced rows of `table`, since a file's first rows may all be of one product."""
    return table if len(table) <= size else table.take(np.linspace(0, len(table), size, endpoint=False, dtype=int))


def compute_table_fingerprint(table: pa.Table) -> str:
    """Digests all that a model reads of the reviews in `table`, and their order."""
    hasher = hashlib.sha256()
    for start in range(0, len(table), 50_000):
        # `text_digest` covers the text and its copy digest.
        batch = table.slice(start, 50_000).drop_columns(["text", "copy_digest", *IDENTITY_COLUMNS])
        hasher.update(repr(list(batch.to_pydict().values())).encode())
    return hasher.hexdigest()


def get_timestamps(table: pa.Table) -> np.ndarray:
    """Returns `get_timestamp` of each review in `table`: (rows,)."""
    seconds = table["time"].cast(pa.int64()).to_numpy() / 1e6
    return np.where(np.isnan(seconds), UNDATED, seconds)


def iterate_entries(table: pa.Table, rows: np.ndarray) -> Iterator[TimelineEntry]:
    """Yields the result of `create_entry` for each of the `rows` of `table`, from the digests that it holds."""
    timestamps = get_timestamps(table)[rows]
    tie_breaks = np.where(timestamps == UNDATED, rows, table["text_digest"].to_numpy()[rows])
    numbers = (column.tolist() for column in (timestamps, tie_breaks, table["copy_digest"].to_numpy()[rows], rows))
    id_table = table.select(["customer_id", "product_id", "review_id"]).take(rows)
    ids = (list_ids(id_table, entity_type) for entity_type in ("customer", "product", "review"))
    return map(TimelineEntry._make, zip(*numbers, *ids, strict=True))


def get_text_mask(table: pa.Table) -> np.ndarray:
    """Returns whether each review in `table` has a text: (rows,)."""
    return np.asarray(pc.greater(pc.binary_length(table["text"]), 0), dtype=bool)


def get_validity_mask(table: pa.Table, name: str) -> np.ndarray:
    """Returns whether each value of the column `name` of `table` is not null: (rows,)."""
    return np.asarray(table[name].is_valid(), dtype=bool)


def count_values(table: pa.Table, name: str) -> int:
    """Counts the values of the column `name` of `table` that are not null."""
    return len(table) - int(table[name].null_count)


def list_ids(table: pa.Table, entity_type: str) -> list[str | None]:
    """Lists the "customer", "product" or "review" id of each review, with one string object for each distinct id."""
    encoded = table[f"{entity_type}_id"].combine_chunks().dictionary_encode(null_encoding="encode")
    ids = np.array(encoded.dictionary.to_pylist(), dtype=object)
    return list(ids[encoded.indices.to_numpy()])
