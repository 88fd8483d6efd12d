"""Fitting a summary's confidence, its expected ROUGE-1, on the validation reviews."""

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold
from sklearn.preprocessing import StandardScaler

from ..configuration_hhrrs import HHRRSConfig
from ..evaluation.metrics import compute_coverage_table, compute_rouge_scores
from ..scoring_consensus import compute_confidence
from .validation import Evaluation

MIN_REVIEW_COUNT = 20
_FOLD_COUNT = 5


def fit_confidence(config: HHRRSConfig, evaluation: Evaluation) -> None:
    """Sets `confidence_weights` and `confidence_coverage`, unless too few of the evaluated reviews have a summary."""
    if "summary_features" not in evaluation.outputs:
        return
    dataset = evaluation.dataset
    summaries = dataset.processor.decode_summaries(evaluation.outputs["token_ids"])
    references = dataset.reviews["summary"].take(dataset.rows).to_pylist()
    rows = [row for row, reference in enumerate(references) if reference]
    if len(rows) < MIN_REVIEW_COUNT:
        return
    features = evaluation.outputs["summary_features"][rows].astype(float)
    rouge1_scores = compute_rouge_scores([summaries[row] for row in rows], [references[row] for row in rows])[:, 0, 2]
    # The table rates each review by weights that were fitted without it.
    confidences = np.empty(len(features))
    for train_rows, test_rows in KFold(_FOLD_COUNT, shuffle=True, random_state=0).split(features):
        weights = _fit_weights(features[train_rows], rouge1_scores[train_rows] / 100)
        confidences[test_rows] = compute_confidence(weights, torch.from_numpy(features[test_rows])).numpy()
    config.confidence_weights = _fit_weights(features, rouge1_scores / 100)
    config.confidence_coverage = [dict(row) for row in compute_coverage_table(confidences, rouge1_scores)]


def _fit_weights(features: np.ndarray, targets: np.ndarray) -> list[float]:
    """Regresses `targets` from 0 to 1 on `features`: each row is a positive and a negative example, weighted."""
    scaler = StandardScaler().fit(features)
    targets = targets.clip(1e-3, 1 - 1e-3)
    regression = LogisticRegression(C=1.0).fit(
        np.tile(scaler.transform(features), (2, 1)),
        np.repeat([1, 0], len(targets)),
        sample_weight=np.concatenate([targets, 1 - targets]),
    )
    coefficients = regression.coef_[0] / scaler.scale_
    return [*coefficients.tolist(), float(regression.intercept_[0] - coefficients @ scaler.mean_)]
