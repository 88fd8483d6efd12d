"""Finds the rows of a table that are copies or versions of one review."""

from collections import defaultdict, deque
from collections.abc import Hashable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..history_timelines import MAX_COPY_CANDIDATES
from ..review_copies import MIN_IDENTIFYING_LENGTH, get_copy_key, is_repost, normalize_words
from .tables import get_text_mask, get_timestamps

_BATCH_SIZE = 50_000


def get_short_text_mask(table: pa.Table) -> np.ndarray:
    """(rows,): whether each text is too short to identify a review."""
    return np.asarray(pc.binary_length(table["text"]).to_numpy() < MIN_IDENTIFYING_LENGTH)


def label_copies(table: pa.Table, digest_column: str = "text_digest", equal_columns: Sequence[str] = ()) -> np.ndarray:
    """(rows,): the index of the earliest row with the same `get_copy_key`, and the same values in `equal_columns`."""
    labels = np.arange(len(table))
    rows = _find_repeated(table[digest_column].to_numpy())
    rows = rows[np.argsort(get_timestamps(table)[rows], kind="stable")]
    short_mask = get_short_text_mask(table)
    repeated = table.select(["customer_id", "summary", "rating", "time", digest_column, *equal_columns]).take(rows)
    reviews = (review for batch in repeated.to_batches(_BATCH_SIZE) for review in batch.to_pylist())
    first_rows: dict[Hashable, int] = {}
    for row, is_short, review in zip(rows.tolist(), short_mask[rows].tolist(), reviews, strict=True):
        if (key := get_copy_key(review, review[digest_column], is_short)) is not None:
            labels[row] = first_rows.setdefault((key, *map(review.get, equal_columns)), row)
    return labels


def find_original_rows(table: pa.Table) -> np.ndarray:
    """(rows,): for each row, the earliest one that is the same review: a copy with the same product and `review_id`."""
    return label_copies(table, "copy_digest", ("product_id", "review_id"))


def get_distinct_review_mask(table: pa.Table) -> np.ndarray:
    """(rows,): whether each row has a text, and is the earliest one of its review by `find_original_rows`."""
    return np.asarray(get_text_mask(table) & (find_original_rows(table) == np.arange(len(table))))


def label_near_copies(table: pa.Table) -> np.ndarray:
    """(rows,): labels that are equal for the rows that are near copies of each other, directly or transitively.

    Near copies are copies by their copy digest, or have the same customer and product and texts of which one contains
    the other.
    """
    parents = label_copies(table, "copy_digest").tolist()

    def find_root(row: int) -> int:
        while parents[row] != row:
            parents[row] = parents[parents[row]]
            row = parents[row]
        return row

    texts = table["text"]
    for rows in _group_by_id_pair(table):
        previous: deque[tuple[int, bytes]] = deque(maxlen=MAX_COPY_CANDIDATES)
        for row in rows:
            words = normalize_words(texts[row].as_py())
            for other_row, other_words in previous:
                if is_repost(words, other_words):
                    parents[find_root(row)] = find_root(other_row)
            previous.append((row, words))
    return np.fromiter(map(find_root, range(len(table))), np.int64, len(table))


def get_first_row_mask(labels: np.ndarray, preference: np.ndarray) -> np.ndarray:
    """(rows,): whether each row is the first with its label in `preference`, which is a sequence of row indices."""
    _, first_indices = np.unique(labels[preference], return_index=True)
    mask = np.zeros(len(labels), dtype=bool)
    mask[preference[first_indices]] = True
    return mask


def _find_repeated(values: np.ndarray) -> np.ndarray:
    """The indices of the values that occur more than once."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.flatnonzero(counts[inverse] > 1)


def _group_by_id_pair(table: pa.Table) -> list[list[int]]:
    """The rows, oldest first, of each (customer, product) pair that has several."""
    customer_codes, product_codes = (
        pc.fill_null(table[name].combine_chunks().dictionary_encode().indices, -1).to_numpy().astype(np.int64)
        for name in ("customer_id", "product_id")
    )
    pair_codes = customer_codes * len(table) + product_codes
    rows = np.flatnonzero((customer_codes >= 0) & (product_codes >= 0))
    rows = rows[_find_repeated(pair_codes[rows])]
    groups = defaultdict(list)
    for row in rows[np.argsort(get_timestamps(table)[rows], kind="stable")].tolist():
        groups[pair_codes[row]].append(row)
    return list(groups.values())
