"""The candidates for a summary, and the choice among them, through `generate` and the pipeline."""

import pytest
import torch
from support.factories import create_model, create_randomized_model, create_trainer, generate_reviews
from transformers import GenerationConfig, LogitsProcessorList

from modeling_hhrrs import (
    HHRRSForConditionalGeneration,
    HHRRSPipeline,
    ReviewContext,
    ReviewTable,
    Score,
    SummaryScorer,
    UserInputError,
)
from modeling_hhrrs.candidates import create_pool
from modeling_hhrrs.review_copies import normalize_words
from modeling_hhrrs.token_bias import compute_token_bias

SENTENCES = "good amp. poor case. fine cable."


class RecordingScorer(SummaryScorer):
    """Gives a candidate the score that `scores` has for its text, and any other `default`."""

    def __init__(self, scores, default):
        self.scores, self.default = scores, default

    def score(self, review, candidates):
        self.review, self.candidates = review, candidates
        return [Score(*self.scores.get(candidate.text, self.default)) for candidate in candidates]


def create_pipeline(bart, scores=(), default=(0, 0)):
    model, scorer = create_randomized_model(bart), RecordingScorer(dict(scores), default)
    model.get_scorer = lambda: scorer
    return HHRRSPipeline(model), scorer


@pytest.mark.parametrize(
    ("min_confidence", "expected"),
    [
        (None, ("Poor case", 0.9, False, ["Fine cable"])),
        (0, ("Good amp", 0.5, False, ["Poor case", "Fine cable"])),
        (0.95, ("Fine cable", 0.95, False, [])),
        (0.99, ("Fine cable", 0.95, True, [])),
    ],
)
def test_only_a_candidate_that_passes_the_check_is_returned_as_passed(bart, min_confidence, expected):
    summarize, _ = create_pipeline(bart, {"Good amp": (3, 0.5), "Poor case": (2, 0.9), "Fine cable": (1, 0.95)})
    (prediction,) = summarize(SENTENCES, summary_style="quote", min_confidence=min_confidence, num_return_sequences=4)
    assert tuple(prediction[name] for name in ("summary", "confidence", "needs_review", "alternatives")) == expected


@pytest.mark.parametrize(
    ("text", "summaries", "expected"),
    [
        ("good amp", ["good good amp", "good and good", "good amp, good case"], ["good amp, good case"]),
        ("good good amp", ["good good", "amp amp"], ["good good"]),
        ("good amp", ["amp amp", "good good"], ["amp amp"]),  # there is always a candidate
    ],
)
def test_a_generated_summary_repeats_a_word_only_where_its_review_does(bart, text, summaries, expected):
    processor, review = create_model(bart).processor, ReviewContext(text, False, {}, None, None)
    options = {"summary_style": "generate", "max_length": 32, "num_beams": 4}
    pool = create_pool(processor, review, processor.tokenizer(summaries)["input_ids"], options)
    assert [candidate.text for candidate in pool.candidates] == expected


def test_a_quote_is_the_fallback_for_generated_summaries_that_fail(bart):
    summarize, _ = create_pipeline(bart, {"Good amp": (0, 0.9)}, default=(5, 0.1))
    assert [summarize("good amp.", summary_style=style)[0]["needs_review"] for style in ("auto", "generate")] == [
        False,
        True,
    ]


def test_further_quotes_are_read_only_where_no_candidate_passes(bart):
    summarize, scorer = create_pipeline(bart, default=(0, 0.5))
    for min_confidence, expected_count in (0.5, 1), (0.6, 3):
        summarize(SENTENCES, min_confidence=min_confidence)
        assert sum(bool(item.quote and item.rating_probabilities) for item in scorer.candidates) == expected_count


@pytest.mark.parametrize(("style", "expected"), [("auto", {True, False}), ("quote", {True}), ("generate", {False})])
def test_summary_style_selects_the_kinds_of_candidate(bart, style, expected):
    summarize, scorer = create_pipeline(bart)
    summarize(SENTENCES, summary_style=style, use_rating=True, batch_size=2, return_attention=True)
    assert {candidate.quote is not None for candidate in scorer.candidates} == expected


