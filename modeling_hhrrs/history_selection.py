"""Finds the earlier reviews that may be in a review's history, inline or in a collection of reviews."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from datetime import datetime, timedelta
from itertools import accumulate
from operator import itemgetter

from .review_copies import compute_copy_digest, get_copy_key, is_repost, is_short_text, normalize_words
from .reviews import EPOCH, HISTORY_FIELD, EntityType, Review, compute_digest

# History selection, for both inline histories and `ReviewTable`.

# (time, tie-break, copy digest, row, customer_id, product_id, review_id). A timeline is a sorted list of entries.
Entry = tuple[float, int, int, int, str | None, str | None, str | None]

UNDATED = -math.inf
# Bounds the search for copies, since thousands of reviews of one product can have the same text.
MAX_COPY_CANDIDATES = 64
_MAX_DIGEST = 2**63
_get_entry_time = itemgetter(0)


def get_timestamp(time: datetime | None) -> float:
    """Seconds since 1970, or `UNDATED`."""
    return UNDATED if time is None else (time - EPOCH).total_seconds()


def _get_listed_timestamps(history: Sequence[Review]) -> list[float]:
    """The timestamps of reviews listed oldest first. An undated review takes the maximum of those before it."""
    times = [get_timestamp(review["time"]) for review in history]
    return [newest if time == UNDATED else time for time, newest in zip(times, accumulate(times, max), strict=True)]


def create_entry(
    time: float,
    text_digest: int,
    copy_digest: int,
    row: int,
    customer_id: str | None,
    product_id: str | None,
    review_id: str | None,
) -> Entry:
    """Reviews of one date are ordered by `text_digest`, so that the order of a file does not matter.

    A table's undated reviews count as its oldest, and keep their input order.
    """
    return (time, row if time == UNDATED else text_digest, copy_digest, row, customer_id, product_id, review_id)


def select_recent_entries(
    timeline: Sequence[Entry], query: Entry, size: int, allow_later: bool, is_repost_row: Callable[[int], bool]
) -> list[Entry]:
    """The last `size` entries up to and including the time of `query`, oldest first, without any copy of `query`.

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
    end = bisect_right(timeline, time, key=_get_entry_time)
    selected: dict[Hashable, Entry] = {}
    skipped_count = 0  # since the last selected entry
    for index in range(end - 1, -1, -1):
        if len(selected) == size or skipped_count > MAX_COPY_CANDIDATES:
            break
        entry = timeline[index]
        key = entry[3] if entry[4] is None else (entry[4], entry[2])
        is_query = (
            entry[2] == copy_digest
            or (review_id is not None and entry[6] == review_id)
            or (has_both_ids and entry[4] == customer_id and entry[5] == product_id and is_repost_row(entry[3]))
        )
        if is_query or key in selected:
            skipped_count += 1
        else:
            selected[key], skipped_count = entry, 0
    return list(reversed(selected.values()))


def select_history(review: Review, entity_type: EntityType, size: int, allow_later: bool) -> list[Review]:
    """The reviews that the model reads from a clean review's inline history, oldest first."""
    candidates = [candidate for candidate in review.get(HISTORY_FIELD[entity_type]) or () if candidate["text"]]
    if not candidates:
        return []
    times = _get_listed_timestamps(candidates)
    time_counts = Counter(times)

    def create_inline_entry(other: Review, time: float, row: int) -> Entry:
        # The reviews of an inline history share the id of `entity_type`, whether or not they state it.
        customer_id = entity_type if entity_type == "customer" else other["customer_id"]
        product_id = entity_type if entity_type == "product" else other["product_id"]
        tie_break = _MAX_DIGEST + row
        if other["time"]:
            tie_break = compute_digest(other["text"]) if time_counts[time] > 1 else 0
        return (
            time,
            tie_break,
            compute_copy_digest(other["text"]),
            row,
            customer_id,
            product_id,
            other.get("review_id"),
        )

    def is_repost_row(row: int) -> bool:
        return is_repost(normalize_words(review["text"]), normalize_words(candidates[row]["text"]))

    originals: dict[Hashable, Entry] = {}
    for entry in sorted(map(create_inline_entry, candidates, times, range(len(candidates))), key=_get_entry_time):
        _, _, copy_digest, row, customer_id, product_id, review_id = entry
        other = candidates[row]
        key = get_copy_key({**other, "customer_id": customer_id}, copy_digest, is_short_text(other["text"]))
        originals.setdefault(row if key is None else (key, product_id, review_id), entry)
    timeline, query = sorted(originals.values()), create_inline_entry(review, get_timestamp(review["time"]), len(times))
    return [candidates[entry[3]] for entry in select_recent_entries(timeline, query, size, allow_later, is_repost_row)]
