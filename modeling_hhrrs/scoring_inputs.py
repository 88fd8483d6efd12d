"""What a scorer knows about a review and about each candidate for its summary."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise

from .quotes import WORD, Quote, split_sentences
from .reviews import Item

# Words that share this many first letters count as forms of one word.
_STEM_LENGTH = 5
_MIN_STEM_LENGTH = 4
# What this many of a customer's earlier summaries have is their habit. Two can be a coincidence of two products.
_MIN_HABIT_COUNT = 3


def split_words(text: str) -> list[str]:
    """Splits `text` into case-folded words, without apostrophes."""
    return [word.casefold().replace("'", "").replace("\u2019", "") for word in WORD.findall(text)]


def _find_shared_items(groups: Iterable[Iterable[Item]]) -> set[Item]:
    """Finds the items that are in at least `_MIN_HABIT_COUNT` of `groups`."""
    counts = Counter(item for group in groups for item in set(group))
    return {item for item, count in counts.items() if count >= _MIN_HABIT_COUNT}


@dataclass
class ReviewContext:
    """A review, as the model has read it.

    Args:
        text: Its text, up to `max_review_length` tokens.
        is_truncated: Whether the review is longer than that.
        copy_probabilities: For each of its words, from `split_words`, the probability that its summary has the word.
        rating_probabilities: For each rating, the probability that it is the review's. Under `use_rating`, the review's
            own rating has 1. None without a rating head that reads the review alone.
        predicted_probabilities: The same, but always the prediction.
        earlier_summaries: The customer's, oldest first.
        token_ids: Those of `text`.
        earlier_summary_ids: Those of all `earlier_summaries`.
    """

    text: str
    is_truncated: bool
    copy_probabilities: dict[str, float]
    rating_probabilities: Sequence[float] | None
    predicted_probabilities: Sequence[float] | None
    earlier_summaries: Sequence[str] = ()
    token_ids: Sequence[int] = ()
    earlier_summary_ids: Sequence[int] = ()

    @cached_property
    def sentences(self) -> list[list[str]]:
        """The words of each sentence."""
        return [split_words(sentence) for sentence in split_sentences(self.text)]

    @cached_property
    def words(self) -> list[str]:
        return list(chain.from_iterable(self.sentences))

    @cached_property
    def earlier_summary_words(self) -> list[list[str]]:
        return [split_words(summary) for summary in self.earlier_summaries]

    @cached_property
    def habit_words(self) -> set[str]:
        """The words that several of the customer's earlier summaries have."""
        return _find_shared_items(self.earlier_summary_words)

    @cached_property
    def supported_bigrams(self) -> set[tuple[str, str]]:
        """The pairs of adjacent words in the review, and those that several earlier summaries have."""
        return {*pairwise(self.words), *_find_shared_items(map(pairwise, self.earlier_summary_words))}

    @cached_property
    def _stems(self) -> set[str]:
        return {word[:length] for word in self.words for length in range(_MIN_STEM_LENGTH, _STEM_LENGTH + 1)}

    def has_word(self, word: str) -> bool:
        """Returns whether the review has `word`, or another form of it."""
        return word[:_STEM_LENGTH] in self._stems or word[:-1] in self.words


@dataclass
class Candidate:
    """A summary that the search has found, or a quote.

    Args:
        token_ids: From the decoder's start token to the end token.
        quote: None for a generated summary.
        is_truncated: Whether `max_length` has cut it, so that it may have lost a qualifier.
        rating_probabilities: The rating head's, for this text alone.
    """

    text: str
    token_ids: Sequence[int]
    quote: Quote | None = None
    is_truncated: bool = False
    rating_probabilities: Sequence[float] | None = None

    @cached_property
    def words(self) -> list[str]:
        return split_words(self.text)
