"""ROUGE for summaries, and classification metrics for ratings. Nothing here needs the network."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

import datasets
import evaluate
import numpy as np
from rouge_score import rouge_scorer

from ..reviews import UserInputError
from .rouge_tokens import RougeTokenizer

ROUGES = ("rouge1", "rouge2", "rougeL")
MAX_ROUGE_TOKENS = 1024  # the time and memory of ROUGE-L grow with the product of the two lengths
# The suffix of the metrics of each predicted rating.
RATING_SUFFIXES = {"rating": "", "balanced_rating": "_balanced"}
_COVERAGES = (1, 0.75, 0.5, 0.25)

Row = Mapping[str, Any]  # a prediction or a review, or as much of one as is scored


class CoverageRow(TypedDict):
    min_confidence: float
    coverage: float
    rouge1: float


@dataclass(frozen=True)
class ReviewScores:
    """Each task's results on the reviews that have its target. A task that the system does not perform is empty."""

    summaries: list[str]  # the predicted ones
    rouge: np.ndarray  # as from `compute_rouge_scores`
    true_ratings: np.ndarray
    predicted_ratings: dict[str, np.ndarray]  # by the keys of `RATING_SUFFIXES`; 0 stands for no prediction


def compute_rouge_scores(predictions: Sequence[str], references: Sequence[str], use_stemmer: bool = True) -> np.ndarray:
    """Each pair's ROUGE from 0 to 100, as an array of (pairs, `ROUGES`, precision / recall / F).

    So `compute_rouge_scores(predictions, references)[:, 0, 2]` is each review's ROUGE-1 F.
    """
    tokenizer = RougeTokenizer(use_stemmer)
    scorer = rouge_scorer.RougeScorer(list(ROUGES), tokenizer=tokenizer)
    scores = []
    for prediction, reference in zip(predictions, references, strict=True):
        pair = (prediction, reference)
        if all(len(text) > MAX_ROUGE_TOKENS and len(tokenizer.tokenize(text)) > MAX_ROUGE_TOKENS for text in pair):
            raise UserInputError(
                f"The summary {reference[:60]!r} and its prediction both exceed the limit of {MAX_ROUGE_TOKENS} words."
            )
        score = scorer.score(reference, prediction)
        scores.append([score[name] for name in ROUGES])
    return 100 * np.array(scores).reshape(-1, len(ROUGES), 3)


def compute_rating_metrics(predicted: np.ndarray, true: np.ndarray) -> dict[str, float]:
    """Macro F1 averages over the ratings that are true or predicted somewhere, balanced accuracy over the true ones."""
    class_count = max(predicted.max(), true.max()) + 1
    correct_counts = np.bincount(true[predicted == true], minlength=class_count)
    true_counts = np.bincount(true, minlength=class_count)
    total_counts = true_counts + np.bincount(predicted, minlength=class_count)
    is_true_class, is_used_class = true_counts > 0, total_counts > 0
    return {
        "macro_f1": 100 * float(np.mean(2 * correct_counts[is_used_class] / total_counts[is_used_class])),
        "balanced_accuracy": 100 * float(np.mean(correct_counts[is_true_class] / true_counts[is_true_class])),
        "accuracy": 100 * float(np.mean(predicted == true)),
        "mae": float(np.abs(predicted - true).mean()),
    }


def select_summary_rows(predictions: Sequence[Row], references: Sequence[Row]) -> list[int]:
    """The indices of the reviews that have a summary, or none if the system predicts only ratings."""
    if all(prediction["summary"] is None for prediction in predictions):
        return []
    return [row for row, reference in enumerate(references) if reference["summary"]]


