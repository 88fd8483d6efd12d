"""The field of a review that a column's name denotes, and the syntax of `--columns`."""

import re
import shlex
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

from ..review_cleaning import PART_WORDS
from ..reviews import COLUMN_FIELDS, HISTORY_FIELDS, FieldName, UserInputError

# A name is read as a set of terms. Each term has these spellings.
_SPELLINGS = {
    "review": "review reviews",
    "comment": "comment comments",
    "feedback": "feedback testimonial opinion",
    "text": "text body content contents",
    "message": "message description detail details remarks",
    "summary": "summary headline heading header head subject tagline",
    "title": "title",
    "rating": "rating star stars overall",
    "score": "score ratings rate grade",
    "value": "value",
    "customer": "customer reviewer user author member buyer client consumer shopper guest profile commenter",
    "by": "by",
    "username": "username screenname",
    "nickname": "nickname displayname",
    "name": "name",
    "email": "email emailaddress",
    "id": "id uuid guid identifier",
    "code": "code number no key",
    "reference": "reference ref",
    "handle": "handle slug",
    "product": "product item movie film business listing",
    "category": "app book clothing course drug game hotel offering package property recipe restaurant "
    "airline beer wine",
    "asin": "asin asins",
    "parent": "parent",
    "sku": "sku",
    "barcode": "barcode gtin ean upc isbn",
    "page": "page post place",
    "url": "url link",
    "date": "date dates time datetime timestamp",
    "at": "at on",
    "utc": "utc gmt unix epoch millis",
    "created": "created create creation submit submitted submission written reviewed",
    "published": "published publish publication posted added",
    "updated": "updated",
    "optional": "of and since full long detailed original raw given info external abstract",
}
# For each field, its sets of terms by descending priority. Two columns of equal priority are ambiguous.
# Any set also matches with "review", "comment" or "feedback" added. A name with an unlisted word matches nothing, so
# "Reply Content", "Average Rating" and "Order Date" are not fields.
_PRIORITIES: dict[FieldName, list[str]] = {
    "text": ["text, review, comment", "review message, comment message", "feedback", "message"],
    "summary": ["summary, review title, comment title, feedback title, summary title", "title, title text"],
    "rating": [
        "rating, review score, rating value",
        "score, score value, rating score, rating text, customer rating, customer score, customer rating score",
    ],
    "customer_id": [
        "comment customer email",  # WooCommerce, whose user_id is 0 for guests
        "customer id",
        "email, customer email",
        "customer code, customer reference",
        "customer, username, customer username, customer handle, created by, published by",
        "customer name, nickname, customer nickname",
    ],
    "product_id": [
        "parent asin",
        "product id, asin, product asin",
        "sku, product sku",
        "category id, page id",
        "handle, product handle, product code, product reference, category code, barcode, product barcode",
        "product, product name, product title",
        "category, category name, category title",
        "product url, category url",
    ],
    "time": [
        "date utc, created utc, created date utc, created at utc",
        "date",
        "created, created date, created at",
        "published, published date, published at, published at date, published date utc, published at utc",
        "at, rating date",
        "updated",  # Atom
    ],
    "review_id": ["review id", "review code", "comment id, feedback id"],
}
_TERMS = {spelling: term for term, spellings in _SPELLINGS.items() for spelling in spellings.split()}
_FIELD_BY_TERMS = {
    frozenset(terms.split()): (field, priority)
    for field, priorities in _PRIORITIES.items()
    for priority, alternatives in enumerate(priorities)
    for terms in alternatives.split(", ")
}
_REVIEW_TERMS = frozenset({"review", "comment", "feedback"})
_SCALE_SUFFIX = re.compile(r"(?:outof|1to|1)(?:5|10|100)$")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_MAX_NAME_LENGTH = 64
JOIN_SEPARATOR = "+"


class NameMatch(NamedTuple):
    field: FieldName
    priority: tuple[int, bool]  # the lowest wins; the flag is set if the name has optional words
    terms: frozenset[str]

    @property
    def is_opaque_id(self) -> bool:
        """Whether the name denotes values that one customer alone has, unlike people's names."""
        return bool(self.terms & {"id", "code", "reference", "email"})


def normalize_name(name: object) -> str:
    """`name` in lower case, without separators."""
    return re.sub(r"[\W_]", "", str(name).lower())


