"""Finds the earlier reviews that may be in a review's history: inline, or in an index of reviews."""

import math
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from functools import partial
from itertools import accumulate
from operator import attrgetter
from typing import NamedTuple, Protocol, cast, runtime_checkable

from .review_cleaning import clean_history
from .review_copies import compute_copy_digest, get_copy_key, is_repost, is_short_text, normalize_words
from .reviews import ENTITY_TYPES, EPOCH, HISTORY_FIELD, EntityType, Review, UserInputError, compute_digest

UNDATED = -math.inf
# Bounds the search for copies, since thousands of reviews of one product can have the same text.
MAX_COPY_CANDIDATES = 64
_MAX_DIGEST = 2**63


class TimelineEntry(NamedTuple):
    """A review in a timeline, which is a sorted list of entries."""

    time: float
    tie_break: int
    copy_digest: int
    row: int
    customer_id: str | None
    product_id: str | None
    review_id: str | None

    def get_id(self, entity_type: EntityType) -> str | None:
        return self.customer_id if entity_type == "customer" else self.product_id


def get_timestamp(time: datetime | None) -> float:
    """Converts `time` to seconds since 1970, and None to `UNDATED`."""
    return UNDATED if time is None else (time - EPOCH).total_seconds()


def create_entry(review: Review, row: int) -> TimelineEntry:
    """Creates the entry of the `review` in an index's `row`.

    Reviews of one date are ordered by their texts' digests, so that the order of a file does not matter. Undated
    reviews count as the oldest, and keep their order.
    """
    time, text = get_timestamp(review["time"]), review["text"]
    tie_break = row if time == UNDATED else compute_digest(text)
    ids = review["customer_id"], review["product_id"], review.get("review_id")
    return TimelineEntry(time, tie_break, compute_copy_digest(text), row, *ids)


def find_recent_entries(
    timeline: Sequence[TimelineEntry],
    query: TimelineEntry,
    size: int,
    allow_later: bool,
    is_repost_row: Callable[[int], bool],
) -> list[TimelineEntry]:
    """Finds the last `size` entries up to and including the time of `query`, oldest first, without any copy of `query`.

    A customer's text counts once, since shops repeat a review under each variant of a product.

    Args:
        is_repost_row: Compares the texts. It is called only for rows with the customer and the product of `query`.
    """
    time, _, copy_digest, _, customer_id, product_id, review_id = query
    if allow_later:
        time = math.inf
    elif time == UNDATED:  # a new review, in any time zone
        time = get_timestamp(datetime.now() + timedelta(days=1))
    has_both_ids = customer_id is not None and product_id is not None
    end = bisect_right(timeline, (time, math.inf))
    selected: dict[Hashable, TimelineEntry] = {}
    skipped_count = 0  # since the last selected entry
    for index in range(end - 1, -1, -1):
        if len(selected) == size or skipped_count > MAX_COPY_CANDIDATES:
            break
        entry = timeline[index]
        entry_customer_id, entry_digest = entry.customer_id, entry.copy_digest
        key = entry.row if entry_customer_id is None else (entry_customer_id, entry_digest)
        has_same_ids = has_both_ids and entry_customer_id == customer_id and entry.product_id == product_id
        is_query = (
            entry_digest == copy_digest
            or (review_id is not None and entry.review_id == review_id)
            or (has_same_ids and is_repost_row(entry.row))
        )
        if is_query or key in selected:
            skipped_count += 1
        else:
            selected[key], skipped_count = entry, 0
    return list(reversed(selected.values()))


def _create_timeline(entries: Iterable[TimelineEntry], reviews: Sequence[Review]) -> list[TimelineEntry]:
    """Sorts the `entries` of `reviews`, and keeps only the earliest copy of each review."""
    originals: dict[Hashable, TimelineEntry] = {}
    for entry in sorted(entries, key=attrgetter("time")):
        review = reviews[entry.row]
        key = get_copy_key(
            {**review, "customer_id": entry.customer_id}, entry.copy_digest, is_short_text(review["text"])
        )
        originals.setdefault(entry.row if key is None else (key, entry.product_id, entry.review_id), entry)
    return sorted(originals.values())


def _get_listed_timestamps(history: Sequence[Review]) -> list[float]:
    """Returns the timestamps of `history`, which is oldest first. An undated review takes the latest before it."""
    times = [get_timestamp(review["time"]) for review in history]
    return [newest if time == UNDATED else time for time, newest in zip(times, accumulate(times, max), strict=True)]


