import pytest
from support.factories import write_jsonl

from modeling_hhrrs.evaluation.prediction_files import match_predictions, read_predictions
from modeling_hhrrs.review_cleaning import clean_review
from modeling_hhrrs.reviews import UserInputError


@pytest.fixture
def match_summaries(tmp_path):
    def match_rows(reviews, rows):
        path = write_jsonl(tmp_path / "predictions.jsonl", rows)
        return [prediction["summary"] for prediction in match_predictions(list(map(clean_review, reviews)), str(path))]

    return match_rows


def test_predictions_are_matched_by_text_in_any_order(match_summaries):
    rows = [{"text": "b", "predicted_summary": "B"}, {"text": "a", "predicted_summary": "A"}]
    assert match_summaries([{"text": "a", "customer_id": "x"}, {"text": "b"}], rows) == ["A", "B"]


def test_ids_distinguish_equal_texts(match_summaries):
    rows = [{"text": "a", "customer_id": name, "predicted_summary": name} for name in "xy"]
    assert match_summaries([{"text": "a", "customer_id": "y"}], rows) == ["y"]


def test_a_missing_prediction_is_refused(match_summaries):
    with pytest.raises(UserInputError, match="no prediction for the review 'b'"):
        match_summaries([{"text": "b"}], [{"text": "a", "predicted_summary": "A"}])


def test_conflicting_predictions_are_refused(match_summaries):
    with pytest.raises(UserInputError, match="predictions that differ"):
        match_summaries([{"text": "a"}], [{"text": "a", "predicted_summary": summary} for summary in "AAB"])


def test_different_confidences_are_no_conflict(match_summaries):
    rows = [{"text": "a", "predicted_summary": "A", "summary_confidence": value} for value in (0.5, 0.5000001)]
    assert match_summaries([{"text": "a"}], rows) == ["A"]


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({}, "no predicted_summary"),
        ({"predicted_summary": "A", "summary_confidence": "high"}, "summary_confidence must be .* got 'high'"),
        ({"predicted_summary": "A", "summary_confidence": 80}, "summary_confidence must be .* got '80'"),
        ({"predicted_summary": "A", "rating_used": "maybe"}, "rating_used must be .* got 'maybe'"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, columns, expected):
    with pytest.raises(UserInputError, match=expected):
        read_predictions(str(write_jsonl(tmp_path / "a.jsonl", [{"text": "a"} | columns])))
