import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer
from sklearn.metrics import balanced_accuracy_score, f1_score

from modeling_hhrrs.evaluation.metrics import (
    ROUGES,
    compute_coverage_table,
    compute_metrics,
    compute_rating_metrics,
    compute_rouge_scores,
)


def test_each_task_is_scored_on_the_rows_that_have_its_target():
    predictions = [
        {"summary": "Great cables", "rating": 5},
        {"summary": "x", "rating": 1},
        {"summary": "no", "rating": 1},
    ]
    references = [
        {"summary": "a great cable!", "rating": 5},
        {"summary": None, "rating": 5},
        {"summary": "yes", "rating": None},
    ]
    metrics = compute_metrics(predictions, references)
    assert [metrics[name] for name in ROUGES] == pytest.approx([80 / 2, 200 / 3 / 2, 80 / 2])
    assert (metrics["accuracy"], metrics["mae"]) == (50, 2)
    assert (metrics["summaries_scored"], metrics["ratings_scored"]) == (2, 2)


@pytest.mark.parametrize("use_stemmer", [True, False])
def test_rouge_is_that_of_the_reference_package(use_stemmer):
    prediction, reference = (
        "These strings were surprisingly lively, dying slowly",
        "Lively string; dies (slow) surprise",
    )
    expected = RougeScorer(list(ROUGES), use_stemmer=use_stemmer).score(reference, prediction)
    np.testing.assert_allclose(
        compute_rouge_scores([prediction], [reference], use_stemmer)[0],
        100 * np.array([expected[name] for name in ROUGES]),
    )


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
def test_rating_metrics_are_scikit_learns():
    rng = np.random.default_rng(0)
    true, predicted = rng.choice([1, 2, 4, 5], 60), rng.choice([2, 3, 4, 5], 60)
    metrics = compute_rating_metrics(predicted, true)
    assert metrics["macro_f1"] == pytest.approx(100 * f1_score(true, predicted, average="macro"))
    assert metrics["balanced_accuracy"] == pytest.approx(100 * balanced_accuracy_score(true, predicted))


@given(st.text(st.characters(max_codepoint=127)), st.lists(st.sampled_from(["dying", "it's", "a_b", "1.5", "Strings"])))
def test_rouge_of_any_ascii_text_is_that_of_the_reference_package(text, words):
    prediction, reference = text + " ".join(words), " ".join([*words[1:], text])
    expected = RougeScorer(list(ROUGES), use_stemmer=True).score(reference, prediction)
    scores = compute_rouge_scores([prediction], [reference])[0]
    assert scores.tolist() == [[100 * value for value in expected[name]] for name in ROUGES]


@pytest.mark.parametrize(
    ("prediction", "reference", "precision"),
    [
        ("Отличный товар", "ОТЛИЧНЫЙ товар!", 100),
        ("Отличный товар", "Плохой товар", 50),
        ("质量很好", "质量很好", 100),
        ("质量很好", "质量不好", 75),
        ("iPhone很好", "iphone 不好", 200 / 3),
        ("すごい", "すごく", 200 / 3),
        ("ดีมาก", "ดี", 25),
        ("बहुत अच्छा", "बहुत बुरा", 50),
        ("منتج رائع", "منتج سيء", 50),
        ("좋은 제품", "나쁜 제품", 50),
        ("tre\u0300s bon", "très mauvais", 50),
        ("schön", "schon", 0),
    ],
)
def test_rouge_counts_words_of_any_script(prediction, reference, precision):
    assert compute_rouge_scores([prediction], [reference])[0, 0, 0] == pytest.approx(precision)


def test_the_coverage_table_keeps_the_most_confident_summaries():
    assert compute_coverage_table([0.2, 0.8, 0.4, 0.6], [0, 60, 20, 40]) == [
        {"min_confidence": 0.2, "coverage": 1, "rouge1": 30},
        {"min_confidence": 0.4, "coverage": 0.75, "rouge1": 40},
        {"min_confidence": 0.6, "coverage": 0.5, "rouge1": 50},
        {"min_confidence": 0.8, "coverage": 0.25, "rouge1": 60},
    ]


def test_the_coverage_table_does_not_split_equal_confidences():
    table = compute_coverage_table([0.5, 0.5, 0.5, 0.1], [30, 20, 10, 0])
    assert table[-1] == {"min_confidence": 0.5, "coverage": 0.75, "rouge1": 20}
