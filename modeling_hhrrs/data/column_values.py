"""Access to nested columns, and tests of what a sample of a column's values holds."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import TypeAlias

from ..review_cleaning import classify_filler_title, clean_id, clean_time, clean_title, parse_rating
from ..reviews import FieldName, UserInputError
from .dates import is_date

Row: TypeAlias = Mapping[str, object]
# The keys that lead from a row to a value: ("Ratings", "Overall").
KeyPath: TypeAlias = tuple[str, ...]

_MAX_DEPTH = 3
_MAX_TESTED_VALUES = 25
_BOOLEANS = frozenset({"true", "false", "yes", "no"})
# "John", "John S" and "John S."
_FIRST_NAME = re.compile(r"[^\W\d_]+(?: [^\W\d_]\.?)?")


def iterate_key_paths(row: Row, prefix: KeyPath = ()) -> Iterator[KeyPath]:
    """The path of each column of `row`, nested ones included."""
    for key, value in row.items():
        yield (*prefix, key)
        if isinstance(value, dict) and len(prefix) + 1 < _MAX_DEPTH:
            yield from iterate_key_paths(value, (*prefix, key))


def format_key_path(path: KeyPath) -> str:
    return ".".join(map(str, path))


def get_value(row: Row, path: KeyPath) -> object:
    value = row.get(path[0])
    for key in path[1:]:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def is_missing(value: object, field: FieldName) -> bool:
    """Whether `value` is empty, or a placeholder for `field`."""
    with suppress(UserInputError):
        if field == "rating":
            return not parse_rating(value)[0]
        if field == "time":
            return clean_time(value) is None
        return clean_id(value, "customer" if field == "customer_id" else "product") is None
    return False


def fits_field(values: Sequence[object], field: FieldName) -> bool:
    """Whether `values`, of which none is missing, can be those of `field`."""
    predicates = {"text": _is_prose, "summary": _is_prose, "rating": is_rating, "time": is_date}
    return is_majority(predicates.get(field, _is_id), values)


def is_majority(predicate: Callable[[object], bool], values: Sequence[object]) -> bool:
    """Whether `predicate` holds for at least half of an evenly spaced sample of `values`."""
    sample = values[:: len(values) // _MAX_TESTED_VALUES + 1]
    return bool(sample) and 2 * sum(map(predicate, sample)) >= len(sample)


def is_rating(value: object) -> bool:
    return get_rating(value) is not None


def get_rating(value: object) -> float | None:
    """The number in `value`, which may be fractional, or None if `value` is not a rating."""
    try:
        return parse_rating(value)[0]
    except UserInputError:
        return None


def is_first_name(value: object) -> bool:
    """In a script without letter case, one word is usually a full name."""
    return isinstance(value, str) and value.lower() != value.upper() and bool(_FIRST_NAME.fullmatch(value.strip()))


def is_flag(value: object) -> bool:
    return str(value).lower() in _BOOLEANS | {"0", "1"}


def is_written_title(value: object) -> bool:
    """Whether `value` is a title other than a filler."""
    return isinstance(value, str) and classify_filler_title(clean_title(value[:1000]), "") is None


def _is_prose(value: object) -> bool:
    return isinstance(value, str) and value.lower() not in _BOOLEANS and not re.fullmatch(r"[\d.,%\s]+", value)


def _is_id(value: object) -> bool:
    return not isinstance(value, Mapping | list | tuple) and str(value).lower() not in _BOOLEANS
