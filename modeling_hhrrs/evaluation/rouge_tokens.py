"""The tokens that ROUGE counts, in any script. On ASCII text they are rouge-score's own."""

from functools import lru_cache

import regex
from nltk.stem.porter import PorterStemmer

from ..review_cleaning import normalize_unicode

# These scripts put no spaces between words, so each character is a token.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}ー]"
_WORD_CHARACTER = rf"[[\p{{L}}\p{{N}}]--{_UNSPACED}]"
_TOKEN = regex.compile(rf"(?:{_WORD_CHARACTER}\p{{M}}*+)++|[\p{{L}}\p{{N}}]\p{{M}}*+", regex.VERSION1)
_stem_word = lru_cache(maxsize=100_000)(PorterStemmer().stem)


class RougeTokenizer:
    def __init__(self, use_stemmer: bool = True) -> None:
        self.use_stemmer = use_stemmer

    def tokenize(self, text: str) -> list[str]:
        tokens: list[str] = _TOKEN.findall(normalize_unicode(text).casefold())
        if not self.use_stemmer:
            return tokens
        return [_stem_word(token) if len(token) > 3 and token.isascii() else token for token in tokens]
