"""Collects each review's candidates for its summary: the search's results and the review's own quotes."""

from array import array
from itertools import pairwise
from typing import NamedTuple

from .generation_options import Options
from .processing_hhrrs import HHRRSProcessor
from .quotes import Quote, find_quotes, format_quote
from .review_collation import TOKEN_DTYPE
from .review_tokens import MAX_CHARACTER_BYTES, decode_summaries, tokenize_texts
from .scoring_features import estimate_copy_f1
from .scoring_inputs import Candidate, ReviewContext, split_words

# The encoder reads each candidate, so there are few: this many quotes by `summary_style`, and more only as fallbacks.
_QUOTE_COUNTS = {"auto": 1, "quote": 3, "generate": 0}
_FALLBACK_COUNT = 3
# Only this many of a review's quotes are tokenised, to find those that fit `min_length` and `max_length`.
_TOKENIZED_QUOTE_COUNT = 8


class CandidatePool(NamedTuple):
    """A review's candidates."""

    candidates: list[Candidate]  # at least one
    fallbacks: list[Candidate]  # further quotes, for when no candidate passes the check


def create_pool(
    processor: HHRRSProcessor, review: ReviewContext, sequences: list[list[int]], options: Options
) -> CandidatePool:
    """Takes quotes as `options` allow, and the best of the search's `sequences` up to `num_beams` candidates in all."""
    quote_count = _QUOTE_COUNTS[options["summary_style"]]
    all_quotes = _list_quotes(processor, review, options) if quote_count else []
    quotes, fallbacks = all_quotes[:quote_count], all_quotes[quote_count:]
    quoted_words = [quote.words for quote in quotes]
    generated = _list_generated(processor, sequences, options["max_length"])
    generated = [candidate for candidate in generated if candidate.words not in quoted_words]
    generated = [candidate for candidate in generated if not _is_repetitive(review, candidate)] or generated[:1]
    candidates = [*generated[: max(options.get("num_beams", 1) - len(quotes), 1)], *quotes]
    return CandidatePool(
        candidates or [_create_truncated_quote(processor, review, options)], fallbacks[:_FALLBACK_COUNT]
    )


def _list_generated(processor: HHRRSProcessor, sequences: list[list[int]], max_length: int) -> list[Candidate]:
    """Lists those of `sequences`, which are padded and best first, that differ in their words."""
    if not sequences:
        return []
    pad_token_id = processor.tokenizer.pad_token_id
    candidates: dict[tuple[str, ...], Candidate] = {}
    for token_ids, text in zip(sequences, decode_summaries(processor.tokenizer, sequences), strict=True):
        while token_ids and token_ids[-1] == pad_token_id:
            token_ids.pop()
        if token_ids:  # otherwise the slot is empty
            candidate = Candidate(text, token_ids, is_truncated=len(token_ids) >= max_length)
            candidates.setdefault(tuple(candidate.words), candidate)
    return list(candidates.values())


def _is_repetitive(review: ReviewContext, candidate: Candidate) -> bool:
    """Returns whether `candidate` doubles a word or ends in a repeated one, unless `review` or a habit does so too."""
    words = candidate.words
    bigrams = [(first, second) for first, second in pairwise(words) if first == second]
    if words[-1:] and words[-1] in words[:-1]:
        bigrams += pairwise(words[words.index(words[-1]) :])
    return not review.supported_bigrams.issuperset(bigrams)


def _list_quotes(processor: HHRRSProcessor, review: ReviewContext, options: Options) -> list[Candidate]:
    """Lists the quotes of `review` that fit the lengths in `options`, best first by the copy head's estimate."""
    tokenizer, max_length = processor.tokenizer, options["max_length"]
    quotes = {
        tuple(split_words(quote.text)): quote for quote in reversed(find_quotes(review.text, review.is_truncated))
    }
    ranked_words = sorted(quotes, key=lambda words: -estimate_copy_f1(review, words))
    ranked = [quotes[words] for words in ranked_words[:_TOKENIZED_QUOTE_COUNT]]
    # With a margin, so that a quote that is too long stays too long when the tokenizer cuts it at a character.
    rows = _tokenize_quotes(processor, [quote.text for quote in ranked], max_length + MAX_CHARACTER_BYTES, options)
    candidates = [Candidate(quote.text, token_ids, quote) for quote, token_ids in zip(ranked, rows, strict=True)]
    return [
        candidate
        for candidate in candidates
        if options.get("min_length", 0) < len(candidate.token_ids) <= max_length
        and tokenizer.unk_token_id not in candidate.token_ids
    ]


def _tokenize_quotes(processor: HHRRSProcessor, texts: list[str], max_length: int, options: Options) -> list[list[int]]:
    """Tokenises each of `texts` to at most `max_length` ids, and prepends the decoder's start token."""
    rows = tokenize_texts(processor.tokenizer, texts, max_length)
    return [[options["decoder_start_token_id"], *array(TOKEN_DTYPE.char, row)] for row in rows]


def _create_truncated_quote(processor: HHRRSProcessor, review: ReviewContext, options: Options) -> Candidate:
    """Creates the start of `review`, as the only candidate of a review that has no quote."""
    (token_ids,) = _tokenize_quotes(processor, [format_quote(review.text)], options["max_length"] - 1, options)
    (text,) = decode_summaries(processor.tokenizer, [token_ids])
    return Candidate(text, token_ids, Quote(text, starts_sentence=True, ends_sentence=False), is_truncated=True)
