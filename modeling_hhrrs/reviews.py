"""The types of a review and of a prediction, and the digests of their values."""

import hashlib
from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import islice
from typing import Literal, NotRequired, TypedDict, TypeVar, get_args

Item = TypeVar("Item")


class UserInputError(ValueError):
    """Data, an argument or a checkpoint that the user can correct. The command line prints it without a traceback."""


class Review(TypedDict):
    """A clean review. A missing value is None."""

    customer_id: str | None
    product_id: str | None
    text: str
    summary: str | None
    rating: int | None
    time: datetime | None
    review_id: NotRequired[str]
    # Digests of the customer's other names in an export, such as an e-mail address, by which an erasure finds it.
    customer_aliases: NotRequired[list[int]]
    shared_name: NotRequired[str]  # the export's customer, where the reader took it for no id
    customer_history: NotRequired[list["Review"]]
    product_history: NotRequired[list["Review"]]


class Prediction(TypedDict):
    """The pipeline's output for one review. docs/api.md describes each key."""

    summary: str | None
    rating: int | None
    rating_scores: NotRequired[list[float] | None]
    confidence: NotRequired[float | None]
    needs_review: NotRequired[bool | None]
    rating_used: NotRequired[bool]
    alternatives: NotRequired[list[str]]
    summary_score: NotRequired[float | None]
    alternative_scores: NotRequired[list[float | None]]
    attention: NotRequired[dict[str, list[dict[str, object]]]]
    balanced_rating: NotRequired[int | None]


FieldName = Literal["customer_id", "product_id", "text", "summary", "rating", "time", "review_id"]
IdField = Literal["customer_id", "product_id"]
HistoryField = Literal["customer_history", "product_history"]
EntityType = Literal["customer", "product"]

COLUMN_FIELDS: tuple[FieldName, ...] = get_args(FieldName)
FIELDS = COLUMN_FIELDS[:-1]  # those that every clean review has
ENTITY_TYPES: tuple[EntityType, ...] = get_args(EntityType)
HISTORY_FIELDS: tuple[HistoryField, ...] = get_args(HistoryField)
# mypy checks `review[ID_FIELD[entity_type]]`, but not a key that is built with an f-string.
ID_FIELD: dict[EntityType, IdField] = {"customer": "customer_id", "product": "product_id"}
HISTORY_FIELD: dict[EntityType, HistoryField] = {"customer": "customer_history", "product": "product_history"}
EPOCH = datetime(1970, 1, 1)


def compute_digest(text: str) -> int:
    """Computes a signed 64-bit digest of `text`, which is identical on every machine and in every release."""
    return compute_bytes_digest(text.encode())


def compute_bytes_digest(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "big", signed=True)


def compute_id_digest(value: str | None) -> int:
    """Computes the digest of a clean id, or 0 for None."""
    return 0 if value is None else compute_digest(value)


def batched(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    """Groups `items` into lists of `size`, as `itertools.batched` of Python 3.12 does into tuples."""
    iterator = iter(items)
    return iter(lambda: list(islice(iterator, size)), [])