def test_a_quote_obeys_the_length_limits(bart):
    summarize, scorer = create_pipeline(bart)
    length = 1 + len(summarize.processor.tokenizer("Good amp case").input_ids)  # with the decoder's start token
    text = "good amp. good amp case. good amp case cable."
    summarize(text, summary_style="quote", min_length=length - 1, max_length=length)
    assert [candidate.text for candidate in scorer.candidates] == ["Good amp case"]


def test_a_review_without_a_quote_needs_review_in_the_style_quote(trained):
    summarize = HHRRSPipeline(HHRRSForConditionalGeneration.from_pretrained(trained))
    (prediction,) = summarize("good" + " amp" * 50, summary_style="quote")
    assert prediction["needs_review"] and prediction["summary"].startswith("Good amp amp")


def test_a_generated_summary_that_is_cut_at_max_length_needs_review(bart):
    (prediction,) = HHRRSPipeline(create_model(bart).eval())(
        "amp", summary_style="generate", min_length=5, max_length=5
    )
    assert (prediction["confidence"], prediction["needs_review"]) == (0, True)


@pytest.mark.parametrize("max_length", range(4, 12))
def test_no_quote_is_cut_inside_its_characters(bart, max_length):
    summarize, scorer = create_pipeline(bart)
    summarize("房间不干净", summary_style="quote", max_length=max_length)
    assert [candidate.is_truncated for candidate in scorer.candidates] == [True]


def test_a_generation_config_without_lengths_or_special_tokens_works(bart):
    model = create_model(bart).eval()
    model.generation_config = GenerationConfig(bos_token_id=model.config.decoder_start_token_id)
    assert len(model.generate(**model.processor(["good amp.", "poor case."]))) == 2


def test_no_quote_evades_a_constraint_on_the_search(bart):
    summarize, scorer = create_pipeline(bart)
    summarize(SENTENCES, bad_words_ids=[[10]])
    assert not any(candidate.quote for candidate in scorer.candidates)
    with pytest.raises(UserInputError, match="summary_style=quote does not support bad_words_ids"):
        summarize(SENTENCES, bad_words_ids=[[10]], summary_style="quote")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"summary_style": "short"}, "summary_style must be one of auto, quote, generate, got 'short'"),
        ({"min_confidence": 85}, "min_confidence must be between 0 and 1, got 85"),
        ({"min_confidence": "0.9"}, "min_confidence must be between 0 and 1, got '0.9'"),
        ({"min_confidence": float("nan")}, "min_confidence must be between 0 and 1, got nan"),
        ({"min_confidence": 0.5, "consensus": False}, "min_confidence=0.5 needs the scorer"),
        ({"summary_style": "quote", "do_sample": True}, "summary_style=quote needs the scorer"),
    ],
)
def test_an_option_that_cannot_apply_is_refused_by_name(bart, options, message):
    with pytest.raises(UserInputError, match=message):
        create_pipeline(bart)[0]("amp", **options)


@pytest.mark.parametrize(
    ("options", "expected"), [({"num_beams": 1}, True), ({"consensus": False}, None), ({"do_sample": True}, None)]
)
def test_needs_review_is_none_only_where_nothing_is_checked(bart, options, expected):
    assert create_pipeline(bart)[0]("amp", **options)[0]["needs_review"] is expected


def test_the_scorer_gets_what_the_model_computes_for_each_candidate_alone(bart):
    summarize, scorer = create_pipeline(bart)
    model, review = summarize.model, generate_reviews(1)[0] | {"text": SENTENCES, "time": None}
    summarize(review, use_rating=False)
    assert scorer.review.text == SENTENCES and scorer.review.earlier_summaries
    for candidate in scorer.candidates:
        token_ids = torch.tensor([candidate.token_ids])
        expected = model(input_ids=token_ids[:, 1:]).rating_logits.softmax(-1)[0]
        assert candidate.rating_probabilities == pytest.approx(expected.tolist(), abs=1e-4)


