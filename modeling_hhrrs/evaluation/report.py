"""The metrics that `hhrrs evaluate` prints. docs/evaluation.md describes each key."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from ..data.coverage import count_history_lengths
from ..data.review_table import ReviewTable
from ..reviews import Prediction, Review, UserInputError
from .metrics import compute_coverage_table, compute_metrics, compute_rouge_scores, select_summary_rows
from .summary_quality import compute_positive_rates, compute_top_ten_percentage

Report = dict[str, object]

_HISTORY_LENGTH_GROUPS = {"0": [0], "1-2": [1, 2], "3+": [3]}
_GROUP_METRICS = ("rouge1", "rouge2", "rougeL", "macro_f1_balanced")


def create_report(
    predictions: Sequence[Prediction],
    reviews: pa.Table,
    history: ReviewTable,
    *,
    rating_scale: int | None,
    allow_later_reviews: bool = False,
    is_held_out: bool = True,
) -> Report:
    """All the metrics of `predictions`.

    Args:
        predictions: One for each row of `reviews`.
        reviews: The reviews, with their targets.
        history: The table that the histories were looked up in.
        rating_scale: The highest rating, or None if no review is rated.
        allow_later_reviews: Whether a history may contain reviews that are later than its own.
        is_held_out: False for training reviews, on which a sentiment judge would not be independent of the model.
    """
    references = reviews.select(["summary", "rating"]).to_pylist()
    metrics = compute_metrics(predictions, references)
    if not metrics:
        raise UserInputError(f"None of these {len(reviews):,} reviews has a summary or a rating to score against.")
    rating_used = [prediction["rating_used"] for prediction in predictions if "rating_used" in prediction]
    report: Report = {"rows": len(reviews), "rating_used": any(rating_used) if rating_used else None, **metrics}

    if rows := select_summary_rows(predictions, references):
        summary_predictions, summary_references = [predictions[row] for row in rows], [references[row] for row in rows]
        judge_scale = rating_scale if is_held_out else None
        report |= _report_summary_quality(summary_predictions, summary_references, judge_scale)

    history_lengths = count_history_lengths(reviews, history, "customer", 3, allow_later_reviews)
    groups = {}
    for name, lengths in _HISTORY_LENGTH_GROUPS.items():
        rows = np.flatnonzero(np.isin(history_lengths, lengths)).tolist()
        metrics = compute_metrics([predictions[row] for row in rows], [references[row] for row in rows])
        groups[name] = {"rows": len(rows)} | {key: metrics[key] for key in _GROUP_METRICS if key in metrics}
    return report | {"by_customer_history": groups}


def _report_summary_quality(
    predictions: Sequence[Prediction], reviews: Sequence[Review], rating_scale: int | None
) -> Report:
    """For reviews that all have a summary. Without `rating_scale`, no sentiment judge is fitted."""
    summaries = [prediction["summary"] or "" for prediction in predictions]
    references = [review["summary"] or "" for review in reviews]
    report: Report = {
        "top_ten_summaries": {
            "predicted": compute_top_ten_percentage(summaries),
            "customers": compute_top_ten_percentage(references),
        },
        "positive_on_low_ratings": None,
    }
    if rating_scale is not None:
        ratings = {row: review["rating"] for row, review in enumerate(reviews) if review["rating"]}
        report["positive_on_low_ratings"] = compute_positive_rates(
            [summaries[row] for row in ratings], [references[row] for row in ratings], [*ratings.values()], rating_scale
        )
    if checks := [check for prediction in predictions if (check := prediction.get("needs_review")) is not None]:
        report["needs_review"] = 100 * sum(checks) / len(checks)
    confidences = {
        row: confidence
        for row, prediction in enumerate(predictions)
        if (confidence := prediction.get("confidence")) is not None
    }
    if confidences:
        rouge = compute_rouge_scores([summaries[row] for row in confidences], [references[row] for row in confidences])
        report["by_confidence"] = compute_coverage_table([*confidences.values()], rouge[:, 0, 2])
    return report