def score_reviews(predictions: Sequence[Row], references: Sequence[Row]) -> ReviewScores:
    """The per-review results that all metrics and all significance tests are computed from.

    Args:
        predictions: Each has a `summary`, and may have a `rating` and a `balanced_rating`. Any of them may be None.
        references: The reviews, each with a `summary` and a `rating`, which may be None.
    """
    summary_rows = select_summary_rows(predictions, references)
    summaries = [predictions[row]["summary"] or "" for row in summary_rows]
    rouge = compute_rouge_scores(summaries, [references[row]["summary"] for row in summary_rows])

    rated_rows = [row for row, reference in enumerate(references) if reference["rating"]]
    predicted_ratings = {}
    for name in RATING_SUFFIXES:
        ratings = np.array([predictions[row].get(name) or 0 for row in rated_rows])
        if ratings.any():
            predicted_ratings[name] = ratings
    true_ratings = np.array([references[row]["rating"] for row in rated_rows])
    return ReviewScores(summaries, rouge, true_ratings, predicted_ratings)


def _aggregate_scores(scores: ReviewScores) -> dict[str, float]:
    metrics: dict[str, float] = {}
    if summaries := scores.summaries:
        # The plain mean: rouge-score's own aggregate is a bootstrap that changes from call to call.
        for name, (precision, recall, f_measure) in zip(ROUGES, scores.rouge.mean(0).tolist(), strict=True):
            metrics |= {name: f_measure, f"{name}_precision": precision, f"{name}_recall": recall}
        metrics["summary_words"] = float(np.mean([len(summary.split()) for summary in summaries]))
        metrics["distinct_summaries"] = 100 * len({summary.lower() for summary in summaries}) / len(summaries)
        metrics["summaries_scored"] = len(summaries)
    for rating_name, ratings in scores.predicted_ratings.items():
        for name, value in compute_rating_metrics(ratings, scores.true_ratings).items():
            metrics[name + RATING_SUFFIXES[rating_name]] = value
        metrics["ratings_scored"] = len(ratings)
    return metrics


class ReviewMetrics(evaluate.Metric):
    """The metrics as a module of the `evaluate` library. Its inputs are those of `score_reviews`."""

    def _info(self) -> evaluate.MetricInfo:
        # `evaluate` refuses None for a "string", but not for a "large_string".
        targets = {"summary": datasets.Value("large_string"), "rating": datasets.Value("int64")}
        features = datasets.Features(
            predictions=targets | {"balanced_rating": datasets.Value("int64")}, references=targets
        )
        return evaluate.MetricInfo(description="Review summaries and ratings.", citation="", features=features)

    def _compute(self, predictions: list[Row], references: list[Row]) -> dict[str, float]:
        return _aggregate_scores(score_reviews(predictions, references))


def compute_metrics(predictions: Sequence[Row], references: Sequence[Row]) -> dict[str, float]:
    """ROUGE and the rating metrics, each over the reviews that have its target. See `score_reviews` for the inputs."""
    if not references:
        return {}
    metrics = ReviewMetrics(keep_in_memory=True).compute(
        predictions=[{name: row.get(name) for name in ("summary", *RATING_SUFFIXES)} for row in predictions],
        references=[{name: row.get(name) for name in ("summary", "rating")} for row in references],
    )
    return dict(metrics or {})


def compute_coverage_table(
    confidences: Sequence[float] | np.ndarray, rouge1_scores: Sequence[float] | np.ndarray
) -> list[CoverageRow]:
    """The mean ROUGE-1 of all summaries, and of the most confident 75%, 50% and 25%.

    Each row describes exactly the summaries whose confidence is at least its `min_confidence`. So its `coverage`, a
    fraction, exceeds the nominal one where confidences tie or the count does not divide evenly.
    """
    confidences, rouge1_scores = np.asarray(confidences), np.asarray(rouge1_scores)
    if not len(confidences):
        return []
    descending = np.sort(confidences)[::-1]
    table: list[CoverageRow] = []
    for coverage in _COVERAGES:
        min_confidence = float(descending[int(np.ceil(coverage * len(descending))) - 1])
        is_covered = confidences >= min_confidence
        rouge1 = float(rouge1_scores[is_covered].mean())
        table.append({"min_confidence": min_confidence, "coverage": float(is_covered.mean()), "rouge1": rouge1})
    return table
