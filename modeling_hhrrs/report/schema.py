"""The input of a report, and the types of its JSON. docs/report.md describes each key."""

from datetime import datetime
from typing import NamedTuple, TypedDict

from ..reviews import Review

ReviewId = str | int  # the shop's id or, without one, the number of the review's row, from 1


class ReportedReview(NamedTuple):
    """All that a report reads of a review. The customer is not part of it."""

    review_id: ReviewId
    text: str
    summary: str | None
    rating: int | None
    time: datetime | None

    @classmethod
    def from_review(cls, review: Review, row: int) -> "ReportedReview":
        review_id = review.get("review_id") or row + 1
        return cls(review_id, review["text"], review["summary"], review["rating"], review["time"])


class Point(TypedDict):
    quote: str
    quote_review_id: ReviewId
    review_count: int
    review_ids: list[ReviewId]


class RisingComplaint(Point):
    """Its `review_count` and `review_ids` are those of the latest period."""

    earlier_review_count: int


class QuarterRatings(TypedDict):
    quarter: str
    review_count: int
    mean_rating: float


class LatestPeriod(TypedDict):
    start: str
    end: str
    review_count: int
    mean_rating: float | None
    earlier_review_count: int
    earlier_mean_rating: float | None


class RatingMismatch(TypedDict):
    review_id: ReviewId
    rating: int
    predicted_rating: int
    probability: float
    summary: str | None
    text: str


class ProductReport(TypedDict):
    product_id: str | None
    review_count: int
    digest: str
    praise: list[Point]
    complaints: list[Point]
    rising_complaints: list[RisingComplaint]
    mean_rating: float | None
    rating_counts: list[int]
    rating_trend: list[QuarterRatings]
    latest_period: LatestPeriod | None
    rating_mismatches: list[RatingMismatch]


class Report(TypedDict):
    products: list[ProductReport]
