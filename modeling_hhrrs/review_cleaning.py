"""Normalises a review's fields. Training, the commands and a checkpoint's processor all apply these functions."""

import html
import math
import re
import unicodedata
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from itertools import groupby

from .reviews import EPOCH, HISTORY_FIELDS, Review, UserInputError

MAX_FIELD_LENGTH = 1_000_000
# The words that name the positive and the negative part of a text.
PART_PAIRS = [
    ("positive", "negative"),
    ("positives", "negatives"),
    ("pros", "cons"),
    ("liked", "disliked"),
    ("likes", "dislikes"),
    ("advantages", "disadvantages"),
    ("strengths", "weaknesses"),
]
PART_WORDS = [word for pair in PART_PAIRS for word in pair]
PART_LABEL = re.compile(rf"\b(?:{'|'.join(map(str.capitalize, PART_WORDS))}):")

# Placeholders, in lower case.
_NULL_STRINGS = frozenset({"", "null", "none", "nan", "nat", "n/a", "#n/a", "na", "<na>", "\\n"})
MISSING_STRINGS = _NULL_STRINGS | {"-"}
_MISSING_CUSTOMER_IDS = MISSING_STRINGS | {
    *("0", "-1", "00000000-0000-0000-0000-000000000000"),  # guest checkouts
    *("anonymous", "anonymous user", "anonymous customer", "anon", "unknown", "guest", "deleted", "[deleted]"),
    *("customer", "a customer", "amazon customer", "an amazon customer", "kindle customer", "flipkart customer"),
    *("amazon kunde", "cliente amazon", "cliente de amazon", "client d'amazon"),
    *("a google user", "a tripadvisor member", "etsy buyer", "aliexpress shopper"),
    *("verified buyer", "verified customer", "verified purchaser", "verified reviewer", "certified buyer"),
}
_MISSING_VALUES = MISSING_STRINGS | {
    *("--", "?", "unknown", "not available", "no rating", "not rated", "unrated", "no date"),
    *("0000-00-00", "0000-00-00 00:00:00"),  # MySQL's zero date
}
# "-" is not among them: some customers title their reviews "+" or "-".
_MISSING_TITLES = _NULL_STRINGS | {".", "..", "no title", "(no title)", "untitled"}

# Named tags only: reviewers also write "<3", "<grin>" and "a < b > c".
# The quantifiers are possessive, since backtracking over spaces takes quadratic time.
_ATTRIBUTES = r"(?:\s++[\w:-]++\s*+=[^<>]*+|\s*+/?)"
_BREAK = re.compile(rf"</?(?:br|p|div|li|ul|ol|h[1-6r]|tr|td|th|table|blockquote|img|input){_ATTRIBUTES}>", re.I)
_STYLE = re.compile(rf"</?(?:a|b|i|u|s|em|strong|span|font|small|sub|sup|code|pre){_ATTRIBUTES}>", re.I)
_ENTITY = re.compile(r"&(?:amp;)*(#?\w{1,32};)")
_LONG_MARK_RUN = re.compile(r"[^\w\s\x00-\x7f]{64,}")
_MAX_UNSORTED_LENGTH = 2000
_MAX_UNESCAPE_PASSES = 8
_ASCII_CONTROL_WHITESPACE = "\t\n\v\f\r\x1c\x1d\x1e\x1f"
_STAR_TITLE = re.compile(r"(?:one|two|three|four|five|[1-5](?:\.0)?(?: out of 5)?)[ -]?stars?", re.I)
# Amazon's pages have the rating inside the title's element, so scrapers return both.
_STAR_PREFIX = re.compile(r"[1-5]\.0 out of 5 stars ?(?=.)")
_RATING = re.compile(
    r"(?:rat(?:ed|ing):? )?(?P<value>\d{1,3}(?:[.,]\d+)?(?:e\+0[01])?)(?:[ _-]?stars?)?"
    r"(?:(?: ?/ ?| (?:out of|of|von|sur|su|de) )(?P<scale>100|[1-9]\d|[2-9])(?:[.,]0)?(?: [^\W\d]+)?\.?)?"
)
_RATING_WORDS = ("one", "two", "three", "four", "five")
_STAR_SYMBOLS = re.compile("([★⭐]+)(☆*)")
_ELLIPSES = ("...", "…")
_SPACED_ELLIPSIS = re.compile(r"^(\.{3}|…) | (\.{3}|…)$")
_MIN_EXCERPT_WORD_COUNT = 5
_NUMBER = re.compile(r"-?\d{1,20}(\.\d*)?([eE]\+?\d{1,2})?")
_COMPACT_DATE = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])")


def _convert_to_string(value: object, field: str) -> str:
    """Converts the scalar `value` of `field` to a string, and None and NaN to ""."""
    if type(value) is str:
        text = value
    elif value is None:
        return ""
    elif isinstance(value, float):
        # An integer column with a null in it arrives as floats.
        return "" if math.isnan(value) else str(int(value) if value.is_integer() else value)
    elif type(value) is not int and isinstance(value, Mapping | list | tuple | bytes):
        raise UserInputError(f"{field} must be a single value, not a {type(value).__name__}")
    else:
        text = str(value)
    if len(text) > MAX_FIELD_LENGTH:
        raise UserInputError(f"{field} has {len(text):,} characters; the limit is {MAX_FIELD_LENGTH:,}")
    # A lone surrogate, as left by truncation, can be neither hashed nor tokenised.
    return text if text.isascii() else text.encode(errors="replace").decode()


