"""The scorer, which checks each candidate for a summary against its review. docs/model.md describes it."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .scoring_features import add_rating_features, compute_features
from .scoring_inputs import Candidate, ReviewContext
from .scoring_weights import WEIGHTS, WEIGHTS_WITHOUT_RATINGS

# In a candidate's value, relative to the probability that it is publishable. Chosen on development reviews.
_WRONG_COST = 1.0
_ROUGE_WEIGHT = 7.0


class Score(NamedTuple):
    """A scorer's result for one candidate."""

    value: float  # higher for a better summary
    confidence: float  # the probability that it is true to its review and its rating


class SummaryScorer:
    """Three linear models over each candidate's features: whether it is true, whether it is publishable, and its ROUGE.

    Their weights are the same for all checkpoints. What a checkpoint has learnt from its own reviews enters through the
    features.
    """

    def score(self, review: ReviewContext, candidates: Sequence[Candidate]) -> list[Score]:
        """Scores each of the `candidates` of `review`."""
        weights = WEIGHTS_WITHOUT_RATINGS if review.rating_probabilities is None else WEIGHTS
        scores = []
        for candidate in candidates:
            if candidate.is_truncated or not candidate.words:
                scores.append(Score(-_WRONG_COST, confidence=0.0))
                continue
            features = compute_features(review, candidate, candidates)
            true_logit, publishable_logit, relative_rouge = _apply_weights(weights, features)
            # The stars can disagree with the text. A summary that agrees with them alone then reverses the review.
            text_features = add_rating_features(features, candidate, review.predicted_probabilities)
            confidence = _sigmoid(min(true_logit, _apply_weights(weights, text_features)[0]))
            value = _sigmoid(publishable_logit) - _WRONG_COST * (1 - confidence) + _ROUGE_WEIGHT * relative_rouge
            scores.append(Score(value, confidence))
        return scores


def _apply_weights(weights: Mapping[str, Sequence[float]], features: Mapping[str, float]) -> list[float]:
    """Computes the output of each linear model, which is a column of `weights`."""
    values = {**features, "intercept": 1.0}
    return [sum(values[name] * row[column] for name, row in weights.items()) for column in range(3)]


def _sigmoid(logit: float) -> float:
    return 1 / (1 + math.exp(-logit))
