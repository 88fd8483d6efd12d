"""Parses dates in the formats that exports have."""

import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import date, datetime, timedelta
from functools import cached_property, lru_cache
from itertools import islice

from dateutil import parser

from ..review_cleaning import clean_time
from ..reviews import UserInputError

_MAX_DATE_LENGTH = 100
_MAX_SAMPLE_SIZE = 1000
_NO_YEAR = datetime(1, 1, 1)
_NUMBER = re.compile(r"-?\d{1,20}(?:[.,]\d*)?(?:[eE]\+?\d{1,2})?")
_DAY_AND_MONTH = re.compile(r"(?<![\d:./-])(\d{1,2})([./ -]) ?(\d{1,2})(\2 ?|, ?)(?:\d{4}|\d{2})(?![\d:])")
_MONTH = (
    r"\b(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sep(?:t|tember)?|oct(?:ober)?"
    r"|nov(?:ember)?|dec(?:ember)?)\b"
)
# The date in "Reviewed in India on 15 March 2024", "Stayed in April 2024" or "Posted: 2024-03-04".
_PREFIXED_DATE = re.compile(rf"\D*?({_MONTH}\W*\d.*|\d\w*\W+(?:of )?{_MONTH}.*|\d+[./-]\d+[./-]\d+.*)", re.I)
_RELATIVE_DATE = re.compile(r"\bago\b|\b(?:today|yesterday)$", re.I)
# Excel counts days from this date. The range is the years 1990 to 2063; as seconds, these would all be on 1970-01-01.
_EXCEL_EPOCH = datetime(1899, 12, 30)
_MIN_EXCEL_SERIAL, _MAX_EXCEL_SERIAL = 32_874, 60_000
_MIN_PLAUSIBLE_YEAR = 1980


class AmbiguousDateError(UserInputError):
    """A column needs `date_order`. Unlike one unreadable cell, this is never tolerated."""


class DateParser:
    """Parses one column. Its other values decide whether 01/02/2024 is in January, and whether 45355 is a day count.

    Args:
        read_column: Reads the column from its start. It is called only if a value needs such a decision.
        date_order: "dmy", "mdy", or None to infer it.
    """

    def __init__(self, read_column: Callable[[], Iterable[object]], date_order: str | None) -> None:
        self._read_column = read_column
        self._date_order = date_order
        self._parse_scalar = lru_cache(maxsize=16384, typed=True)(self._parse_uncached)

    def parse(self, value: object) -> datetime | None:
        return self._parse_scalar(value) if isinstance(value, (str, int, float)) else clean_time(value)

    @cached_property
    def _inferred_date_order(self) -> str | None:
        orders = filter(None, (_get_evident_order(str(value)[:_MAX_DATE_LENGTH]) for value in self._read_column()))
        counts = Counter(islice(orders, _MAX_SAMPLE_SIZE))
        return max(counts, key=counts.__getitem__, default=None)

    @cached_property
    def _has_excel_serials(self) -> bool:
        numbers = list(islice(filter(None, map(_parse_number, self._read_column())), _MAX_SAMPLE_SIZE))
        return sum(map(_is_excel_serial, numbers)) >= 0.9 * len(numbers)

    @cached_property
    def _has_calendar_dates(self) -> bool:
        """False for a column of small numbers, which only order the reviews."""
        values = list(islice(filter(None, self._read_column()), 100))
        return 2 * sum(is_number(value) and not is_date(value) for value in values) < len(values)

    def _parse_uncached(self, value: str | float) -> datetime | None:
        number = _parse_number(value)
        if number is not None and number < _MAX_EXCEL_SERIAL:
            if _is_excel_serial(number) and self._has_excel_serials:
                return _EXCEL_EPOCH + timedelta(seconds=round(number * 86400))
            if self._has_calendar_dates:
                if number == 0:
                    return None
                raise UserInputError(f"{value!r} is not a date")
        with suppress(UserInputError):
            return clean_time(value)
        text = str(value).strip()[:_MAX_DATE_LENGTH]
        if (time := _parse_written_date(text, self._is_day_first(text))) is None:
            raise UserInputError(f"{text!r} is not a date")
        return time

    def _is_day_first(self, text: str) -> bool:
        match = _DAY_AND_MONTH.search(text)
        if not match or int(match[1]) == int(match[3]):
            return False
        # "4.11.2013" is European and "11 4, 2013" American, unless the column shows otherwise.
        default_order = "dmy" if match[2] == "." else "mdy" if "," in match[4] else None
        date_order = self._date_order or self._inferred_date_order or default_order
        if date_order is None:
            raise AmbiguousDateError(
                f"the date {text!r} is ambiguous, day first or month first; pass --date_order dmy or mdy"
            )
        if int(match[3 if date_order == "dmy" else 1]) > 12:
            first_part = "day" if date_order == "dmy" else "month"
            raise UserInputError(f"the date {text!r} does not have the {first_part} first, unlike the others")
        return date_order == "dmy"


def is_date(value: object) -> bool:
    """Whether `value` is a date in some order of day and month, or a number that is plausible as one."""
    if isinstance(value, date):
        return True
    if number := _parse_number(value):
        with suppress(UserInputError):
            return _is_excel_serial(number) or (clean_time(value) or _NO_YEAR).year >= _MIN_PLAUSIBLE_YEAR
        return False
    if not isinstance(value, str) or len(value) > _MAX_DATE_LENGTH:
        return False
    return _parse_written_date(value, day_first=False) is not None


def is_relative_date(value: object) -> bool:
    """Whether `value` is like "3 months ago", which is relative to a date that the file does not record."""
    return isinstance(value, str) and bool(_RELATIVE_DATE.search(value))


def is_number(value: object) -> bool:
    return _parse_number(value) is not None


def _parse_number(value: object) -> float | None:
    text = str(value).strip()
    return float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None


def _is_excel_serial(number: float) -> bool:
    return _MIN_EXCEL_SERIAL <= number < _MAX_EXCEL_SERIAL


def _get_evident_order(text: str) -> str | None:
    match = _DAY_AND_MONTH.search(text)
    if not match or max(int(match[1]), int(match[3])) <= 12:
        return None
    return "dmy" if int(match[1]) > 12 else "mdy"


def _parse_written_date(text: str, day_first: bool) -> datetime | None:
    prefixed = _PREFIXED_DATE.fullmatch(text)
    for candidate in (text, prefixed[1]) if prefixed else (text,):
        # dateutil warns about an unknown time zone's name, which is read as UTC.
        with suppress(ValueError, OverflowError), warnings.catch_warnings(action="ignore"):
            time = parser.parse(candidate, dayfirst=day_first, default=_NO_YEAR)
            if time.year != _NO_YEAR.year:
                return clean_time(time)
    return None
