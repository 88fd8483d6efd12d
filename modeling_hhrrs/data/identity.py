"""Decides whether two records, such as a request and a row of an export, are the same review.

`review_id` decides where both have one from the shop. Otherwise the author, the product and the text do.
"""

import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar, cast
from uuid import uuid4

from ..history_timelines import get_timestamp
from ..review_cleaning import normalize_unicode
from ..review_copies import compute_copy_digest, is_short_text
from ..reviews import Review, UserInputError, compute_digest

Key = TypeVar("Key")

SECONDS_PER_DAY = 86_400
_ASSIGNED_ID_PREFIX = "hhrrs-"


class AmbiguousReviewError(UserInputError):
    """A review without a `review_id` matches several different reviews."""

    def __init__(self, match_count: int) -> None:
        super().__init__(
            f"it matches {match_count} reviews; pass its review_id, or the product_id, time, rating or summary that "
            "distinguishes it"
        )


class Identity(NamedTuple):
    """The fields that identify a review, with a digest instead of each text and id. None is an unknown value.

    Stores hold these tuples, so a change to a field or to its digest needs a migration.
    """

    review_ids: tuple[int, ...]  # the shop's, and any that the server has assigned
    has_shop_id: bool
    text: int | None
    is_short: bool  # whether different customers may have written this text independently
    product: int | None
    customer: int | None
    customer_aliases: tuple[int, ...]
    timestamp: float | None
    rating: int | None
    summary: int | None

    @property
    def customer_keys(self) -> tuple[int, ...]:
        return self.customer_aliases if self.customer is None else (self.customer, *self.customer_aliases)

    def shares_id(self, other: "Identity") -> bool:
        return any(review_id in other.review_ids for review_id in self.review_ids)

    def remove_ids(self) -> "Identity":
        return self._replace(review_ids=(), has_shop_id=False)


def create_review_id() -> str:
    """An id for a review that has none from the shop."""
    return _ASSIGNED_ID_PREFIX + uuid4().hex


def is_shop_id(review_id: str | None) -> bool:
    return review_id is not None and not review_id.startswith(_ASSIGNED_ID_PREFIX)


def compute_customer_key(customer_id: str) -> int:
    """A digest of a clean id that ignores letter case, Unicode normalization forms and repeated spaces."""
    if not customer_id.isascii():
        customer_id = unicodedata.normalize("NFKC", normalize_unicode(customer_id))
    return compute_digest(" ".join(customer_id.casefold().split()))


def compute_customer_keys(customer_ids: Iterable[str]) -> list[int]:
    """The digests under which an erasure can name these ids. A store of hhrrs 0.5 has that of the exact spelling."""
    return sorted({compute(value) for value in customer_ids for compute in (compute_customer_key, compute_digest)})


def create_identity(review: Review) -> Identity:
    """The identity of a clean review, whose text may be empty if it has a `review_id`."""
    review_id, text, summary = review.get("review_id"), review["text"], review["summary"]
    return Identity(
        review_ids=() if review_id is None else (compute_digest(review_id),),
        has_shop_id=is_shop_id(review_id),
        text=compute_copy_digest(text) if text else None,
        is_short=is_short_text(text),
        product=None if review["product_id"] is None else compute_digest(review["product_id"]),
        customer=None if review["customer_id"] is None else compute_customer_key(review["customer_id"]),
        customer_aliases=tuple(review.get("customer_aliases") or ()),
        timestamp=None if review["time"] is None else get_timestamp(review["time"]),
        rating=review["rating"],
        summary=None if summary is None else compute_digest(summary),
    )


def is_same_review(first: Identity, second: Identity) -> bool:
    """Whether the two share a `review_id` or else have the same text, and no identifying field that differs."""
    if first.shares_id(second):
        return True
    if first.text is None or first.text != second.text or (first.has_shop_id and second.has_shop_id):
        return False
    if first.customer in second.customer_keys or second.customer in first.customer_keys:
        return not _differ(first.product, second.product)
    # What remains is a guest's review. An export may name its author, but only a long text shows that it is the same.
    customer_count = sum(identity.customer is not None for identity in (first, second))
    if customer_count > (0 if first.is_short else 1):
        return False
    if first.customer_keys and second.customer_keys and set(first.customer_keys).isdisjoint(second.customer_keys):
        return False
    if first.is_short and _differ(first.rating, second.rating):
        return False
    return first.product == second.product and _is_same_time(first.timestamp, second.timestamp)


def _differ(first: int | None, second: int | None) -> bool:
    return first is not None and second is not None and first != second


def _is_same_time(first: float | None, second: float | None) -> bool:
    """Compares at the coarser precision of the two, since an export may have only the day or the minute."""
    if first is None or second is None or first == second:
        return True
    return any(
        first // unit == second // unit and 0 in (first % unit, second % unit) for unit in (SECONDS_PER_DAY, 60, 1)
    )


def is_uncertain_match(first: Identity, second: Identity) -> bool:
    """Whether two identities that pass `is_same_review` may still be those of two guests who wrote the same words."""
    has_customer = first.customer is not None or second.customer is not None
    has_times = first.timestamp is not None and second.timestamp is not None
    return first.is_short and not (first.shares_id(second) or has_customer or has_times)


def narrow_matches(query: Identity, matches: Sequence[tuple[Key, Identity]]) -> list[tuple[Key, Identity]]:
    """Those of `matches` that have an id of `query`, or else those that have its summary, or else all."""
    by_id = [(key, identity) for key, identity in matches if query.shares_id(identity)]
    by_summary = [(key, identity) for key, identity in matches if query.summary and identity.summary == query.summary]
    return by_id or by_summary or list(matches)


def select_replaced(query: Identity, matches: Mapping[Key, Identity]) -> list[Key]:
    """The keys of those of its narrowed `matches` that a review replaces. With none, it is a new review.

    Raises:
        AmbiguousReviewError: It is one of several reviews by a customer.
    """
    if any(map(query.shares_id, matches.values())):
        return list(matches)
    if query.review_ids:  # a new id is evidence of a new review
        matches = {key: identity for key, identity in matches.items() if not is_uncertain_match(query, identity)}
    if len(matches) <= 1:
        return list(matches)
    repeated_keys = [key for key, identity in matches.items() if identity.remove_ids() == query.remove_ids()]
    if not repeated_keys and query.customer is not None:
        raise AmbiguousReviewError(len(matches))
    return repeated_keys[:1]


def select_deleted(query: Identity, matches: Mapping[Key, Identity]) -> list[Key]:
    """The keys of its narrowed `matches`, all of which a deletion removes.

    Raises:
        AmbiguousReviewError: They differ in a field that `query` lacks.
    """
    if len(set(matches.values())) > 1 and not any(map(query.shares_id, matches.values())):
        raise AmbiguousReviewError(len(matches))
    return list(matches)


def inherit_fields(review: Review, replaced: Review) -> Review:
    """`review` with the ids and the time of the review that it replaces, where it has none."""
    names = ["customer_id", "product_id", "time", "review_id"]
    if review["customer_id"] in (None, replaced["customer_id"]) or replaced["customer_id"] is None:
        names.append("customer_aliases")
    inherited = {name: replaced.get(name) for name in names if review.get(name) is None and replaced.get(name)}
    if is_shop_id(replaced.get("review_id")) and not is_shop_id(review.get("review_id")):
        inherited["review_id"] = replaced["review_id"]
    return cast(Review, {**review, **inherited})
