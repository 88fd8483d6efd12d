"""The sentences and clauses of a review that can serve as its summary.

Only punctuation separates them, so a quote keeps its negation and its qualifier in any language.
"""

import re
from typing import NamedTuple

from .review_cleaning import PART_LABEL
from .review_tokens import UNSPACED_CHARACTER

# A longer sentence also offers its clauses.
_MAX_UNSPLIT_WORD_COUNT = 10
_MAX_CLAUSES_PER_QUOTE = 3

# A word, or one character of a script that has no spaces.
WORD = re.compile(rf"(?={UNSPACED_CHARACTER})\w|(?:(?!{UNSPACED_CHARACTER})\w|(?<=\w)['’](?=\w))+")
_SENTENCE_END = re.compile(
    # Not an ellipsis, which often leads to a qualifier, nor the full stop of an abbreviation, as in "St. Louis".
    r"(?<!\b[A-Z])(?<!\b[A-Z][a-z])(?<!\.)\.[\"”)]*(?:\s+|$)"
    r"|(?<=[a-z]{2})\.(?=[A-Z])"  # the space is missing
    r"|[!?]+[\"”)]*\s*|[。！？।]+\s*"
)
CLAUSE_SEPARATOR = re.compile(r"[,;:]\s+|\s[-–]+\s|(?:—|--|…|\.{2,})\s*|[，；：]")
_BULLET = re.compile(r"^[-–—*•]+(?!\d)\s*")  # not a minus sign
_TRAILING_PUNCTUATION = " .,;:-–—…。，；：।"
_REPEATED_EXCLAMATION = re.compile(r"([!！])[!！]+$")


class Quote(NamedTuple):
    """A verbatim part of a review, with a capital first letter and no full stop."""

    text: str
    starts_sentence: bool
    ends_sentence: bool


def split_sentences(text: str) -> list[str]:
    """Splits `text` into sentences, each with its final punctuation. Labels such as "Pros:" are left out."""
    sentences = []
    for part in PART_LABEL.split(text):
        ends = [match.end() for match in _SENTENCE_END.finditer(part)]
        sentences += [part[start:end].strip() for start, end in zip([0, *ends], [*ends, len(part)], strict=True)]
    return [sentence for sentence in sentences if WORD.search(sentence)]


def find_quotes(text: str, is_truncated: bool = False) -> list[Quote]:
    """Finds the sentences of `text`, and the runs of clauses in its long sentences. A question states nothing.

    Args:
        is_truncated: Whether `text` is only the start of the review, so that its last sentence is incomplete.
    """
    sentences = split_sentences(text)
    quotes = []
    for sentence in sentences[:-1] if is_truncated else sentences:
        if not is_question(sentence):
            quotes += _list_clause_runs(sentence)
    return [quote for quote in quotes if WORD.search(quote.text) and has_balanced_brackets(quote.text)]


def _list_clause_runs(sentence: str) -> list[Quote]:
    quotes = [Quote(format_quote(sentence), starts_sentence=True, ends_sentence=True)]
    if len(WORD.findall(sentence)) <= _MAX_UNSPLIT_WORD_COUNT:
        return quotes
    separators = list(CLAUSE_SEPARATOR.finditer(sentence))
    starts = [0, *(separator.end() for separator in separators)]
    ends = [*(separator.start() for separator in separators), len(sentence)]
    for index, start in enumerate(starts):
        for end in ends[index : index + _MAX_CLAUSES_PER_QUOTE]:
            if end - start < len(sentence):
                quotes.append(Quote(format_quote(sentence[start:end]), start == 0, end == len(sentence)))
    return quotes


def is_question(sentence: str) -> bool:
    return "?" in sentence or "？" in sentence


def strip_quote(text: str) -> str:
    """Removes a bullet before `text`, and any punctuation after it but one exclamation mark."""
    return _REPEATED_EXCLAMATION.sub(r"\1", _BULLET.sub("", text.strip()).rstrip(_TRAILING_PUNCTUATION))


def format_quote(text: str) -> str:
    """Gives `text` the form of a summary. A word with a capital inside, such as "iPad", keeps its spelling."""
    text = strip_quote(text)
    return text[:1].upper() + text[1:] if text.partition(" ")[0].islower() else text


def has_balanced_brackets(text: str) -> bool:
    return text.count("(") == text.count(")") and text.count("“") == text.count("”") and text.count('"') % 2 == 0
