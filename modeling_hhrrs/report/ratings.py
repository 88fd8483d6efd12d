"""A product's ratings: their distribution, their trend, and those that contradict their text."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from .schema import QuarterRatings, RatingMismatch, ReportedReview

# A rating is listed below this probability, given the text and a choice between it and the reversed rating. So the
# middle of the scale, which suits many texts, is never listed.
MAX_MISMATCH_PROBABILITY = 0.05


def compute_mean_rating(reviews: Sequence[ReportedReview]) -> float | None:
    ratings = [review.rating for review in reviews if review.rating]
    return round(fmean(ratings), 2) if ratings else None


def count_ratings(reviews: Sequence[ReportedReview], rating_scale: int) -> list[int]:
    counts = np.bincount([review.rating or 0 for review in reviews], minlength=rating_scale + 1)
    return list(counts[1:].tolist())


def compute_rating_trend(reviews: Sequence[ReportedReview]) -> list[QuarterRatings]:
    """Computes the mean rating in each calendar quarter that has a dated and rated review, oldest first."""
    by_quarter = defaultdict(list)
    for review in reviews:
        if review.time and review.rating:
            by_quarter[f"{review.time.year:04}-Q{(review.time.month + 2) // 3}"].append(review.rating)
    return [
        {"quarter": quarter, "review_count": len(ratings), "mean_rating": round(fmean(ratings), 2)}
        for quarter, ratings in sorted(by_quarter.items())
    ]


def find_rating_mismatches(reviews: Sequence[ReportedReview], probabilities: np.ndarray) -> list[RatingMismatch]:
    """Lists the `reviews` whose rating is improbable under their row of `probabilities`, most improbable first."""
    mismatches: list[RatingMismatch] = []
    for review, row in zip(reviews, probabilities, strict=True):
        if review.rating is None:
            continue
        probability = float(row[review.rating - 1] / (row[review.rating - 1] + row[-review.rating]))
        predicted_rating = int(row.argmax()) + 1
        is_distant = 2 * abs(predicted_rating - review.rating) >= len(row) - 1  # by half of the scale
        if probability < MAX_MISMATCH_PROBABILITY and is_distant:
            mismatches.append(
                {
                    "review_id": review.review_id,
                    "rating": review.rating,
                    "predicted_rating": predicted_rating,
                    "probability": probability,
                    "summary": review.summary,
                    "text": review.text,
                }
            )
    return sorted(mismatches, key=lambda mismatch: mismatch["probability"])
