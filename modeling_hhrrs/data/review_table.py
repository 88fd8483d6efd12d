"""A table of reviews that histories are looked up in."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from threading import RLock
from typing import cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..history_timelines import ReviewIndex, TimelineEntry, create_entry, find_recent_entries
from ..review_cleaning import clean_id, clean_review
from ..reviews import COLUMN_FIELDS, ENTITY_TYPES, EntityType, Review, UserInputError
from .identity import (
    Identity,
    compute_customer_key,
    create_identity,
    inherit_fields,
    narrow_matches,
    select_deleted,
    select_replaced,
)
from .identity_index import TableIndex
from .near_copies import get_distinct_review_mask
from .reading import read_table
from .stored_review import StoredReview
from .tables import get_review, iterate_entries


class ReviewTable(ReviewIndex):
    """Reviews by customer and by product, each in order of time. Attach it as `processor.history`.

    `reviews` is anything that `load_reviews` reads. A review is identified by its `review_id` or else by its customer,
    product and text, so copies count once. The table lives in memory, and is never saved with a model. It is
    thread-safe.

    The first call of `add`, `remove`, `replace` or `remove_customer` builds an index. Later calls find a review by a
    hash lookup and a binary search.
    """

    def __init__(self, reviews: object = ()) -> None:
        super().__init__()
        self._table = table = read_table(reviews)
        self._lock = RLock()
        # The texts stay in Arrow, once. `_stored` holds the added rows, and those of `_columns` that have been read.
        self._columns: dict[str, pa.ChunkedArray] = {name: table[name] for name in COLUMN_FIELDS}
        self._next_row = len(table)
        self._row_mask = get_distinct_review_mask(table)
        self._added_identities: dict[int, Identity] = {}
        self._index: TableIndex | None = None
        self._fill_timelines(list(iterate_entries(table, np.flatnonzero(self._row_mask))))

    def __getstate__(self) -> dict[str, object]:
        """Returns a snapshot without the lock, which can be neither pickled nor copied."""
        with self._lock:
            timelines = {
                entity_type: defaultdict(list, {entity_id: list(timeline) for entity_id, timeline in by_id.items()})
                for entity_type, by_id in self._timelines.items()
            }
            copies = {name: getattr(self, name).copy() for name in ("_stored", "_row_mask", "_added_identities")}
            return vars(self) | copies | {"_timelines": timelines, "_index": None, "_lock": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, _lock=RLock())

    def list_ids(self, entity_type: EntityType) -> list[str]:
        """Lists the ids of every "customer" or "product" that has a review, those with the most reviews first."""
        with self._lock:
            timelines = self._timelines[entity_type]
            return sorted(timelines, key=lambda entity_id: -len(timelines[entity_id]))

    def reviews_of(self, entity_type: EntityType, entity_id: object) -> list[Review]:
        """Returns all reviews by a "customer" or of a "product", oldest first."""
        return list(self.get_reviews_by_row(entity_type, entity_id).values())

    def get_reviews_by_row(self, entity_type: EntityType, entity_id: object) -> dict[int, Review]:
        """Returns the result of `reviews_of`, by each review's row, which for an initial review is its index."""
        with self._lock:
            timeline = self._get_timeline(entity_type, clean_id(entity_id, entity_type))
            reviews = {entry.row: self._get_review(entry.row) for entry in timeline}
        return {row: cast(Review, dict(review)) for row, review in reviews.items()}

    def list_product_timestamps(self) -> np.ndarray:
        """Lists the result of `get_timestamp` for every review of a product."""
        with self._lock:
            return np.array([entry.time for timeline in self._timelines["product"].values() for entry in timeline])

    def attach_histories(self, review: Review, size: int, allow_later: bool = False) -> Review:
        with self._lock:
            return super().attach_histories(review, size, allow_later)

    def count_history_lengths(
        self, reviews: pa.Table, entity_type: EntityType, size: int, allow_later: bool = False
    ) -> list[int]:
        """Selects one history from this table for each row of a table of clean reviews, and returns their lengths."""
        texts = reviews["text"]

        def is_repost_row(row: int) -> bool:
            return self._is_repost(texts[query.row].as_py(), row)

        lengths = [0] * len(reviews)
        # In the order of the ids, so that a timeline stays in the CPU's cache for all of its queries.
        rows = pc.sort_indices(reviews[f"{entity_type}_id"]).to_numpy().astype(np.int64)
        for query in iterate_entries(reviews, rows):
            with self._lock:
                timeline = self._get_timeline(entity_type, query.get_id(entity_type))
                lengths[query.row] = len(find_recent_entries(timeline, query, size, allow_later, is_repost_row))
        return lengths

    def add(self, review: Mapping[str, object]) -> None:
        """Adds a review, or replaces the one with its identity. `time` defaults to that one's, or else to now."""
        clean = clean_for_storage(review)
        with self._lock:
            self._replace_rows(self._find_replaced_rows(clean), clean)

    def remove(self, review: Mapping[str, object]) -> None:
        """Removes the review with this `review_id`, or with this text and these other fields."""
        query = clean_query(review)
        with self._lock:
            self.delete_rows(self._require_rows(query))

    def replace(self, old: Mapping[str, object], new: Mapping[str, object]) -> None:
        """Replaces the review `old` with `new`. If either is invalid, the table is unchanged."""
        clean_new, query = clean_for_storage(new), clean_query(old)
        with self._lock:
            self._replace_rows([*self._require_rows(query), *self._find_replaced_rows(clean_new)], clean_new)

    def remove_customer(self, customer_id: object) -> int:
        """Removes all of a customer's reviews, from the products' histories too, and returns their count."""
        if (clean_customer_id := clean_id(customer_id, "customer")) is None:
            return 0
        with self._lock:
            rows = self._get_index().find_customer_reviews(compute_customer_key(clean_customer_id))
            self.delete_rows(rows)
        return len(rows)

    def insert_row(self, review: Review) -> int:
        """Adds a clean review without looking for its identity, and returns its row."""
        with self._lock:
            row = self._next_row
            self._next_row += 1
            self._added_identities[row] = identity = create_identity(review)
            if self._index is not None:
                self._index.add(row, [identity])
            time = review["time"] or datetime.now(UTC).replace(tzinfo=None)
            self._stored[row] = cast(Review, StoredReview(review | {"time": time}))
            entry = create_entry(self._get_review(row), row)
            for entity_type in ENTITY_TYPES:
                if (entity_id := entry.get_id(entity_type)) is not None:
                    _insert_sorted(self._timelines[entity_type][entity_id], entry)
        return row

    def delete_rows(self, rows: Iterable[int]) -> None:
        """Deletes those of `rows` that are present: rows of the initial reviews, and results of `insert_row`."""
        with self._lock:
            for row in rows:
                if row in self._added_identities or self._row_mask[row : row + 1].any():
                    self._delete_row(row)

    # The callers of the methods below hold the lock.

    def _get_review(self, row: int) -> Review:
        if row not in self._stored:
            self._stored[row] = cast(Review, StoredReview(self._columns, row))
        return self._stored[row]

    def _get_index(self) -> TableIndex:
        if self._index is None:
            self._index = TableIndex(self._table, self._row_mask)
            for row, identity in self._added_identities.items():
                self._index.add(row, [identity])
        return self._index

    def _find_matches(self, query: Identity) -> dict[int, Identity]:
        return dict(narrow_matches(query, self._get_index().find_matches(query)))

    def _find_replaced_rows(self, review: Review) -> list[int]:
        query = create_identity(review)
        return select_replaced(query, self._find_matches(query))

    def _require_rows(self, review: Review) -> list[int]:
        query = create_identity(review)
        if not (rows := select_deleted(query, self._find_matches(query))):
            raise KeyError("The table has no such review.")
        return rows

    def _replace_rows(self, rows: list[int], review: Review) -> None:
        if rows:
            is_added = rows[0] in self._added_identities
            review = inherit_fields(review, self._stored[rows[0]] if is_added else get_review(self._table, rows[0]))
        self.delete_rows(rows)
        self.insert_row(review)

    def _delete_row(self, row: int) -> None:
        entry = create_entry(self._get_review(row), row)
        for entity_type in ENTITY_TYPES:
            if (entity_id := entry.get_id(entity_type)) is not None:
                timeline = self._timelines[entity_type][entity_id]
                del timeline[bisect_left(timeline, entry)]
                if not timeline:
                    del self._timelines[entity_type][entity_id]
        del self._stored[row]
        self._added_identities.pop(row, None)
        self._row_mask[row : row + 1] = False
        if self._index is not None:
            self._index.remove(row)


