import pytest
from support.factories import generate_reviews

from modeling_hhrrs import ReviewTable, UserInputError
from modeling_hhrrs.data.reading import read_table
from modeling_hhrrs.evaluation.report import create_report


def report_on(predictions, reviews):
    return create_report(predictions, read_table(reviews), ReviewTable(reviews), rating_scale=5)


def test_summary_quality_is_reported_beside_the_customers_own():
    reviews = generate_reviews(100)
    report = report_on([{"summary": "superb", "rating": None}] * 100, reviews)
    assert report["top_ten_summaries"]["predicted"] == 100 > report["top_ten_summaries"]["customers"]
    low_rated_count = sum(review["rating"] <= 2 for review in reviews)
    assert report["positive_on_low_ratings"] == {"predicted": 100, "customers": 0, "rows": low_rated_count}


def test_by_confidence_uses_the_reviews_that_have_a_summary_and_a_confidence():
    reviews = [{"text": str(index), "summary": summary} for index, summary in enumerate(["a", "b", None, "d"])]
    predictions = [{"summary": "a", "rating": None, "confidence": value} for value in (0.9, 0.1, 1.0, None)]
    table = report_on(predictions, reviews)["by_confidence"]
    assert table[0] == {"min_confidence": 0.1, "coverage": 1, "rouge1": 50}
    assert table[-1] == {"min_confidence": 0.9, "coverage": 0.5, "rouge1": 100}


def test_a_system_that_only_rates_gets_no_summary_metrics():
    report = report_on([{"summary": None, "rating": 5}] * 10, generate_reviews(10))
    assert "macro_f1" in report and not report.keys() & {"rouge1", "top_ten_summaries", "by_confidence"}


def test_rating_used_is_none_where_the_predictions_do_not_state_it():
    assert report_on([{"summary": "a", "rating": 5}], generate_reviews(1))["rating_used"] is None


def test_reviews_without_targets_are_refused():
    with pytest.raises(UserInputError, match="a summary or a rating"):
        report_on([{"summary": "a", "rating": 5}], [{"text": "a"}])
