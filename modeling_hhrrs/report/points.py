"""Groups a product's statements of one polarity into points, each with a quote that the others resemble."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ..scoring_inputs import split_words

MAX_POINT_COUNT = 10
MIN_REVIEW_COUNT = 2
# The thresholds are cosine similarities, tuned for the default encoder. Among more statements, a given similarity is
# more often a coincidence, so the threshold for supporting a quote rises between these two numbers of statements.
_STATEMENT_COUNTS, _SUPPORT_SIMILARITIES = (15, 120), (0.5, 0.78)
# It also lies this far from the statements' mean similarity towards 1, since all may share a word such as "movie".
_MIN_MARGIN = 0.35
_PSEUDOCOUNT = 10  # of unrelated pairs in that mean, so that two statements do not set their own threshold
# Statements that are this similar, or that support each other, are on one topic, which gets one quote.
_TOPIC_SIMILARITY = 0.6
# The quotes are selected from this many statements, so that time and memory are linear in the number of reviews.
_MAX_SAMPLE_SIZE = 3000
_TYPICAL_WORD_COUNT = 10


@dataclass
class StatementTable:
    """Statements by column."""

    texts: np.ndarray  # (statements,), of strings
    review_indices: np.ndarray  # (statements,)
    is_quotable: np.ndarray  # (statements,)
    vectors: np.ndarray  # (statements, hidden), of unit length

    def __len__(self) -> int:
        return len(self.texts)

    def select_rows(self, rows: np.ndarray | slice) -> "StatementTable":
        return StatementTable(*(column[rows] for column in vars(self).values()))

    def select_reviews(self, start: int, end: int) -> "StatementTable":
        """Returns the statements of the reviews from `start` up to `end`. `review_indices` must be sorted."""
        table = self.select_rows(slice(*np.searchsorted(self.review_indices, [start, end])))
        return replace(table, review_indices=table.review_indices - start)


def concatenate_tables(tables: Sequence[StatementTable]) -> StatementTable:
    return StatementTable(*map(np.concatenate, zip(*(vars(table).values() for table in tables), strict=True)))


class Thresholds(NamedTuple):
    support: float
    topic: float


class Cluster(NamedTuple):
    quote: str
    quote_review_index: int
    vector: np.ndarray
    thresholds: Thresholds
    review_indices: list[int]


def find_clusters(statements: StatementTable, thresholds: Thresholds | None = None) -> list[Cluster]:
    """Finds the points that most reviews make, most frequent first. A statement supports only its nearest quote."""
    thresholds = thresholds or choose_thresholds(statements)
    quotes = _select_quotes(statements, thresholds)
    if not len(quotes):
        return []
    similarities = statements.vectors @ quotes.vectors.T
    nearest_quotes = np.where(similarities.max(1) >= thresholds.support, similarities.argmax(1), -1)
    clusters = []
    for index, (quote, vector) in enumerate(zip(quotes.texts, quotes.vectors, strict=True)):
        review_indices = np.unique(statements.review_indices[nearest_quotes == index]).tolist()
        if len(review_indices) >= MIN_REVIEW_COUNT:
            clusters.append(Cluster(quote, int(quotes.review_indices[index]), vector, thresholds, review_indices))
    return sorted(clusters, key=lambda cluster: -len(cluster.review_indices))


def count_similar_reviews(statements: StatementTable, cluster: Cluster) -> tuple[int, int]:
    """Counts the reviews in `statements` that support the quote of `cluster`, and those that are on its topic."""
    similarities = statements.vectors @ cluster.vector
    support_count, topic_count = (
        len(np.unique(statements.review_indices[similarities >= threshold])) for threshold in cluster.thresholds
    )
    return support_count, topic_count


def choose_thresholds(statements: StatementTable) -> Thresholds:
    count, vector_sum = len(statements), statements.vectors.sum(0, dtype=float)
    mean_similarity = (vector_sum @ vector_sum - count) / (count * (count - 1) + _PSEUDOCOUNT)
    by_count = np.interp(np.log(max(count, 1)), np.log(_STATEMENT_COUNTS), _SUPPORT_SIMILARITIES)
    by_margin = mean_similarity + _MIN_MARGIN * (1 - mean_similarity)
    support = float(np.clip(by_margin, by_count, _SUPPORT_SIMILARITIES[-1]))
    return Thresholds(support, topic=min(support, _TOPIC_SIMILARITY))


def _select_quotes(statements: StatementTable, thresholds: Thresholds) -> StatementTable:
    """Greedily takes a quote from the densest group of statements that no earlier quote covers."""
    sample = statements.select_rows(np.sort(np.random.default_rng(0).permutation(len(statements))[:_MAX_SAMPLE_SIZE]))
    similarities = sample.vectors @ sample.vectors.T
    is_other_review = sample.review_indices[:, None] != sample.review_indices
    is_neighbor = (similarities >= thresholds.topic) & is_other_review
    is_support = (similarities >= thresholds.support) & is_other_review
    is_uncovered = np.ones(len(sample), bool)
    rows: list[int] = []
    while len(rows) < MAX_POINT_COUNT:
        is_candidate = sample.is_quotable & is_uncovered & (is_support & is_uncovered).any(1)
        if not is_candidate.any():
            break
        center = np.where(is_candidate, (is_neighbor & is_uncovered).sum(1), 0).argmax()
        members = (similarities[center] >= thresholds.topic) & is_uncovered
        options = np.flatnonzero(members & is_candidate)
        rows.append(options[_compute_typicality(sample.texts[options], sample.texts[members]).argmax()])
        is_uncovered &= similarities[rows[-1]] < thresholds.topic
    return sample.select_rows(np.array(rows, dtype=int))


def _compute_typicality(texts: np.ndarray, member_texts: np.ndarray) -> np.ndarray:
    """Computes the overlap in words and bigrams of each of `texts` with `member_texts`, relative to its length."""

    def list_ngrams(text: str) -> set[object]:
        words = split_words(text)
        return {*words, *pairwise(words)}

    counts = Counter(ngram for text in member_texts for ngram in list_ngrams(text))
    overlaps = [sum(counts[ngram] - 1 for ngram in list_ngrams(text)) for text in texts]
    return np.array(overlaps) / [len(split_words(text)) + _TYPICAL_WORD_COUNT for text in texts]
