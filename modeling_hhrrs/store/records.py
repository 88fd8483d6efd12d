"""The records that a store holds, and their JSON form."""

import json
from collections.abc import Collection
from dataclasses import dataclass, fields
from typing import TypeAlias

from ..data.identity import Identity
from ..review_cleaning import clean_rating, clean_time
from ..reviews import Review, UserInputError


@dataclass(frozen=True)
class ReviewChange:
    """A review that was posted or deleted.

    Attributes:
        review: The review as it was last posted, or None once it is deleted.
        identities: Each identity that it has had, by which it is found in an export.
        first_timestamp: When it was first posted or deleted. It stands in for a time that the review lacks.
        last_timestamp: When it was last posted or deleted.
        superseded_versions: Digests of its earlier content. An export with one of these is older than `review`. None
            means that the next export is older, whatever it has.
        other_rows: Digests of the rows that matched it when it was last changed, but were other reviews.
    """

    review: Review | None
    identities: tuple[Identity, ...]
    first_timestamp: float
    last_timestamp: float
    superseded_versions: tuple[int, ...] | None = ()
    other_rows: tuple[int, ...] = ()


@dataclass(frozen=True)
class Erasure:
    """The erasure of a customer's reviews up to `timestamp`. `column` is the export's customer column at that time."""

    customer_key: int
    timestamp: float
    column: str | None = None


@dataclass(frozen=True)
class DigestDeletion:
    """A deletion in store format 1, which kept only one digest of the review's identity."""

    digest: int


Record: TypeAlias = ReviewChange | Erasure | DigestDeletion
_RECORD_TYPES: dict[str, type[Record]] = {"review": ReviewChange, "erasure": Erasure, "digest": DigestDeletion}
_TYPE_NAMES = {record_type: name for name, record_type in _RECORD_TYPES.items()}


def encode_record(record: Record) -> bytes:
    values = {field.name: getattr(record, field.name) for field in fields(record)}
    return json.dumps([_TYPE_NAMES[type(record)], values], default=str, separators=(",", ":")).encode()


def decode_record(content: bytes) -> Record:
    type_name, values = json.loads(content)
    values = {name: _convert_lists(value) for name, value in values.items()}
    if type_name == "review":
        values["identities"] = tuple(Identity(*identity) for identity in values["identities"])
        if (review := values["review"]) is not None:
            review["time"] = clean_time(review["time"])
    return _RECORD_TYPES[type_name](**values)


def _convert_lists(value: object) -> object:
    return tuple(map(_convert_lists, value)) if isinstance(value, list) else value


def describe_records(records: Collection[Record]) -> str:
    """The number of records of each kind, as a phrase."""
    posted_count = sum(isinstance(record, ReviewChange) and record.review is not None for record in records)
    erased_count = len({record.customer_key for record in records if isinstance(record, Erasure)})
    deleted_count = sum(not isinstance(record, Erasure) for record in records) - posted_count
    return f"posted reviews {posted_count:,}, deleted reviews {deleted_count:,}, erased customers {erased_count:,}"


def check_ratings(records: Collection[Record], rating_scale: int | None, path: object) -> None:
    """Refuses a posted review whose rating is above `rating_scale`. `path` names the store in the error."""
    for record in records:
        if isinstance(record, ReviewChange) and record.review is not None:
            try:
                clean_rating(record.review["rating"], rating_scale)
            except UserInputError as error:
                raise UserInputError(f"store {path} does not fit the model or the data: {error}.") from None


def list_erasure_columns(records: Collection[Record]) -> tuple[str, ...]:
    """The value for `ReadOptions.alias_columns`."""
    return tuple({record.column: None for record in records if isinstance(record, Erasure) and record.column})