def clean_text(value: object, field: str = "text") -> str:
    """Converts `value` to plain text on one line, without HTML tags or entities. An error message names `field`."""
    text = _convert_to_string(value, field).replace("\0", "")
    if "<" in text or "&" in text:
        text = _remove_html(text)
    if not text.isascii():
        text = normalize_unicode(text)
    elif len(text) > 100 and "  " not in text and not any(map(text.__contains__, _ASCII_CONTROL_WHITESPACE)):
        return text.strip()  # for a long text, several times faster than splitting
    return " ".join(text.split())


def _remove_html(text: str) -> str:
    # Exports escape HTML more than once. Iterating to a fixed point makes `clean_text` idempotent.
    for _ in range(_MAX_UNESCAPE_PASSES):
        unescaped = _ENTITY.sub(lambda match: html.unescape(f"&{match[1]}"), _STYLE.sub("", _BREAK.sub(" ", text)))
        if unescaped == text or ("<" not in unescaped and "&" not in unescaped):
            return unescaped
        text = unescaped
    return text


def normalize_unicode(text: str) -> str:
    """Converts `text` to NFC. It sorts long runs of combining marks first, since `unicodedata` uses insertion sort."""
    if len(text) > _MAX_UNSORTED_LENGTH:
        text = _LONG_MARK_RUN.sub(_sort_combining_marks, text)
    return unicodedata.normalize("NFC", text)


def _sort_combining_marks(match: re.Match[str]) -> str:
    decomposed = "".join(unicodedata.normalize("NFD", character) for character in match[0])
    runs = groupby(decomposed, key=lambda character: unicodedata.combining(character) > 0)
    return "".join("".join(sorted(run, key=unicodedata.combining)) for _, run in runs)


def clean_id(value: object, entity_type: str) -> str | None:
    """Converts the id `value` of a "customer", "product" or "review" to a string, and a placeholder to None."""
    text = _convert_to_string(value, f"{entity_type}_id").strip()
    if text.endswith(".0") and text[:-2].isdecimal():  # an integer column that was saved as floats
        text = text[:-2]
    return None if text.lower() in (_MISSING_CUSTOMER_IDS if entity_type == "customer" else MISSING_STRINGS) else text


def remove_part_labels(summary: str) -> str:
    """Removes the labels that a model copies from a joined text into `summary`, as in "Negative: No hot water"."""
    start, *parts = PART_LABEL.split(summary)
    return summary if start else ", ".join(filter(None, (part.strip(" ,.;") for part in parts)))


def classify_filler_title(summary: str, text: str) -> str | None:
    """Returns the kind of a `summary` that the customer did not write, or None for any other.

    The kinds are "stars" ("Five Stars"), "placeholder" ("N/A") and "excerpt" (part of `text`, truncated with "...").
    """
    if _STAR_TITLE.fullmatch(summary):
        return "stars"
    if summary.lower() in _MISSING_TITLES:
        return "placeholder"
    if not (summary.endswith(_ELLIPSES) or summary.startswith(_ELLIPSES)) or len(summary) > 1000:
        return None
    fragments = [fragment.strip() for fragment in summary.lower().replace("…", "...").split("...")]
    lowercase_text, words = text.lower(), " ".join(fragments).split()
    if len(words) < 3 or not all(fragment in lowercase_text for fragment in fragments):
        return None
    # Customers also begin their text with their title, as in "Not what I expected...". Only a site cuts a title inside
    # a word, or sets the ellipsis apart after many words.
    is_cut_inside_word = not re.search(rf"{re.escape(words[-1])}(?!\w)", lowercase_text)
    is_set_apart = len(words) >= _MIN_EXCERPT_WORD_COUNT and _SPACED_ELLIPSIS.search(summary)
    return "excerpt" if is_cut_inside_word or is_set_apart else None


def clean_title(value: object) -> str:
    """Applies `clean_text` to `value`, and removes a leading "5.0 out of 5 stars"."""
    title = clean_text(value, "summary")
    prefix = _STAR_PREFIX.match(title)
    return title[prefix.end() :] if prefix else title


def clean_rating(value: object, scale: int | None = None, round_fraction: bool = False) -> int | None:
    """Converts `value` to an integer rating from 1 to `scale`, or to None for an unrated review.

    Args:
        value: A number, or a string such as "4", "4,0", "4/5" or "4.0 out of 5 stars". 0 means unrated.
        scale: The highest valid rating, if it is known.
        round_fraction: Whether to round a fractional rating half up. Otherwise it raises `UserInputError`.
    """
    rating, stated_scale = parse_rating(value)
    if not rating:
        return None
    if round_fraction:
        rating = max(math.floor(rating + 0.5), 1)
    if rating % 1:
        raise UserInputError(f"rating '{rating:g}' is not a whole number")
    if scale and stated_scale and stated_scale != scale:
        raise UserInputError(f"rating {value!r} is on the scale 1-{stated_scale}, but rating_scale is {scale}")
    if (max_rating := scale or stated_scale) and rating > max_rating:
        raise UserInputError(f"rating {rating:g} is outside the scale 1-{max_rating}")
    return int(rating)


