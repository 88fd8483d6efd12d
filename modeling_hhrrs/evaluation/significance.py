"""Paired comparison of systems that were scored on the same reviews."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TypedDict

import numpy as np
from scipy import stats

from ..reviews import FIELDS, UserInputError
from .metrics import RATING_SUFFIXES, ROUGES, Row, compute_rating_metrics, score_reviews

_RESAMPLE_COUNT = 1000
_RATING_METRICS = {name: f"macro_f1{suffix}" for name, suffix in RATING_SUFFIXES.items()}


class Estimate(TypedDict, total=False):
    """One system's value of one metric and, except for the baseline, its difference from the baseline's."""

    value: float
    difference: float
    interval: list[float]  # 95%, of the difference
    p_value: float
    seeds: int  # where `value` is a mean over seeds: their count
    deviation: float  # and their standard deviation


Table = dict[str, dict[str, Estimate]]  # by system, then by metric


@dataclass(frozen=True, eq=False)
class Scores:
    """A system's result on each review that has the metric's target, in an order that only the reviews determine."""

    reviews: str  # their fingerprint
    true_ratings: list[int]
    samples: dict[str, list[float]]  # by metric: for ROUGE, each review's F; for macro F1, its predicted rating

    @classmethod
    def from_predictions(cls, reviews: Sequence[Row], predictions: Sequence[Row]) -> "Scores":
        keys = [_get_sort_key(review) for review in reviews]
        order = sorted(range(len(reviews)), key=keys.__getitem__)
        scores = score_reviews([predictions[row] for row in order], [reviews[row] for row in order])
        samples: dict[str, list[float]] = {}
        if scores.summaries:
            samples |= dict(zip(ROUGES, scores.rouge[..., 2].T.round(4).tolist(), strict=True))
        samples |= {_RATING_METRICS[name]: ratings.tolist() for name, ratings in scores.predicted_ratings.items()}
        fingerprint = hashlib.sha256(repr(sorted(keys)).encode()).hexdigest()
        return cls(fingerprint, scores.true_ratings.tolist(), samples)

    def get_sample(self, metric: str) -> np.ndarray:
        """(reviews,) for ROUGE, and (reviews, predicted / true) for macro F1."""
        values = self.samples[metric]
        return np.array(values) if metric in ROUGES else np.column_stack([values, self.true_ratings])


def get_true_ratings(reviews: Sequence[Row]) -> list[int]:
    """In the order of `Scores`."""
    return [review["rating"] for review in sorted(reviews, key=_get_sort_key) if review["rating"]]


def _get_sort_key(review: Row) -> str:
    return repr([review[name] for name in FIELDS])


def compare_systems(systems: Mapping[str, Scores]) -> Table:
    """Each system's metrics, and their differences from those of the first system, which is the baseline."""
    baseline_name, baseline = next(iter(systems.items()))
    table: Table = {name: {} for name in systems}
    for name, scores in systems.items():
        if scores.reviews != baseline.reviews:
            raise UserInputError(
                f"{name} and {baseline_name} were scored on different reviews, so they cannot be compared."
            )
        for metric in scores.samples:
            table[name][metric] = {"value": _compute_statistic(scores.get_sample(metric))}
            if name != baseline_name and metric in baseline.samples:
                table[name][metric].update(_estimate_difference(scores, baseline, metric))
    return table


def _compute_statistic(sample: np.ndarray) -> float:
    if sample.ndim == 1:
        return float(sample.mean())
    return compute_rating_metrics(predicted=sample[:, 0], true=sample[:, 1])["macro_f1"]


@lru_cache(maxsize=4096)  # a study compares all its runs again after each new one
def _estimate_difference(scores: Scores, baseline: Scores, metric: str) -> Estimate:
    """A paired bootstrap over reviews and, for ROUGE, the two-tailed paired t-test."""
    sample, baseline_sample = scores.get_sample(metric), baseline.get_sample(metric)

    def compute_difference(rows: np.ndarray) -> float:
        return _compute_statistic(sample[rows]) - _compute_statistic(baseline_sample[rows])

    all_rows = np.arange(len(sample))
    difference = compute_difference(all_rows)
    interval = (difference, difference)
    if len(sample) > 1:  # scipy refuses a single observation
        interval = stats.bootstrap(
            (all_rows,),
            compute_difference,
            n_resamples=_RESAMPLE_COUNT,
            batch=50,
            method="percentile",
            rng=np.random.default_rng(0),
        ).confidence_interval
    estimate: Estimate = {"difference": difference, "interval": np.round(interval, 4).tolist()}
    if metric in ROUGES and np.ptp(sample - baseline_sample) > 0:
        estimate["p_value"] = float(stats.ttest_rel(sample, baseline_sample).pvalue)
    return estimate


def format_markdown(table: Table) -> str:
    all_metrics = (*ROUGES, *_RATING_METRICS.values())
    metrics = [metric for metric in all_metrics if any(metric in estimates for estimates in table.values())]
    rows = [["Run", *metrics], ["---"] * (1 + len(metrics))]
    for name, estimates in table.items():
        rows.append([escape_markdown(name), *(_format_estimate(estimates.get(metric)) for metric in metrics)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def escape_markdown(text: str) -> str:
    """`text` on one line, with Markdown's special characters escaped."""
    return re.sub(r"([\\|<>\[\]*_`])", r"\\\1", " ".join(text.split()))


def _format_estimate(estimate: Estimate | None) -> str:
    if estimate is None:
        return ""
    value = f"{estimate['value']:.2f}"
    if "deviation" in estimate:
        value += f" ± {estimate['deviation']:.2f}"
    if "difference" not in estimate:
        return value
    low, high = estimate["interval"]
    p_value = f", p = {estimate['p_value']:.2g}" if "p_value" in estimate else ""
    return f"{value} ({estimate['difference']:+.2f} [{low:+.2f}, {high:+.2f}]{p_value})"