def test_the_search_prefers_the_reviews_words_and_the_customers_repeated_ones(bart):
    tokenizer = create_model(bart).processor.tokenizer
    amp, habit, single, novel = (tokenizer(f" {word}").input_ids[1] for word in ("amp", "case", "pick", "tuner"))
    review = ReviewContext("amp", False, {"amp": 0.4}, None, None, earlier_summary_ids=[habit, habit, single])
    (bias,) = compute_token_bias(tokenizer, [review], len(tokenizer), torch.device("cpu"))
    assert bias[[amp, habit, tokenizer.eos_token_id, single, novel]].tolist() == pytest.approx([0.6, 0, 0, -1, -1])


@pytest.fixture(scope="module")
def summarize(bart, tmp_path_factory):
    """A pipeline whose summaries begin with the sentiment word that suits the text, as the training summaries do."""
    model = create_model(bart, "bart-senti", consensus=True, rating_prompt=True, summary_rating=True)
    arguments = {"learning_rate": 1e-2, "num_train_epochs": 6, "freeze_embeddings": False}
    create_trainer(model, tmp_path_factory.mktemp("reranking"), generate_reviews(200), **arguments).train()
    return HHRRSPipeline(model.eval())


def rate_all(rating):
    return [review | {"rating": rating} for review in generate_reviews(20, seed=3)]


@pytest.mark.parametrize(("rating", "opposite_words"), [(1, {"good", "superb"}), (5, {"awful", "poor"})])
def test_a_summary_agrees_with_the_reviews_rating(summarize, rating, opposite_words):
    def count_contradictions(predictions):
        return sum(bool(opposite_words & set(prediction["summary"].split())) for prediction in predictions)

    reviews = rate_all(rating)
    assert count_contradictions(summarize(reviews)) < count_contradictions(summarize(reviews, use_rating=False))


def test_the_predicted_rating_does_not_depend_on_the_reviews_rating(summarize):
    low, high = ([row["rating_scores"] for row in summarize(rate_all(rating))] for rating in (1, 5))
    assert low == high


def test_without_use_rating_no_output_depends_on_the_rating(summarize):
    assert (
        summarize(rate_all(1), use_rating=False)
        == summarize(rate_all(99), use_rating=False)
        == summarize(rate_all(None))
    )


def test_generate_ignores_the_rating_by_default(summarize):
    low, high = (summarize.model.generate(**summarize.processor(rate_all(rating))) for rating in (1, 5))
    assert torch.equal(low, high)


def test_each_prediction_says_whether_its_rating_was_used(summarize):
    predictions = summarize([{"text": "amp", "rating": 2}, {"text": "amp"}])
    assert [prediction["rating_used"] for prediction in predictions] == [True, False]


@pytest.mark.parametrize(
    ("recipe", "options", "message"),
    [
        ("bart-senti", {}, "rating_prompt=True, or else consensus=True"),
        ("bart-senti", {"consensus": True, "do_sample": True}, "rating_prompt=True, or else consensus=True"),
        ("bart", {"consensus": True}, "rating_task=True"),
    ],
)
def test_a_rating_that_could_change_nothing_is_not_used(bart, recipe, options, message):
    summarize = HHRRSPipeline(create_model(bart, recipe).eval(), max_length=5, **options)
    assert not summarize({"text": "amp", "rating": 2})[0]["rating_used"]
    with pytest.raises(UserInputError, match=f"use_rating=True needs a model with {message}"):
        summarize("amp", use_rating=True)


def test_alternatives_differ_in_their_words(summarize):
    predictions = summarize(generate_reviews(20), num_return_sequences=4, min_confidence=0)
    for summaries in ([prediction["summary"], *prediction["alternatives"]] for prediction in predictions):
        assert len(set(map(normalize_words, summaries))) == len(summaries) > 1


