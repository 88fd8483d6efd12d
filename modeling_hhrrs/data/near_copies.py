"""Finds the rows of a table that are copies or versions of one review."""

from collections import defaultdict, deque
from collections.abc import Hashable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..reviews import MAX_COPY_CANDIDATES, get_copy_key, is_repost, normalize_words
from .tables import get_timestamps

# Different customers write "Works great" independently, so a text of fewer bytes does not identify a review.
_MIN_IDENTIFYING_LENGTH = 50


def get_short_text_mask(table: pa.Table) -> np.ndarray:
    """(rows,): whether each text is too short to identify a review."""
    return np.asarray(pc.binary_length(table["text"]).to_numpy() < _MIN_IDENTIFYING_LENGTH)


def label_copies(table: pa.Table, digest_column: str = "text_digest") -> np.ndarray:
    """(rows,): the index of the first row with the same `digest_column` and customer or, without one, the same time.

    A short text without a customer must also match in its summary and rating, and must have a time.
    """
    labels = np.arange(len(table))
    rows = _find_repeated(table[digest_column].to_numpy())
    is_short = get_short_text_mask(table)[rows].tolist()
    repeated = table.select(["customer_id", "summary", "rating", "time", digest_column])
    repeated = repeated.take(pa.array(rows))
    first_rows: dict[Hashable, int] = {}
    for row, row_is_short, timestamp, customer_id, summary, rating, time, digest in zip(
        rows.tolist(), is_short, get_timestamps(repeated).tolist(), *repeated.to_pydict().values(), strict=True
    ):
        key = get_copy_key(customer_id, digest, timestamp)
        if customer_id is None and row_is_short:
            if time is None:
                continue
            key = (key, summary, rating)
        labels[row] = first_rows.setdefault(key, row)
    return labels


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
