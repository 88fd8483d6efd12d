"""The scorer's judgement of candidates whose ratings are written out, and the origin of its weights."""

import runpy
from dataclasses import replace

import pandas as pd
import pytest
from support.factories import ROOT

from modeling_hhrrs import Candidate, ReviewContext, SummaryScorer, scoring_weights
from modeling_hhrrs.generation_options import DEFAULT_MIN_CONFIDENCE
from modeling_hhrrs.quotes import Quote
from modeling_hhrrs.scoring_features import compute_features
from modeling_hhrrs.scoring_inputs import split_words

PRAISE, NEUTRAL, BLAME = [0.01, 0.01, 0.03, 0.15, 0.8], [0.1, 0.2, 0.4, 0.2, 0.1], [0.8, 0.15, 0.03, 0.01, 0.01]


def create_review(text, rating=None, earlier_summaries=()):
    stars = rating and [float(rating == other) for other in range(1, 6)]
    return ReviewContext(text, False, dict.fromkeys(split_words(text), 0.15), stars, stars, earlier_summaries)


def create_candidate(text, rating_probabilities=None, quote=None):
    return Candidate(text, [], quote, rating_probabilities=rating_probabilities)


def is_passed(review, candidate):
    return SummaryScorer().score(review, [candidate])[0].confidence >= DEFAULT_MIN_CONFIDENCE


@pytest.mark.parametrize(
    ("text", "rating", "true_summary", "wrong_summary"),
    [
        (
            "I love this brand, but this one broke in a day.",
            1,
            ("This one broke", BLAME),
            ("I love this brand", PRAISE),
        ),
        ("Not my favourite mug. It chips.", 2, ("Not my favourite mug", BLAME), ("My favourite mug", PRAISE)),
        ("It is all right, I suppose.", 3, ("It is all right", NEUTRAL), ("Amazing sound!", PRAISE)),
        (
            "A great kettle that boils fast and looks good.",
            5,
            ("Great kettle", PRAISE),
            ("Toaster browns so evenly", PRAISE),
        ),
    ],
)
def test_a_wrong_summary_fails_the_check(text, rating, true_summary, wrong_summary):
    review = create_review(text, rating)
    assert is_passed(review, create_candidate(*true_summary))
    assert not is_passed(review, create_candidate(*wrong_summary))


def test_a_quoted_sentence_that_contradicts_the_rating_fails_the_check():
    review = create_review("I used to love this soap. The new one smells of glue and dries my skin out.", 1)
    text = "I used to love this soap"
    assert not is_passed(review, create_candidate(text, PRAISE, Quote(text, True, True)))


def test_no_summary_passes_where_the_stars_contradict_the_text():
    review = replace(create_review("Not waterproof.", 5), predicted_probabilities=BLAME)
    assert not is_passed(review, create_candidate("Waterproof", PRAISE))
    assert not is_passed(review, create_candidate("Not waterproof", BLAME))


def test_a_history_does_not_lend_its_sentiment():
    review = create_review("I love it!", 5, ["HATE this book!!!"] * 3)
    assert not is_passed(review, create_candidate("HATE this book!!!", BLAME))


def test_a_specific_summary_is_preferred_to_a_generic_one():
    review = create_review("These boots are warm and waterproof, and I wear them all winter.", 5)
    candidates = [create_candidate(text, PRAISE) for text in ("Warm and waterproof", "Great product")]
    specific, generic = SummaryScorer().score(review, candidates)
    assert specific.value > generic.value


def test_a_model_without_ratings_still_checks_the_words():
    review = create_review("A great kettle that boils fast and looks good.")
    assert is_passed(review, create_candidate("Great kettle that boils fast"))
    assert not is_passed(review, create_candidate("Toaster browns so evenly"))


def test_a_summary_without_words_has_no_confidence():
    assert SummaryScorer().score(create_review("!!!", 5), [create_candidate("!!!", PRAISE)])[0].confidence == 0


@pytest.mark.parametrize(
    ("summary", "earlier_summaries", "expected"),
    [
        ("FITS, disappointing", [], 0),
        ("Does not fit", [], 2 / 3),  # "nothing" is no form of "not"
        ("Verdict: fit", ["Verdict: good", "Verdict: poor"], 1 / 2),
        ("Verdict: fit", ["Verdict: good", "Verdict: poor", "VERDICT: fine"], 0),
    ],
)
def test_novel_words_are_those_that_neither_the_review_nor_a_habit_has(summary, earlier_summaries, expected):
    review = create_review("They fit, and nothing disappointed me.", 5, earlier_summaries)
    assert compute_features(review, create_candidate(summary))["novel_fraction"] == expected


def test_the_weights_are_those_that_the_published_labels_give():
    fit_all_weights = runpy.run_path(str(ROOT / "benchmarks/scorer.py"))["fit_all_weights"]
    for constant, weights in fit_all_weights(pd.read_csv(ROOT / "benchmarks/results/scorer.csv.xz")).items():
        expected = {name: pytest.approx(row, abs=0.01) for name, row in weights.items()}
        assert getattr(scoring_weights, constant) == expected