@pytest.mark.parametrize("options", [{}, {"consensus": False}, {"repetition_penalty": 1.3}])
def test_alternatives_come_with_their_scores_in_descending_order(summarize, options):
    for prediction in summarize(generate_reviews(6), num_return_sequences=3, min_confidence=0, **options):
        scores = [prediction["summary_score"], *prediction["alternative_scores"]]
        assert scores == sorted(scores, reverse=True) and len(set(scores)) == 3


def test_the_first_summary_does_not_depend_on_the_number_of_alternatives(summarize):
    one, four = (summarize(generate_reviews(12), num_return_sequences=count) for count in (1, 4))
    assert [row["summary"] for row in one] == [row["summary"] for row in four]


def test_sampled_alternatives_have_no_scores(summarize):
    (prediction,) = summarize("amp", do_sample=True, num_beams=1, num_return_sequences=2)
    assert (prediction["summary_score"], prediction["alternative_scores"]) == (None, [None])


def test_a_summary_does_not_depend_on_its_batch(summarize):
    batched, single = ([row["summary"] for row in summarize(generate_reviews(12), batch_size=size)] for size in (12, 1))
    assert batched == single


@pytest.fixture
def model_and_inputs(trained):
    model = HHRRSForConditionalGeneration.from_pretrained(trained)
    model.processor.history = ReviewTable(generate_reviews(60))
    return model, model.processor(generate_reviews(24))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"num_return_sequences": 2},
        {"forced_bos_token_id": None, "max_length": 5},
        {"early_stopping": False},
        {"eos_token_id": None, "max_length": 6},
    ],
)
def test_every_way_to_call_beam_search_gives_the_same_summaries(model_and_inputs, settings):
    model, inputs = model_and_inputs
    expected = model.generate(**inputs, **settings)
    assert torch.equal(model.generate(**inputs, **settings, use_cache=False), expected)
    bare = model.generate(**inputs, **settings, return_dict_in_generate=True)
    assert torch.equal(bare.sequences, expected) and bare.scores is None
    scored = model.generate(**inputs, **settings, return_dict_in_generate=True, output_scores=True)
    assert torch.equal(scored.sequences, expected)
    steps = model.compute_transition_scores(scored.sequences, scored.scores, scored.beam_indices)
    torch.testing.assert_close(steps.sum(1) / (scored.beam_indices >= 0).sum(1), scored.sequences_scores)


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.0, "temperature": 0.7, "logits_processor": LogitsProcessorList()},
        {"return_dict_in_generate": True, "output_logits": True, "use_cache": False},
        {"return_dict_in_generate": True, "output_attentions": True, "output_hidden_states": True},
    ],
)
def test_an_option_without_effect_on_the_search_changes_no_summary(model_and_inputs, options):
    model, inputs = model_and_inputs
    model.set_attn_implementation("eager")
    output = model.generate(**inputs, **options)
    assert torch.equal(getattr(output, "sequences", output), model.generate(**inputs))
    if options.get("output_attentions"):
        assert all([output.cross_attentions, output.decoder_hidden_states, output.encoder_hidden_states])
    if options.get("output_logits"):
        assert len(output.logits) >= output.sequences.shape[1] - 1


def test_consensus_is_an_argument_of_generate_and_of_the_pipeline(trained):
    model, plain_model = (
        HHRRSForConditionalGeneration.from_pretrained(trained, consensus=consensus) for consensus in (True, False)
    )
    reviews = generate_reviews(12)
    inputs = model.processor(reviews)
    assert torch.equal(model.generate(**inputs, consensus=False), plain_model.generate(**inputs))
    assert HHRRSPipeline(model)(reviews, consensus=False) == HHRRSPipeline(plain_model)(reviews)
    assert HHRRSPipeline(plain_model, consensus=True)(reviews) == HHRRSPipeline(model)(reviews)
    assert HHRRSPipeline(model)(reviews) != HHRRSPipeline(plain_model)(reviews)
