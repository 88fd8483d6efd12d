"""Two faults that ROUGE does not show: generic summaries, and positive summaries of low-rated reviews."""

from collections import Counter
from collections.abc import Sequence
from typing import TypedDict

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold
from sklearn.pipeline import Pipeline, make_pipeline

from ..review_copies import normalize_words
from .rouge_tokens import RougeTokenizer

POSITIVE_THRESHOLD = 0.85
MIN_CLASS_SIZE = 20  # with fewer low-rated or high-rated reviews, the judge labels almost nothing positive
_TAIL_FRACTION = 0.4  # of the rating scale: the bottom is low, and the top is high
_FOLD_COUNT = 5


class PositiveRates(TypedDict):
    """Of `rows` low-rated reviews, the percentage whose predicted summary, and whose own, is positive."""

    predicted: float
    customers: float
    rows: int


def compute_top_ten_percentage(summaries: Sequence[str]) -> float:
    """The percentage of `summaries` that are one of the ten most frequent, ignoring case and punctuation."""
    counts = Counter(map(normalize_words, summaries))
    return 100 * sum(count for _, count in counts.most_common(10)) / len(summaries)


def get_polarities(ratings: Sequence[int] | np.ndarray, rating_scale: int) -> np.ndarray:
    """-1 for each rating in the bottom 40% of the scale (1-2 of 5, or 1-4 of 10), 1 for the top 40%, and else 0."""
    positions = (np.asarray(ratings) - 1) / (rating_scale - 1)
    return np.select([positions < _TAIL_FRACTION, 1 - positions < _TAIL_FRACTION], [-1, 1])


def fit_sentiment_judge(summaries: Sequence[str], ratings: Sequence[int] | np.ndarray, rating_scale: int) -> Pipeline:
    """A classifier of summaries into high-rated and low-rated, for `label_positive`.

    Args:
        summaries: Customers' own summaries. Those with a middle rating are not used.
        ratings: The rating of each. There must be both low and high ones.
        rating_scale: The highest rating.
    """
    polarities = get_polarities(ratings, rating_scale)
    rows = np.flatnonzero(polarities)
    # An intercept grows until a summary of unknown words is positive. A small set needs weaker regularisation for any
    # summary to reach the threshold; benchmarks/sentiment_judge.py shows the result.
    inverse_regularization = max(1.0, 60 / len(rows) ** 0.5)
    judge = make_pipeline(
        TfidfVectorizer(tokenizer=_tokenize_summary, token_pattern=None, ngram_range=(1, 2)),
        LogisticRegression(C=inverse_regularization, class_weight="balanced", fit_intercept=False, max_iter=1000),
    )
    return judge.fit([summaries[row] for row in rows.tolist()], polarities[rows] > 0)


def label_positive(judge: Pipeline, summaries: Sequence[str]) -> np.ndarray:
    """Whether the judge gives each summary a probability of a high rating above `POSITIVE_THRESHOLD`."""
    return np.asarray(judge.predict_proba(summaries)[:, 1] > POSITIVE_THRESHOLD)


def compute_positive_rates(
    predictions: Sequence[str], references: Sequence[str], ratings: Sequence[int], rating_scale: int
) -> PositiveRates | None:
    """How often low-rated reviews have a positive summary, or None if there are too few reviews to fit a judge.

    The judge is cross-fitted on `references`: each review is judged by one that was fitted without its fold.

    Args:
        predictions: The predicted summaries of held-out reviews.
        references: The customers' own summaries of the same reviews.
        ratings: Their true ratings.
        rating_scale: The highest rating.
    """
    polarities = get_polarities(ratings, rating_scale)
    low_rated_count = int((polarities < 0).sum())
    if min(low_rated_count, (polarities > 0).sum()) < MIN_CLASS_SIZE:
        return None
    rows = np.flatnonzero(polarities)
    predicted_count = reference_count = 0
    folds = StratifiedKFold(_FOLD_COUNT, shuffle=True, random_state=0).split(rows, polarities[rows])
    for train_indices, test_indices in folds:
        train_rows = rows[train_indices]
        low_rated_rows = [row for row in rows[test_indices] if polarities[row] < 0]
        judge = fit_sentiment_judge(
            [references[row] for row in train_rows], [ratings[row] for row in train_rows], rating_scale
        )
        predicted_count += int(label_positive(judge, [predictions[row] for row in low_rated_rows]).sum())
        reference_count += int(label_positive(judge, [references[row] for row in low_rated_rows]).sum())
    return {
        "predicted": 100 * predicted_count / low_rated_count,
        "customers": 100 * reference_count / low_rated_count,
        "rows": low_rated_count,
    }


def _tokenize_summary(summary: str) -> list[str]:
    """A summary without words, such as an emoji, is one token."""
    return RougeTokenizer(use_stemmer=False).tokenize(summary) or [summary]
