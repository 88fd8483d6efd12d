"""The `Review` type, its normalisation, and the selection of histories.

Training, the commands and a checkpoint's own processor all apply these functions.
"""

import hashlib
import html
import math
import re
import string
import unicodedata
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from itertools import accumulate, groupby, islice
from operator import itemgetter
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
    rating_used: NotRequired[bool]
    alternatives: NotRequired[list[str]]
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
MAX_FIELD_LENGTH = 1_000_000
# Different customers write "Works great" independently, so a text of fewer bytes does not identify a review.
MIN_IDENTIFYING_LENGTH = 50
EPOCH = datetime(1970, 1, 1)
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
_PART_LABEL = re.compile(rf"\b(?:{'|'.join(map(str.capitalize, PART_WORDS))}):")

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


def compute_digest(text: str) -> int:
    """A signed 64-bit digest that is identical on every machine and in every release."""
    return _compute_bytes_digest(text.encode())


def _compute_bytes_digest(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "big", signed=True)


def compute_id_digest(value: str | None) -> int:
    """The digest of a clean id, or 0 for None."""
    return 0 if value is None else compute_digest(value)


def _convert_to_string(value: object, field: str) -> str:
    """The string form of a scalar; "" for None and NaN."""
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
    """Plain text on one line, without HTML tags or entities. `field` is the name used in an error message."""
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
    """NFC. `unicodedata` orders combining marks by insertion sort, so long runs of them are sorted beforehand."""
    if len(text) > _MAX_UNSORTED_LENGTH:
        text = _LONG_MARK_RUN.sub(_sort_combining_marks, text)
    return unicodedata.normalize("NFC", text)


def _sort_combining_marks(match: re.Match[str]) -> str:
    decomposed = "".join(unicodedata.normalize("NFD", character) for character in match[0])
    runs = groupby(decomposed, key=lambda character: unicodedata.combining(character) > 0)
    return "".join("".join(sorted(run, key=unicodedata.combining)) for _, run in runs)


def clean_id(value: object, entity_type: str) -> str | None:
    """The id of a "customer", "product" or "review" as a string, or None if it is missing or a placeholder."""
    text = _convert_to_string(value, f"{entity_type}_id").strip()
    if text.endswith(".0") and text[:-2].isdecimal():  # an integer column that was saved as floats
        text = text[:-2]
    return None if text.lower() in (_MISSING_CUSTOMER_IDS if entity_type == "customer" else MISSING_STRINGS) else text


def remove_part_labels(summary: str) -> str:
    """A model that was not trained on joined texts copies their labels: "Negative: No hot water"."""
    start, *parts = _PART_LABEL.split(summary)
    return summary if start else ", ".join(filter(None, (part.strip(" ,.;") for part in parts)))


def classify_filler_title(summary: str, text: str) -> str | None:
    """The kind of a title that the customer did not write, or None for any other title.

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
    """As `clean_text`, and without a leading "5.0 out of 5 stars"."""
    title = clean_text(value, "summary")
    prefix = _STAR_PREFIX.match(title)
    return title[prefix.end() :] if prefix else title


def clean_rating(value: object, scale: int | None = None, round_fraction: bool = False) -> int | None:
    """An integer rating from 1 to `scale`, or None for an unrated review.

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
    """The number in `value`, or 0 if it is missing, and the scale if `value` states one: (4.0, 5) for "4/5"."""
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
    """A naive UTC datetime from a date, an ISO 8601 string, or seconds (or finer units) since 1970."""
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


