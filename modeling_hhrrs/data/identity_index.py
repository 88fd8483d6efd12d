"""Finds the records that are the same review as a query, without comparing it with every record."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Generic

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..reviews import compute_digest
from .identity import SECONDS_PER_DAY, Identity, Key, compute_customer_key, create_identity, is_same_review
from .tables import get_review


class IdentityIndex(Generic[Key]):
    """A mutable mapping from keys to their identities, of which a key has several if its review was edited."""

    def __init__(self) -> None:
        self._identities: dict[Key, Sequence[Identity]] = {}
        self._buckets: dict[Hashable, dict[Key, None]] = defaultdict(dict)

    def add(self, key: Key, identities: Sequence[Identity]) -> None:
        self._identities[key] = identities
        for bucket in _list_stored_buckets(identities):
            self._buckets[bucket][key] = None

    def remove(self, key: Key) -> None:
        for bucket in _list_stored_buckets(self._identities.pop(key, ())):
            del self._buckets[bucket][key]
            if not self._buckets[bucket]:
                del self._buckets[bucket]

    def find_matches(self, query: Identity) -> list[tuple[Key, Identity]]:
        """Each identity that passes `is_same_review`, with its key."""
        keys = dict.fromkeys(key for bucket in _iterate_query_buckets(query) for key in self._buckets.get(bucket, ()))
        return [
            (key, identity) for key in keys for identity in self._identities[key] if is_same_review(query, identity)
        ]

    def find_customer_reviews(self, customer_key: int) -> list[Key]:
        return list(self._buckets.get(("customer", customer_key), ()))


def _get_day(identity: Identity) -> float | None:
    return None if identity.timestamp is None else identity.timestamp // SECONDS_PER_DAY


def _iterate_exact_buckets(identity: Identity) -> Iterator[Hashable]:
    yield from (("id", review_id) for review_id in identity.review_ids)
    yield from (("customer", customer_key, identity.text) for customer_key in identity.customer_keys)


def _list_stored_buckets(identities: Iterable[Identity]) -> set[Hashable]:
    buckets: set[Hashable] = set()
    for identity in identities:
        buckets.update(_iterate_exact_buckets(identity))
        buckets.update(("customer", customer_key) for customer_key in identity.customer_keys)
        if identity.customer is None or not identity.is_short:
            buckets.add(("product", identity.product, identity.text))
            buckets.add(("product", identity.product, identity.text, _get_day(identity)))
    return buckets


def _iterate_query_buckets(query: Identity) -> Iterator[Hashable]:
    yield from _iterate_exact_buckets(query)
    if query.customer is not None and query.is_short:
        return
    if query.timestamp is None:
        yield "product", query.product, query.text
    else:  # by day, since thousands of guests can write "Good" about one product
        yield from (("product", query.product, query.text, day) for day in (_get_day(query), None))


class _RowLookup:
    """The rows of a table by a digest, as two sorted arrays."""

    def __init__(self, digests: np.ndarray, rows: np.ndarray) -> None:
        order = np.argsort(digests, kind="stable")
        self._digests, self._rows = digests[order], rows[order]

    def find_rows(self, digest: int) -> np.ndarray:
        return self._rows[np.searchsorted(self._digests, digest) : np.searchsorted(self._digests, digest, "right")]


class TableIndex(IdentityIndex[int]):
    """An index whose keys begin as the rows of a table of clean reviews. It reads a row when a query may match it.

    Args:
        row_mask: (rows,), the rows to index.
    """

    def __init__(self, table: pa.Table, row_mask: np.ndarray) -> None:
        super().__init__()
        self._table = table
        self._unread_mask = row_mask.copy()

    def remove(self, key: int) -> None:
        self._unread_mask[key : key + 1] = False
        super().remove(key)

    def find_matches(self, query: Identity) -> list[tuple[int, Identity]]:
        if query.text is not None:
            self._read_rows(self._rows_by_text.find_rows(query.text))
        for review_id in query.review_ids:
            self._read_rows(self._rows_by_id.find_rows(review_id))
        return super().find_matches(query)

    def find_customer_reviews(self, customer_key: int) -> list[int]:
        self._read_rows(self.find_customer_rows(customer_key))
        return super().find_customer_reviews(customer_key)

    def find_customer_rows(self, customer_key: int) -> np.ndarray:
        """All rows of the table, indexed or not, whose customer has this among their `compute_customer_keys`."""
        return self._rows_by_customer.find_rows(customer_key)

    def _read_rows(self, rows: np.ndarray) -> None:
        for row in np.unique(rows[self._unread_mask[rows]]).tolist():
            self.add(row, [create_identity(get_review(self._table, row))])
        self._unread_mask[rows] = False

    @cached_property
    def _rows_by_text(self) -> _RowLookup:
        return _RowLookup(self._table["copy_digest"].to_numpy(), np.arange(len(self._table)))

    @cached_property
    def _rows_by_id(self) -> _RowLookup:
        return _RowLookup(*_digest_column(self._table["review_id"], compute_digest))

    @cached_property
    def _rows_by_customer(self) -> _RowLookup:
        aliases = self._table["customer_aliases"].combine_chunks()
        digests, rows = zip(
            _digest_column(self._table["customer_id"], compute_customer_key),
            _digest_column(self._table["customer_id"], compute_digest),
            (pc.list_flatten(aliases).to_numpy(), pc.list_parent_indices(aliases).to_numpy()),
            strict=True,
        )
        return _RowLookup(np.concatenate(digests), np.concatenate(rows))


def _digest_column(column: pa.ChunkedArray, compute: Callable[[str], int]) -> tuple[np.ndarray, np.ndarray]:
    """The digest of each value of `column` that is not null, and its row."""
    encoded = pc.drop_null(column).combine_chunks().dictionary_encode()
    digests = np.fromiter(map(compute, encoded.dictionary.to_pylist()), np.int64)
    return digests[encoded.indices.to_numpy()], np.flatnonzero(np.asarray(column.is_valid(), dtype=bool))
