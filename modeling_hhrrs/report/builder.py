"""Builds each product's report from its reviews."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import date, datetime, timedelta
from itertools import compress
from typing import NamedTuple

import numpy as np
from scipy.stats import hypergeom

from ..history_timelines import UNDATED, get_timestamp
from ..reviews import EPOCH
from .opinions import OpinionFinder, Opinions
from .points import Cluster, StatementTable, choose_thresholds, count_similar_reviews, find_clusters
from .ratings import compute_mean_rating, compute_rating_trend, count_ratings, find_rating_mismatches
from .schema import LatestPeriod, Point, ProductReport, ReportedReview, RisingComplaint

MAX_DIGEST_WORD_COUNT = 85
# A complaint is rising if Fisher's one-sided exact test has a lower p-value than this.
_MAX_RISE_P_VALUE = 0.05
# Added to a product's review count in its fraction of dissatisfied reviews, so that one review does not rank first.
_PSEUDOCOUNT = 5


class Period(NamedTuple):
    """A range of days, with both of its ends."""

    start: date
    end: date


def find_latest_period(timestamps: np.ndarray, day_count: int) -> Period | None:
    """Returns the `day_count` days up to the newest of `timestamps` that is not in the future, if there is one."""
    is_past = (timestamps > UNDATED) & (timestamps <= get_timestamp(datetime.now() + timedelta(days=1)))
    if not is_past.any():
        return None
    end = (EPOCH + timedelta(seconds=timestamps[is_past].max())).date()
    return Period(date.fromordinal(max(end.toordinal() - day_count + 1, 1)), end)


def build_product_reports(
    finder: OpinionFinder,
    reviews_by_product: Mapping[str | None, Sequence[ReportedReview]],
    period: Period | None,
    on_progress: Callable[[int], object] | None = None,
) -> Iterator[ProductReport]:
    """Yields the report of each product's distinct reviews. `on_progress` gets each number of newly read reviews."""
    all_reviews = [review for reviews in reviews_by_product.values() for review in reviews]
    opinions, start = finder.find_opinions(all_reviews, on_progress), 0
    for product_id, reviews in reviews_by_product.items():
        yield _build_product_report(product_id, reviews, opinions.select_reviews(start, start + len(reviews)), period)
        start += len(reviews)


def _build_product_report(
    product_id: str | None, reviews: Sequence[ReportedReview], opinions: Opinions, period: Period | None
) -> ProductReport:
    praise = [_create_point(cluster, reviews) for cluster in find_clusters(opinions.praise)]
    complaints = [_create_point(cluster, reviews) for cluster in find_clusters(opinions.complaints)]
    latest_period, rising_complaints = None, []
    if period is not None:
        dates = np.array([review.time for review in reviews], "datetime64[D]")
        start, end = map(np.datetime64, period)
        is_latest, is_earlier = (dates >= start) & (dates <= end), dates < start  # both are false without a date
        latest, earlier = (list(compress(reviews, mask)) for mask in (is_latest, is_earlier))
        latest_period = LatestPeriod(
            start=str(period.start),
            end=str(period.end),
            review_count=len(latest),
            mean_rating=compute_mean_rating(latest),
            earlier_review_count=len(earlier),
            earlier_mean_rating=compute_mean_rating(earlier),
        )
        rising_complaints = list(_find_rising_complaints(opinions.complaints, reviews, is_latest, is_earlier))
    return {
        "product_id": product_id,
        "review_count": len(reviews),
        "digest": _create_digest(praise, complaints),
        "praise": praise,
        "complaints": complaints,
        "rising_complaints": rising_complaints,
        "mean_rating": compute_mean_rating(reviews),
        "rating_counts": count_ratings(reviews, rating_scale=opinions.rating_probabilities.shape[1]),
        "rating_trend": compute_rating_trend(reviews),
        "latest_period": latest_period,
        "rating_mismatches": find_rating_mismatches(reviews, opinions.rating_probabilities),
    }


def _create_point(cluster: Cluster, reviews: Sequence[ReportedReview]) -> Point:
    return {
        "quote": cluster.quote,
        "quote_review_id": reviews[cluster.quote_review_index].review_id,
        "review_count": len(cluster.review_indices),
        "review_ids": [reviews[index].review_id for index in cluster.review_indices],
    }


def _find_rising_complaints(
    statements: StatementTable, reviews: Sequence[ReportedReview], is_latest: np.ndarray, is_earlier: np.ndarray
) -> Iterator[RisingComplaint]:
    """Yields the complaints of the reviews in `is_latest` that are significantly rarer in those of `is_earlier`."""
    latest, earlier = (statements.select_rows(mask[statements.review_indices]) for mask in (is_latest, is_earlier))
    dated_count = is_latest.sum() + is_earlier.sum()
    for cluster in find_clusters(latest, choose_thresholds(statements)):
        # The quote is from the latest period, so its wording alone would often seem new. Its topic must rise too.
        counts, earlier_counts = (np.array(count_similar_reviews(table, cluster)) for table in (latest, earlier))
        p_values = hypergeom.sf(counts - 1, dated_count, counts + earlier_counts, is_latest.sum())
        if p_values.max() < _MAX_RISE_P_VALUE:
            yield {**_create_point(cluster, reviews), "earlier_review_count": int(earlier_counts[0])}


def _create_digest(praise: list[Point], complaints: list[Point]) -> str:
    """Joins the quotes of the most frequent points that fit, with the praise first. It always has the top complaint."""
    others = sorted([*praise, *complaints[1:]], key=lambda point: -point["review_count"])
    selected, word_count = [], 0
    for point in [*complaints[:1], *others]:
        if word_count + len(point["quote"].split()) <= MAX_DIGEST_WORD_COUNT:
            selected.append(point)
            word_count += len(point["quote"].split())
    quotes = [point["quote"] for point in (*praise, *complaints) if point in selected]
    return " ".join(quote if quote.endswith("!") else f"{quote}." for quote in quotes)


def sort_by_priority(products: Iterable[ProductReport]) -> list[ProductReport]:
    """Sorts `products` by their reviews with a rising complaint, and then by their fraction of dissatisfied reviews."""

    def compute_priority(product: ProductReport) -> tuple[int, float]:
        rising_ids, complaint_ids = (
            {review_id for point in points for review_id in point["review_ids"]}
            for points in (product["rising_complaints"], product["complaints"])
        )
        low_count = sum(product["rating_counts"][: len(product["rating_counts"]) // 2])
        return len(rising_ids), max(low_count, len(complaint_ids)) / (product["review_count"] + _PSEUDOCOUNT)

    return sorted(products, key=compute_priority, reverse=True)