def find_inline_history(review: Review, entity_type: EntityType, size: int, allow_later: bool) -> list[Review]:
    """Finds the latest `size` reviews that may be read from the inline history of a clean `review`, oldest first."""
    candidates = [candidate for candidate in review.get(HISTORY_FIELD[entity_type]) or () if candidate["text"]]
    if not candidates:
        return []
    times = _get_listed_timestamps(candidates)
    time_counts = Counter(times)

    def create_inline_entry(other: Review, time: float, row: int) -> TimelineEntry:
        tie_break = _MAX_DIGEST + row
        if other["time"]:
            tie_break = compute_digest(other["text"]) if time_counts[time] > 1 else 0
        return TimelineEntry(
            time,
            tie_break,
            compute_copy_digest(other["text"]),
            row,
            # The reviews of an inline history share the id of `entity_type`, whether or not they state it.
            customer_id=entity_type if entity_type == "customer" else other["customer_id"],
            product_id=entity_type if entity_type == "product" else other["product_id"],
            review_id=other.get("review_id"),
        )

    def is_repost_row(row: int) -> bool:
        return is_repost(normalize_words(review["text"]), normalize_words(candidates[row]["text"]))

    timeline = _create_timeline(map(create_inline_entry, candidates, times, range(len(candidates))), candidates)
    query = create_inline_entry(review, get_timestamp(review["time"]), len(times))
    return [candidates[entry.row] for entry in find_recent_entries(timeline, query, size, allow_later, is_repost_row)]


@runtime_checkable
class HistorySource(Protocol):
    """What the processor looks histories up in."""

    def attach_histories(self, review: Review, size: int, allow_later: bool) -> Review:
        """Returns `review` with up to `size` clean reviews, oldest first, for each history that it lacks."""


class IndexedReview(dict[str, object]):
    """A clean review, in which the processor caches its tokens."""

    token_ids: object = None


class ReviewIndex:
    """Holds `reviews` by customer and by product, each in order of time. Copies of a review count once."""

    def __init__(self, reviews: Iterable[Mapping[str, object] | str] = ()) -> None:
        cleaned = [review for review in clean_history(reviews, "history", None) if review["text"]]
        if cleaned and not any(review["customer_id"] or review["product_id"] for review in cleaned):
            raise UserInputError("No review of history has a customer_id or a product_id, so none can be looked up.")
        self._stored = {row: cast(Review, IndexedReview(review)) for row, review in enumerate(cleaned)}
        self._timelines: dict[EntityType, dict[str, list[TimelineEntry]]] = {
            entity_type: defaultdict(list) for entity_type in ENTITY_TYPES
        }
        self._fill_timelines(_create_timeline(map(create_entry, cleaned, range(len(cleaned))), cleaned))

    def attach_histories(self, review: Review, size: int, allow_later: bool = False) -> Review:
        """Returns a clean `review` with up to `size` reviews, oldest first, for each history that it lacks."""
        review = cast(Review, dict(review))
        # A row of an Arrow table carries its digest.
        copy_digest = cast(int | None, review.get("copy_digest")) or compute_copy_digest(review["text"])
        ids = review["customer_id"], review["product_id"], review.get("review_id")
        query = TimelineEntry(get_timestamp(review["time"]), 0, copy_digest, 0, *ids)
        is_repost_row = partial(self._is_repost, review["text"])
        for entity_type, name in HISTORY_FIELD.items():
            if review.get(name) is None:
                timeline = self._get_timeline(entity_type, query.get_id(entity_type))
                entries = find_recent_entries(timeline, query, size, allow_later, is_repost_row)
                review[name] = [self._get_review(entry.row) for entry in entries]
        return review

    def _fill_timelines(self, entries: Sequence[TimelineEntry]) -> None:
        for entity_type, timelines in self._timelines.items():
            for entry, entity_id in zip(entries, map(attrgetter(f"{entity_type}_id"), entries), strict=True):
                if entity_id is not None:
                    timelines[entity_id].append(entry)
            for timeline in timelines.values():
                timeline.sort()

    def _get_timeline(self, entity_type: EntityType, entity_id: str | None) -> list[TimelineEntry]:
        return [] if entity_id is None else self._timelines[entity_type].get(entity_id, [])

    def _get_review(self, row: int) -> Review:
        return self._stored[row]

    def _is_repost(self, text: str, row: int) -> bool:
        return is_repost(normalize_words(text), normalize_words(self._get_review(row)["text"]))
