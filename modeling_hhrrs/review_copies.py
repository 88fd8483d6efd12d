"""Recognises the copies and reposts of a review."""

import re
import string
from collections.abc import Hashable, Mapping

from .reviews import compute_bytes_digest

# Different customers write "Works great" independently, so a text of fewer bytes does not identify a review.
MIN_IDENTIFYING_LENGTH = 50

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


def _fold_non_ascii(text: str) -> bytes:
    # ASCII is left to `bytes.translate`, which is many times faster than a regular expression.
    if not text.isascii():
        text = _PUNCTUATION.sub(" ", _INVISIBLE.sub("", text)).casefold()
    return text.encode()


def compute_copy_digest(text: str) -> int:
    """Digests `text` without its letter case, punctuation, spaces and invisible characters. Models store the result."""
    letters = _fold_non_ascii(text).translate(_LOWER_CASE_AND_SPACES, _ASCII_SEPARATORS)
    return compute_bytes_digest(letters or text.encode())


def normalize_words(text: str) -> bytes:
    """Returns the case-folded words of `text` between spaces, so that a substring test matches whole words only."""
    words = _fold_non_ascii(text).translate(_LOWER_CASE_AND_SPACES).split()
    return b" %b " % b" ".join(words or [text.encode()])


def is_repost(words: bytes, other_words: bytes) -> bool:
    """Returns whether one of a customer's two texts on a product, each from `normalize_words`, contains the other."""
    return words in other_words or other_words in words


def is_short_text(text: str) -> bool:
    return len(text[:MIN_IDENTIFYING_LENGTH].encode()) < MIN_IDENTIFYING_LENGTH


def get_copy_key(review: Mapping[str, object], text_digest: int, is_short: bool) -> Hashable | None:
    """Returns a key that is equal for the copies of `review`, or None if it can have no copies.

    Without a customer, the time must match too. A short text must then have a time, and the same summary and rating.
    """
    if review["customer_id"] is not None:
        return review["customer_id"], text_digest
    if not is_short:
        return review["time"], text_digest
    return None if review["time"] is None else (review["time"], text_digest, review["summary"], review["rating"])