@lru_cache(maxsize=4096)
def match_name(name: object) -> NameMatch | None:
    """The field that a column with this name holds, if the name alone shows it."""
    normalized = normalize_name(name)
    unsuffixed = _SCALE_SUFFIX.sub("", normalized)
    if len(normalized) > _MAX_NAME_LENGTH or not (all_terms := _segment_name(unsuffixed)):
        return None
    terms = [term for term in all_terms if term != "optional"]
    # In "Customer Review Date" and "Product Review", the first word only qualifies the review.
    if terms[:2] in (["product", "review"], ["category", "review"], *(["customer", term] for term in _REVIEW_TERMS)):
        del terms[0]
    elif terms and terms[0] in ("product", "category") and terms[-1] in _REVIEW_TERMS:
        return None  # "Hotel Comment" may be the hotel's reply
    has_optional_words = unsuffixed != normalized or len(terms) < len(all_terms)
    term_set = frozenset(terms)
    if match := _FIELD_BY_TERMS.get(term_set) or _FIELD_BY_TERMS.get(term_set - _REVIEW_TERMS):
        return NameMatch(match[0], (match[1], has_optional_words), term_set)
    return None


def denotes_field(name: object, *fields: str) -> bool:
    """Whether `match_name` finds one of `fields` in `name`."""
    match = match_name(name)
    return match is not None and match.field in fields


@lru_cache(maxsize=4096)
def match_part_name(name: object) -> str | None:
    """The word of `PART_WORDS` in a name such as "pros" or "review_text_liked", or None for any other name."""
    normalized = normalize_name(name)
    for word in PART_WORDS:
        for remainder in {normalized.removeprefix(word), normalized.removesuffix(word)} - {normalized}:
            if not remainder or denotes_field(remainder, "text"):
                return word
    return None


def is_text_column(name: str, explicit_name: str | None) -> bool:
    """Whether `name` is surely that of a text or of a part of one, or is in the user's `explicit_name` for the text."""
    if explicit_name:
        return normalize_name(name) in map(normalize_name, (explicit_name, *explicit_name.split(JOIN_SEPARATOR)))
    match = match_name(name)
    return match_part_name(name) is not None or (
        match is not None and match.field == "text" and match.terms != {"message"}
    )


@lru_cache(maxsize=4096)
def _segment_name(normalized: str) -> tuple[str, ...] | None:
    """The terms whose spellings concatenate to `normalized`, or None if there are none."""
    if not normalized:
        return ()
    for end in range(len(normalized), 1, -1):
        if normalized[:end] in _TERMS and (remainder := _segment_name(normalized[end:])) is not None:
            return (_TERMS[normalized[:end]], *remainder)
    return None


def split_terms(name: str) -> list[str]:
    """The words of `name` in lower case, with each known one replaced by its term."""
    words = (word.lower() for word in _WORD.findall(name[:_MAX_NAME_LENGTH]))
    return [term for word in words for term in _segment_name(word) or (word,)]


def count_field_names(names: Iterable[object], columns: Mapping[str, str]) -> int:
    """The number of distinct `names` that denote a field, or that are values of `columns`."""
    explicit_names = {
        normalize_name(part) for name in columns.values() if name for part in (name, *name.split(JOIN_SEPARATOR))
    }
    return sum(name in explicit_names or match_name(name) is not None for name in set(map(normalize_name, names)))


def is_candidate_column(name: object, columns: Mapping[str, str]) -> bool:
    """Whether a column with this name can be matched to a field."""
    return name in HISTORY_FIELDS or count_field_names([name], columns) > 0


def parse_columns(text: str) -> dict[str, str]:
    """Parses "text=Body,summary=Heading". An empty name, as in "summary=", leaves the field without a column."""
    pairs = [pair.partition("=") for pair in re.split(r",(?=\s*\w+\s*=)", text) if pair.strip()]
    if not all(separator for _, separator, _ in pairs):
        raise UserInputError(f"--columns takes FIELD=COLUMN pairs such as text=Body,summary=Heading, got {text!r}.")
    columns = {field.strip(): name.strip() for field, _, name in pairs}
    if len(columns) < len(pairs):
        raise UserInputError(f"--columns names a field twice in {text!r}. To join two columns, pass text=A+B.")
    if unknown := columns.keys() - set(COLUMN_FIELDS):
        raise UserInputError(
            f"--columns has no field {', '.join(sorted(unknown))}; the fields are {', '.join(COLUMN_FIELDS)}."
        )
    return columns


def format_columns(columns: Mapping[str, str | None]) -> str:
    """The inverse of `parse_columns`."""
    return ",".join(f"{field}={name or ''}" for field, name in columns.items())


def format_columns_flag(**columns: str) -> str:
    """The flag as it is typed in a shell."""
    return f"--columns {shlex.quote(format_columns(columns))}"
