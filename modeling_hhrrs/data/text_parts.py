"""A review's text in several columns, such as "pros" and "cons"."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..review_cleaning import MISSING_STRINGS, PART_PAIRS, clean_text
from .column_values import KeyPath, Row, get_value
from .columns import match_part_name


class TextPart(NamedTuple):
    path: KeyPath
    label: str | None  # None for the review's main text


def find_part_pair(names: Iterable[str]) -> list[str]:
    """The first two of `names` that are the positive and the negative part of a text, or none."""
    names_by_word = {word: name for name in reversed(list(names)) if (word := match_part_name(name))}
    pairs = ([names_by_word[word] for word in pair] for pair in PART_PAIRS if names_by_word.keys() >= set(pair))
    return next(pairs, [])


def join_parts(row: Row, parts: Sequence[TextPart]) -> str:
    """The parts that `row` has, each after its label: "Pros: Quiet. Cons: Far from the centre."."""
    texts = []
    for path, label in parts:
        value = get_value(row, path)
        text = ", ".join(map(clean_text, value)) if isinstance(value, list) else clean_text(value)
        # For an empty part, Booking.com's exports have "No Negative", and a scraper's "[]".
        if (key := text.lower().strip("[]-. ")) not in MISSING_STRINGS and key != f"no {label}".lower():
            texts.append(text if label is None else f"{label}: {text}")
    return " ".join(texts)