def batched(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    """As `itertools.batched` of Python 3.12, but with lists."""
    iterator = iter(items)
    return iter(lambda: list(islice(iterator, size)), [])


def clean_review(review: Mapping[str, object] | str, rating_scale: int | None = None) -> Review:
    """The six standard fields of a review, cleaned, with any `review_id` and each of its inline histories.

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


def clean_history(history: object, name: HistoryField, rating_scale: int | None) -> list[Review]:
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
            "(with the stock Trainer, set remove_unused_columns=False)"
        )
    return create_review(review, clean_rating(review.get("rating"), rating_scale), clean_time(review.get("time")))


def create_review(values: Mapping[str, object], rating: int | None, time: datetime | None) -> Review:
    """A review of the ids, text and summary in `values`, which it cleans, and a clean `rating` and `time`."""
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


# History selection, for both inline histories and `ReviewTable`.

# (time, tie-break, copy digest, row, customer_id, product_id, review_id). A timeline is a sorted list of entries.
Entry = tuple[float, int, int, int, str | None, str | None, str | None]

UNDATED = -math.inf
# Bounds the search for copies, since thousands of reviews of one product can have the same text.
MAX_COPY_CANDIDATES = 64
_MAX_DIGEST = 2**63
_get_entry_time = itemgetter(0)

# Soft hyphens, zero-width characters, direction marks and variation selectors.
_INVISIBLE = re.compile("[\u00ad\u034f\u061c\u180e\u200b-\u200f\u202a-\u202e\u2060-\u206f\ufe00-\ufe0f\ufeff]")
# Latin-1, Arabic, Indic, general, CJK and full-width punctuation.
_PUNCTUATION = re.compile(
    "[\u00a1\u00ab\u00b4\u00bb\u00bf\u060c\u061b\u061f\u06d4\u0964\u0965\u2010-\u205e\u3001-\u3003\u3008-\u3011"
    "\uff01-\uff0f\uff1a-\uff1f]"
)
_ASCII_SEPARATORS = bytes(code for code in range(128) if not chr(code).isalnum())
_LOWER_CASE_AND_SPACES = bytes.maketrans(
    string.ascii_uppercase.encode() + _ASCII_SEPARATORS, string.ascii_lowercase.encode() + b" " * len(_ASCII_SEPARATORS)
)


def get_timestamp(time: datetime | None) -> float:
    """Seconds since 1970, or `UNDATED`."""
    return UNDATED if time is None else (time - EPOCH).total_seconds()


def _get_listed_timestamps(history: Sequence[Review]) -> list[float]:
    """The timestamps of reviews listed oldest first. An undated review takes the maximum of those before it."""
    times = [get_timestamp(review["time"]) for review in history]
    return [newest if time == UNDATED else time for time, newest in zip(times, accumulate(times, max), strict=True)]


def _fold_non_ascii(text: str) -> bytes:
    # ASCII is left to `bytes.translate`, which is many times faster than a regular expression.
    if not text.isascii():
        text = _PUNCTUATION.sub(" ", _INVISIBLE.sub("", text)).casefold()
    return text.encode()


def compute_copy_digest(text: str) -> int:
    """A digest that ignores letter case, punctuation, spaces and invisible characters. Models store these digests."""
    letters = _fold_non_ascii(text).translate(_LOWER_CASE_AND_SPACES, _ASCII_SEPARATORS)
    return _compute_bytes_digest(letters or text.encode())


def normalize_words(text: str) -> bytes:
    """The case-folded words of `text`, each between spaces, so that a substring test matches whole words only."""
    words = _fold_non_ascii(text).translate(_LOWER_CASE_AND_SPACES).split()
    return b" %b " % b" ".join(words or [text.encode()])


def is_repost(words: bytes, other_words: bytes) -> bool:
    """Whether one of a customer's two texts on one product contains the other. Both come from `normalize_words`."""
    return words in other_words or other_words in words


def is_short_text(text: str) -> bool:
    return len(text[:MIN_IDENTIFYING_LENGTH].encode()) < MIN_IDENTIFYING_LENGTH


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


def get_copy_key(review: Mapping[str, object], text_digest: int, is_short: bool) -> Hashable | None:
    """A key that is equal for the copies of one review, or None for a review that has no copies.

    Without a customer, the time must match too. A short text must then have a time, and the same summary and rating.
    """
    if review["customer_id"] is not None:
        return review["customer_id"], text_digest
    if not is_short:
        return review["time"], text_digest
    return None if review["time"] is None else (review["time"], text_digest, review["summary"], review["rating"])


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
