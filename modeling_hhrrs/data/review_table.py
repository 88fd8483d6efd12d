"""A table of reviews that histories are looked up in."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from functools import partial
from threading import RLock
from typing import cast

import numpy as np
import pyarrow as pa

from ..reviews import (
    ENTITY_TYPES,
    FIELDS,
    HISTORY_FIELD,
    EntityType,
    Entry,
    Review,
    UserInputError,
    clean_id,
    clean_review,
    compute_copy_digest,
    compute_digest,
    create_entry,
    deduplicate_entries,
    get_timestamp,
    is_repost,
    normalize_words,
    select_recent_entries,
)
from .reading import read_table
from .stored_review import StoredReview
from .tables import create_entries, get_text_mask, get_timestamps


class ReviewTable:
    """Reviews by customer and by product, each in order of time. Attach it as `processor.history`.

    `reviews` is anything that `load_reviews` reads. A review is identified by its customer and its text, so copies
    count once. The table lives in memory, and is never saved with a model. It is thread-safe.

    `add`, `remove` and `replace` find a review by a hash lookup and a binary search. Only the first write for a
    customer scans that customer's reviews, to index them.
    """

    def __init__(self, reviews: object = ()) -> None:
        table = read_table(reviews)
        self._lock = RLock()
        # The texts stay in Arrow, once; a timeline holds row indices.
        self._columns: dict[str, pa.ChunkedArray] = {name: table[name] for name in FIELDS}
        self._stored: dict[int, Review] = {}  # the added rows, and those of `_columns` that have been read
        self._next_row = len(table)
        self._timelines: dict[EntityType, dict[str, list[Entry]]] = {
            entity_type: defaultdict(list) for entity_type in ENTITY_TYPES
        }
        # Timelines by copy digest, for each customer, or product with anonymous reviews, that has been written to.
        self._copy_indexes: dict[tuple[EntityType, str | None], dict[int, list[Entry]]] = {}

        earliest_first = np.argsort(get_timestamps(table), kind="stable")
        entries = deduplicate_entries(
            create_entries(table), earliest_first[get_text_mask(table)[earliest_first]].tolist()
        )
        for entity_type, timelines in self._timelines.items():
            for entry in entries:
                if (entity_id := _get_id(entry, entity_type)) is not None:
                    timelines[entity_id].append(entry)
            for timeline in timelines.values():
                timeline.sort()

    def __getstate__(self) -> dict[str, object]:
        """A snapshot without the lock, which can be neither pickled nor copied."""
        with self._lock:
            timelines = {
                entity_type: defaultdict(list, {entity_id: list(timeline) for entity_id, timeline in by_id.items()})
                for entity_type, by_id in self._timelines.items()
            }
            snapshot = {"_timelines": timelines, "_stored": dict(self._stored), "_copy_indexes": {}, "_lock": None}
            return vars(self) | snapshot

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, _lock=RLock())

    def list_ids(self, entity_type: EntityType) -> list[str]:
        """The ids of every "customer" or "product" that has a review, those with the most reviews first."""
        with self._lock:
            timelines = self._timelines[entity_type]
            return sorted(timelines, key=lambda entity_id: -len(timelines[entity_id]))

    def reviews_of(self, entity_type: EntityType, entity_id: object) -> list[Review]:
        """All reviews by a "customer" or of a "product", oldest first."""
        with self._lock:
            reviews = [
                self._get_review(entry[3])
                for entry in self._get_timeline(entity_type, clean_id(entity_id, entity_type))
            ]
        return [cast(Review, dict(review)) for review in reviews]

    def find_review(self, review: Mapping[str, object]) -> Review | None:
        """The stored review that `add` would replace and `remove` would delete, or None."""
        clean = clean_review(review)
        with self._lock:
            entry = self._find_copy(clean)
            return None if entry is None else cast(Review, dict(self._get_review(entry[3])))

    def attach_histories(self, review: Review, size: int, allow_later: bool = False) -> Review:
        """A clean review with each history that it lacks filled in from the table."""
        review = cast(Review, dict(review))
        # A row of an Arrow table carries its digest.
        copy_digest = cast(int | None, review.get("copy_digest")) or compute_copy_digest(review["text"])
        query = (get_timestamp(review["time"]), 0, copy_digest, 0, review["customer_id"], review["product_id"])
        is_repost_row = partial(self._is_repost, review["text"])
        with self._lock:
            stored = self._stored
            for entity_type, name in HISTORY_FIELD.items():
                if review.get(name) is None:
                    timeline = self._get_timeline(entity_type, _get_id(query, entity_type))
                    entries = select_recent_entries(timeline, query, size, allow_later, is_repost_row)
                    try:
                        review[name] = [stored[entry[3]] for entry in entries]
                    except KeyError:  # a row is read for the first time
                        review[name] = [self._get_review(entry[3]) for entry in entries]
        return review

    def iterate_histories(
        self, reviews: pa.Table, entity_type: EntityType, size: int, allow_later: bool = False
    ) -> Iterator[list[Entry]]:
        """One history for each row of a table of clean reviews, as entries of this table."""
        texts = reviews["text"]

        def is_repost_row(row: int) -> bool:
            return self._is_repost(texts[query[3]].as_py(), row)

        for query in create_entries(reviews):
            with self._lock:
                timeline = self._get_timeline(entity_type, _get_id(query, entity_type))
                entries = select_recent_entries(timeline, query, size, allow_later, is_repost_row)
            yield entries

    def add(self, review: Mapping[str, object]) -> None:
        """Adds a review, replacing any copy of it. `time` defaults to the copy's, or else to the current time."""
        clean = clean_for_storage(review)
        with self._lock:
            self._insert_review(clean, replaced=self._find_copy(clean))

    def remove(self, review: Mapping[str, object]) -> None:
        """Removes the review with this customer and text; without a customer, the one with this product and text."""
        clean = clean_review(review)
        with self._lock:
            self._delete_entry(self._require_entry(clean))

    def replace(self, old: Mapping[str, object], new: Mapping[str, object]) -> None:
        """Replaces the review `old` with `new`. If either is invalid, the table is unchanged."""
        clean_new, clean_old = clean_for_storage(new), clean_review(old)
        with self._lock:
            self._insert_review(clean_new, replaced=self._require_entry(clean_old))

    def remove_customer(self, customer_id: object) -> int:
        """Removes all of a customer's reviews, from the products' histories too, and returns their count."""
        with self._lock:
            newest_first = self._get_timeline("customer", clean_id(customer_id, "customer"))[::-1]
            for entry in newest_first:
                self._delete_entry(entry)
        return len(newest_first)

    # The callers of the methods below hold the lock.

    def _get_timeline(self, entity_type: EntityType, entity_id: str | None) -> list[Entry]:
        return [] if entity_id is None else self._timelines[entity_type].get(entity_id, [])

    def _get_review(self, row: int) -> Review:
        if row not in self._stored:
            self._stored[row] = cast(Review, StoredReview(self._columns, row))
        return self._stored[row]

    def _is_repost(self, text: str, row: int) -> bool:
        return is_repost(normalize_words(text), normalize_words(self._get_review(row)["text"]))

    def _get_copy_index(self, customer_id: str | None, product_id: str | None) -> dict[int, list[Entry]]:
        """The customer's entries by copy digest or, without a customer, the product's anonymous entries."""
        key: tuple[EntityType, str | None]
        key = ("product", product_id) if customer_id is None else ("customer", customer_id)
        if key not in self._copy_indexes:
            if not (timeline := self._get_timeline(*key)):  # not cached, so that an unknown id is not retained
                return {}
            index = self._copy_indexes[key] = {}
            for entry in timeline:
                if entry[4] == customer_id:
                    index.setdefault(entry[2], []).append(entry)
        return self._copy_indexes[key]

    def _find_copy(self, review: Review) -> Entry | None:
        copy_index = self._get_copy_index(review["customer_id"], review["product_id"])
        copies = copy_index.get(compute_copy_digest(review["text"]), [])
        if review["customer_id"] is not None or review["time"] is None:
            return copies[0] if copies else None
        time = get_timestamp(review["time"])
        index = bisect_left(copies, (time,))
        return copies[index] if index < len(copies) and copies[index][0] == time else None

    def _require_entry(self, review: Review) -> Entry:
        if (entry := self._find_copy(review)) is None:
            raise KeyError("The table has no review with this customer_id and text.")
        return entry

    def _insert_review(self, review: Review, replaced: Entry | None) -> None:
        if review["time"] is None:
            now = datetime.now(UTC).replace(tzinfo=None)
            review["time"] = self._get_review(replaced[3])["time"] if replaced else now
        if replaced:
            self._delete_entry(replaced)
        if copy := self._find_copy(review):
            self._delete_entry(copy)
        row = self._next_row
        self._next_row += 1
        self._stored[row] = cast(Review, StoredReview(review))
        text, customer_id, product_id = review["text"], review["customer_id"], review["product_id"]
        copy_digest = compute_copy_digest(text)
        entry = create_entry(
            get_timestamp(review["time"]), compute_digest(text), copy_digest, row, customer_id, product_id
        )
        _insert_sorted(self._get_copy_index(customer_id, product_id).setdefault(copy_digest, []), entry)
        for entity_type in ENTITY_TYPES:
            if (entity_id := _get_id(entry, entity_type)) is not None:
                _insert_sorted(self._timelines[entity_type][entity_id], entry)

    def _delete_entry(self, entry: Entry) -> None:
        _, _, copy_digest, row, customer_id, product_id = entry
        index = self._get_copy_index(customer_id, product_id)
        del index[copy_digest][bisect_left(index[copy_digest], entry)]
        if not index[copy_digest]:
            del index[copy_digest]
        for entity_type in ENTITY_TYPES:
            if (entity_id := _get_id(entry, entity_type)) is not None:
                timeline = self._timelines[entity_type][entity_id]
                del timeline[bisect_left(timeline, entry)]
                if not timeline:
                    del self._timelines[entity_type][entity_id]
                    self._copy_indexes.pop((entity_type, entity_id), None)
        self._stored.pop(row, None)


def _get_id(entry: Entry, entity_type: EntityType) -> str | None:
    return entry[4] if entity_type == "customer" else entry[5]


def _insert_sorted(timeline: list[Entry], entry: Entry) -> None:
    index = bisect_left(timeline, entry)
    timeline[index:index] = [entry]  # one memmove, where `insort` shifts the later entries in a loop


def clean_for_storage(review: Mapping[str, object], rating_scale: int | None = None) -> Review:
    """The standard fields of `review`, cleaned. Raises `UserInputError` unless it can be part of a history."""
    clean = clean_review({name: review.get(name) for name in FIELDS}, rating_scale)
    if not clean["text"] or not (clean["customer_id"] or clean["product_id"]):
        raise UserInputError("to serve as history, a review needs a text, and a customer_id or a product_id")
    return clean
