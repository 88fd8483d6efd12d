import pytest

from modeling_hhrrs.evaluation.summary_quality import (
    compute_positive_rates,
    compute_top_ten_percentage,
    fit_sentiment_judge,
    get_polarities,
    label_positive,
)

SUMMARIES = ["Awful junk", "Not great", "It is fine", "Great value", "Love it"] * 20
RATINGS = [1, 2, 3, 4, 5] * 20


def test_the_top_ten_ignore_case_and_punctuation():
    summaries = ["Great!", "great", "GREAT..."] + [f"summary {index}" for index in range(17)]
    assert compute_top_ten_percentage(summaries) == 100 * (3 + 9) / 20


@pytest.mark.parametrize(
    ("rating_scale", "expected"), [(2, [-1, 1]), (5, [-1, -1, 0, 1, 1]), (10, [-1] * 4 + [0] * 2 + [1] * 4)]
)
def test_low_and_high_are_the_outer_40_percent_of_the_scale(rating_scale, expected):
    assert get_polarities(range(1, rating_scale + 1), rating_scale).tolist() == expected


def test_the_judge_labels_neither_a_negated_nor_an_unknown_summary_positive():
    judge = fit_sentiment_judge(SUMMARIES + ["Love it"] * 500, RATINGS + [5] * 500, 5)
    assert label_positive(judge, ["LOVE IT!", "not great", "zzz", ""]).tolist() == [True, False, False, False]


def test_the_judge_reads_summaries_without_words():
    judge = fit_sentiment_judge(["👍", "👎"] * 20, [5, 1] * 20, 5)
    assert label_positive(judge, ["👍", "👎"]).tolist() == [True, False]


def test_positive_rates_count_low_rated_reviews_only():
    predictions = ["Love it", "Awful junk", "Love it", "Love it", "Love it"] * 20
    assert compute_positive_rates(predictions, SUMMARIES, RATINGS, 5) == {"predicted": 50, "customers": 0, "rows": 40}


def test_a_review_is_judged_without_its_own_summary(monkeypatch):
    monkeypatch.setattr("modeling_hhrrs.evaluation.summary_quality.POSITIVE_THRESHOLD", 0.4999)
    # A judge that had been fitted on one of these words would give it less than the 0.5 of an unknown word.
    unique_words = [f"word{index}" for index in range(len(RATINGS))]
    assert compute_positive_rates(unique_words, unique_words, RATINGS, 5)["customers"] == 100


def test_too_few_low_rated_reviews_give_none():
    assert compute_positive_rates(SUMMARIES[:45], SUMMARIES[:45], RATINGS[:45], 5) is None