def _insert_sorted(timeline: list[TimelineEntry], entry: TimelineEntry) -> None:
    index = bisect_left(timeline, entry)
    timeline[index:index] = [entry]  # one memmove, where `insort` shifts the later entries in a loop


def clean_for_storage(review: Mapping[str, object], rating_scale: int | None = None) -> Review:
    """Cleans the standard fields of `review`. Raises `UserInputError` unless it can be part of a history."""
    clean = _clean_standard_fields(review, rating_scale)
    if not _can_be_history(clean):
        raise UserInputError("to serve as history, a review needs a text, and a customer_id or a product_id")
    return clean


def clean_query(review: Mapping[str, object], rating_scale: int | None = None) -> Review:
    """Cleans the standard fields of `review`. Raises `UserInputError` unless they can name a review."""
    clean = _clean_standard_fields(review, rating_scale)
    if "review_id" not in clean and not _can_be_history(clean):
        raise UserInputError("a review is named by its review_id, or by its text and its customer_id or product_id")
    return clean


def _clean_standard_fields(review: Mapping[str, object], rating_scale: int | None) -> Review:
    return clean_review({name: review.get(name) for name in COLUMN_FIELDS}, rating_scale)


def _can_be_history(review: Review) -> bool:
    return bool(review["text"] and (review["customer_id"] or review["product_id"]))
