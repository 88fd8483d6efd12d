"""Splits a review into statements, each of which can make one point."""

import re
from typing import NamedTuple

from ..quotes import CLAUSE_SEPARATOR, WORD, has_balanced_brackets, is_question, split_sentences, strip_quote

_MIN_WORD_COUNT, _MAX_WORD_COUNT = 2, 20
# Not where the conjunction is part of an idiom, as in "nothing but", or leads to a qualifier, as in "but only if".
_CONTRAST = re.compile(
    r"(?:^|(?<!nothing)(?<!anything)(?<!everything)(?<!\ball)(?<!\bhelp)[ ,;]+)(?:but|however)\b,? "
    r"(?!(?:only|just|also|if|when|not (?:for|if|when|as|so|too))\b)",
    re.IGNORECASE,
)


class Statement(NamedTuple):
    """A verbatim part of a review."""

    text: str
    is_quotable: bool  # false for a clause, whose negation or qualifier may be in another part of its sentence


def split_statements(text: str) -> list[Statement]:
    """Splits `text` into sentences, these at "but" and "however", and any part that is still long into its clauses."""
    statements = []
    for sentence in split_sentences(text):
        for part in () if is_question(sentence) else _CONTRAST.split(sentence):
            if len(WORD.findall(part)) <= _MAX_WORD_COUNT:
                statements.append(Statement(strip_quote(part), has_balanced_brackets(part)))
            else:
                statements += [Statement(strip_quote(clause), False) for clause in CLAUSE_SEPARATOR.split(part)]
    return [item for item in statements if _MIN_WORD_COUNT <= len(WORD.findall(item.text)) <= _MAX_WORD_COUNT]
