import pytest
from scipy import stats
from support.factories import generate_reviews

from modeling_hhrrs.evaluation.metrics import compute_metrics
from modeling_hhrrs.evaluation.significance import Scores, compare_systems

REVIEWS = generate_reviews(40)


def create_predictions(correct_count):
    """Exact ratings, and summaries that are exact for the first `correct_count` reviews and wrong for the rest."""
    return [
        {"summary": review["summary"] if index < correct_count else "zzz", "rating": review["rating"]}
        for index, review in enumerate(REVIEWS)
    ]


def test_differences_are_paired_whatever_the_row_order():
    baseline = Scores.from_predictions(REVIEWS, create_predictions(10))
    other = Scores.from_predictions(REVIEWS[::-1], create_predictions(21)[::-1])
    estimates = compare_systems({"baseline": baseline, "other": other})["other"]
    low, high = estimates["rouge1"]["interval"]
    assert 10 < low < estimates["rouge1"]["difference"] == 27.5 < high < 45
    assert estimates["rouge1"]["p_value"] == pytest.approx(stats.ttest_1samp([1] * 11 + [0] * 29, 0).pvalue)
    assert estimates["macro_f1"] == {"value": 100, "difference": 0, "interval": [0, 0]}


def test_the_values_are_those_of_compute_metrics():
    predictions = [{"summary": "good amp", "rating": 4, "balanced_rating": 1 + index % 5} for index in range(40)]
    expected = compute_metrics(predictions, REVIEWS)
    estimates = compare_systems({"system": Scores.from_predictions(REVIEWS, predictions)})["system"]
    assert len(estimates) == 5
    for metric, estimate in estimates.items():
        assert estimate["value"] == pytest.approx(expected[metric], abs=1e-3)


def test_a_single_review_has_an_interval_of_zero_width():
    systems = {str(count): Scores.from_predictions(REVIEWS[:1], create_predictions(count)[:1]) for count in (0, 1)}
    assert compare_systems(systems)["1"]["rouge1"] == {"value": 100, "difference": 100, "interval": [100, 100]}