def parse_rating(value: object) -> tuple[float, int | None]:
    """Returns the number in `value`, or 0 if it is missing, and any scale that it states: (4.0, 5) for "4/5"."""
    return _parse_rating_string(_convert_to_string(value, "rating"))


@lru_cache(maxsize=1024)
def _parse_rating_string(text: str) -> tuple[float, int | None]:
    normalized = " ".join(text.lower().replace("\ufe0f", "").split())
    if normalized in _MISSING_VALUES:
        return 0, None
    if match := _RATING.fullmatch(normalized):
        return float(match["value"].replace(",", ".")), int(match["scale"]) if match["scale"] else None
    if match := _STAR_SYMBOLS.fullmatch(normalized):
        return len(match[1]), len(normalized) if match[2] else None
    if (word := re.sub(r"[ _-]stars?$", "", normalized)) in _RATING_WORDS:
        return _RATING_WORDS.index(word) + 1, None
    raise UserInputError(f"rating {text[:40]!r} is not a whole number >= 1 (or 0 or empty, for unrated)")


def clean_time(value: object) -> datetime | None:
    """Converts `value` (a date, an ISO 8601 string, or seconds or finer units since 1970) to a naive UTC datetime."""
    time: datetime | None
    if isinstance(value, datetime) and value == value:  # pandas' NaT is a datetime that equals nothing
        time = value
    else:
        time = _parse_time(_convert_to_string(value, "time").strip())
    try:
        return time.astimezone(UTC).replace(tzinfo=None) if time and time.tzinfo else time
    except OverflowError:
        raise UserInputError(f"time {value!r} is outside the years 1-9999 in UTC") from None


@lru_cache(maxsize=16384)
def _parse_time(text: str) -> datetime | None:
    if text.lower() in _MISSING_VALUES:
        return None
    try:
        if _COMPACT_DATE.fullmatch(text) or not _NUMBER.fullmatch(text):
            return datetime.fromisoformat(text)
        seconds = float(text)
        while abs(seconds) > 1e11:  # past the year 5000, so a finer unit
            seconds /= 1000
        return EPOCH + timedelta(seconds=seconds)
    except (ValueError, OverflowError):
        raise UserInputError(f"time {text[:40]!r} is not an ISO 8601 date or a count of seconds since 1970") from None


def clean_review(review: Mapping[str, object] | str, rating_scale: int | None = None) -> Review:
    """Cleans the six standard fields of `review`, with any `review_id` and each of its inline histories.

    >>> clean_review({"text": "Good &amp; cheap<br />", "summary": "Five Stars", "rating": "5,0", "customer_id": 7})
    {'customer_id': '7', 'product_id': None, 'text': 'Good & cheap', 'summary': None, 'rating': 5, 'time': None}
    """
    if isinstance(review, str):
        review = {"text": review}
    cleaned = _clean_fields(review, rating_scale)
    for name in HISTORY_FIELDS:
        if (history := review.get(name)) is not None:
            cleaned[name] = clean_history(history, name, rating_scale)
    return cleaned


def clean_history(history: object, name: str, rating_scale: int | None) -> list[Review]:
    if isinstance(history, str | Mapping) or not isinstance(history, Iterable):
        raise UserInputError(f"{name} must be a list of reviews, not a {type(history).__name__}")
    return [_clean_fields(review, rating_scale) for review in history]


def _clean_fields(review: object, rating_scale: int | None) -> Review:
    if isinstance(review, str):
        review = {"text": review}
    if not isinstance(review, Mapping):
        raise UserInputError(f"a review must be a string or a dict, not a {type(review).__name__}")
    if "text" not in review:
        raise UserInputError(
            f"a review needs a 'text' field, but its fields are {list(review)} "
            "(if the stock Trainer has removed the others, set remove_unused_columns=False)"
        )
    return create_review(review, clean_rating(review.get("rating"), rating_scale), clean_time(review.get("time")))


def create_review(values: Mapping[str, object], rating: int | None, time: datetime | None) -> Review:
    """Creates a review of the ids, text and summary in `values`, which it cleans, and a clean `rating` and `time`."""
    text = clean_text(values["text"])
    summary = clean_title(values.get("summary"))
    review: Review = {
        "customer_id": clean_id(values.get("customer_id"), "customer"),
        "product_id": clean_id(values.get("product_id"), "product"),
        "text": text,
        "summary": summary if summary and not classify_filler_title(summary, text) else None,
        "rating": rating,
        "time": time,
    }
    if "review_id" in values and (review_id := clean_id(values["review_id"], "review")) is not None:
        review["review_id"] = review_id
    return review
