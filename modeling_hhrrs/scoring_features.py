"""The features from which the scorer judges a candidate. None depends on a list of words, or on the rating scale."""

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise

from .scoring_inputs import Candidate, ReviewContext

_TYPICAL_WORD_COUNT, _LONG_WORD_COUNT = 5, 8
# Counts are capped, so that one extreme value cannot outweigh all other features.
_MAX_COUNT = 3
_MAX_EXCESS_WORD_COUNT = 12


def estimate_copy_f1(review: ReviewContext, words: Sequence[str]) -> float:
    """Estimates the unigram F1 of `words` against the customer's own summary, from the copy head alone."""
    return 2 * _sum_copy_probabilities(review, words) / (len(words) + _TYPICAL_WORD_COUNT)


def compute_features(
    review: ReviewContext, candidate: Candidate, candidates: Sequence[Candidate] = ()
) -> dict[str, float]:
    """Computes the features of `candidate`, which has words and is one of `candidates`.

    Those of its rating need a model with a rating head.
    """
    features = _compute_support_features(review, candidate) | _compute_form_features(candidate)
    features["consensus"] = _compute_consensus(candidate, candidates)
    return add_rating_features(features, candidate, review.rating_probabilities)


def add_rating_features(
    features: dict[str, float], candidate: Candidate, rating_probabilities: Sequence[float] | None
) -> dict[str, float]:
    """Returns the `features` of `candidate` for a review with `rating_probabilities`."""
    if candidate.rating_probabilities is None or rating_probabilities is None:
        return features
    features = features | _compute_rating_features(candidate.rating_probabilities, rating_probabilities)
    # A verbatim candidate can hardly be wrong in any other way than against the rating, and new words often are.
    features["verbatim_agreement"] = features["is_verbatim"] * features["log_agreement"]
    features["novel_agreement"] = features["novel_fraction"] * features["log_agreement"]
    return features


def _sum_copy_probabilities(review: ReviewContext, words: Iterable[str]) -> float:
    return math.fsum(review.copy_probabilities.get(word, 0.0) for word in set(words))


def _compute_consensus(candidate: Candidate, candidates: Sequence[Candidate]) -> float:
    """Computes the mean unigram F1 of `candidate` against the other generated `candidates`."""
    words = candidate.words
    others = [other.words for other in candidates if other is not candidate and other.quote is None]
    f1_sum = sum(2 * len(set(words).intersection(other)) / (len(words) + len(other)) for other in others)
    return f1_sum / max(len(others), 1)


def _contains_phrase(words: Sequence[str], phrase: Sequence[str]) -> bool:
    return f" {' '.join(phrase)} " in f" {' '.join(words)} "


def _is_cut(sentences: Sequence[Sequence[str]], words: Sequence[str], at_end: bool) -> bool:
    """Returns whether `sentences` have the last (or first) two `words`, but never as a sentence's last (or first)."""
    edge = list(words[-2:] if at_end else words[:2])
    is_present = any(_contains_phrase(sentence, edge) for sentence in sentences)
    edges = (sentence[-len(edge) :] if at_end else sentence[: len(edge)] for sentence in sentences)
    return is_present and edge not in edges


def _compute_support_features(review: ReviewContext, candidate: Candidate) -> dict[str, float]:
    """Measures how much of `candidate` is in `review`, or in the habits of its customer."""
    words, word_count = candidate.words, len(candidate.words)
    supported_words = [word for word in words if review.has_word(word)]
    novel_count = sum(word not in supported_words and word not in review.habit_words for word in words)
    novel_bigram_count = sum(bigram not in review.supported_bigrams for bigram in pairwise(words))
    return {
        "is_quote": candidate.quote is not None,
        "is_later_clause": candidate.quote is not None and not candidate.quote.starts_sentence,
        "is_verbatim": _contains_phrase(review.words, words),
        "is_cut_at_start": _is_cut(review.sentences, words, at_end=False),
        "is_cut_at_end": _is_cut(review.sentences, words, at_end=True),
        "novel_fraction": novel_count / word_count,
        "novel_bigram_count": min(novel_bigram_count, _MAX_COUNT),
        "habit_fraction": sum(word in review.habit_words for word in words) / word_count,
        "log_earlier_use_count": math.log1p(review.earlier_summary_words.count(words)),
        # Short words are mostly function words, in any language with spaces.
        "log_content_length": math.log1p(sum(len(word) for word in supported_words if len(word) > 3)),
        "review_coverage": len(set(words).intersection(review.words)) / max(len(set(review.words)), 1),
        "copy_recall": _sum_copy_probabilities(review, words) / (sum(review.copy_probabilities.values()) + 0.1),
        "copy_f1": estimate_copy_f1(review, words),
    }


def _compute_form_features(candidate: Candidate) -> dict[str, float]:
    """Measures the length of `candidate`, and its repetition."""
    words = candidate.words
    return {
        "log_word_count": math.log(len(words)),
        "excess_word_count": min(max(len(words) - _LONG_WORD_COUNT, 0), _MAX_EXCESS_WORD_COUNT),
        "repeated_word_count": min(len(words) - len(set(words)), _MAX_COUNT),
    }


def _compute_rating_features(own: Sequence[float], stars: Sequence[float]) -> dict[str, float]:
    """Compares a candidate's `own` distribution over the ratings with its review's `stars`, on levels from -1 to 1."""
    levels = [2 * index / (len(stars) - 1) - 1 for index in range(len(stars))]
    pairs = [
        (own_probability * star_probability, own_level - star_level)
        for own_probability, own_level in zip(own, levels, strict=True)
        for star_probability, star_level in zip(stars, levels, strict=True)
    ]
    difference = sum(probability * distance for probability, distance in pairs)
    log_agreement = math.log(sum(probability * max(1 - abs(distance), 0) for probability, distance in pairs) + 0.01)
    mixedness = sum(probability * (1 - abs(level)) ** 2 for probability, level in zip(stars, levels, strict=True))
    return {
        "log_agreement": log_agreement,
        "excess_praise": max(difference - 0.5, 0),
        "excess_blame": max(-difference - 0.5, 0),
        "mixedness": mixedness,
        "praise_of_mixed_review": mixedness * max(difference, 0),
    }
