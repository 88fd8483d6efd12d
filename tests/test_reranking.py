import pytest
import torch
from support.factories import create_model, create_trainer, generate_reviews
from transformers import LogitsProcessorList

from modeling_hhrrs import HHRRSConfig, HHRRSForConditionalGeneration, HHRRSPipeline, ReviewTable, UserInputError
from modeling_hhrrs.data.reading import read_table
from modeling_hhrrs.review_copies import normalize_words
from modeling_hhrrs.scoring import Candidates, rank_candidates
from modeling_hhrrs.scoring_consensus import (
    ConsensusScorer,
    SummaryFeatures,
    compute_features,
    compute_genericity,
    compute_penalties,
    compute_rating_targets,
    compute_utility,
    find_borrowed_names,
)
from modeling_hhrrs.training.fitting import fit_to_reviews


@pytest.mark.parametrize(
    ("summaries", "scores", "review", "expected"),
    [
        pytest.param([[12, 20], [12, 10]], [-1, -1.5], [], [1, 0], id="a probable word counts at any position"),
        pytest.param([[12, 20], [12, 10]], [-1, -3], [], [0, 1], id="the score counts"),
        pytest.param([[10, 20], [10, 21]], [-1, -1.1], [21], [1, 0], id="a word of the review counts"),
        pytest.param([[10, 10], [10]], [-1, -1], [], [1, 0], id="a word counts once"),
    ],
)
def test_consensus_order(summaries, scores, review, expected):
    candidates = Candidates(
        token_ids=torch.tensor([[[*summary, 2, 1][:3] for summary in summaries]]),
        log_probs=torch.tensor([scores], dtype=torch.float),
        prompt_length=0,
        step_token_ids=torch.tensor([[[10, 11, 12]]]),
        step_probs=torch.tensor([[[0.5, 0.3, 0.2]]]),
    )
    scorer = ConsensusScorer(HHRRSConfig(vocab_size=30), None)
    values = scorer.score(candidates, {"review_ids": torch.tensor([[0, *review, 2]])}).values
    assert rank_candidates(scorer, candidates, values)[0].tolist() == expected


def test_copy_weight_favours_the_word_that_customers_copy(bart):
    model = create_model(bart, "rouge")
    fit_to_reviews(
        model,
        read_table([{"text": f"poor good {index}", "summary": "good", "customer_id": index + 1} for index in range(5)]),
    )
    summaries, no_candidates = tokenize(model, ["poor", "good"]), torch.zeros(1, 1, 1)
    candidates = Candidates(summaries, torch.zeros(1, 2), 0, no_candidates.long(), no_candidates)
    context = create_context(model, text="poor good")
    features = compute_features(model.config, model.summary_statistics, context, candidates)
    assert features.expected_f1[0].tolist() == pytest.approx([2 * (0.1 + 1.5 * rate) / 6 for rate in (0.03, 0.53)])


@pytest.mark.parametrize(("weight", "expected"), [(0.01, [1, 0]), (0.005, [0, 1])])
def test_genericity_weight_scales_the_penalty(fitted_model, monkeypatch, weight, expected):
    monkeypatch.setattr(fitted_model.config, "genericity_weight", weight)
    features = SummaryFeatures(*torch.zeros(len(SummaryFeatures._fields), 1, 2))
    features = features._replace(expected_f1=torch.tensor([[0.27, 0.2]]), genericity=torch.tensor([[10.0, 0]]))
    assert compute_utility(fitted_model.config, features)[0].argsort(descending=True).tolist() == expected


@pytest.fixture(scope="module")
def fitted_model(bart):
    """An untrained model whose statistics know the name Zorba, and "good amp" as a frequent summary."""
    model = create_model(bart)
    extra = [
        {"customer_id": f"extra-{index}", "text": f"we saw Zorba {index}", "summary": "good amp", "rating": 4}
        for index in range(20)
    ]
    fit_to_reviews(model, read_table(generate_reviews(200) + extra))
    return model.eval()


def tokenize(model, summaries):
    return model.processor.tokenizer(summaries, padding=True, return_tensors="pt").input_ids[None]


def create_context(model, rating=3, text="amp", customer_summaries=(), product_summaries=()):
    review = {"text": text, "rating": rating}
    for name, summaries in ("customer_history", customer_summaries), ("product_history", product_summaries):
        review[name] = [{"text": f"{name} {index}", "summary": summary} for index, summary in enumerate(summaries)]
    inputs = model.processor(review)
    context = dict(model(**inputs).encoder_outputs)
    context["rating_targets"] = compute_rating_targets(model.config, context, inputs["rating_labels"])
    return context | {"borrowed_names": find_borrowed_names(model.summary_statistics, context)}


@pytest.mark.parametrize(("rating", "expected"), [(1, [False, True]), (5, [True, False])])
def test_only_a_summary_of_the_opposite_polarity_has_a_penalty(fitted_model, rating, expected):
    summaries = tokenize(fitted_model, ["awful", "superb"])
    penalties = compute_penalties(fitted_model.summary_statistics, create_context(fitted_model, rating), summaries)
    assert (penalties[0] > 0).tolist() == expected


def test_a_repeated_word_has_a_penalty(fitted_model):
    summaries = tokenize(fitted_model, ["superb amp", "superb amp amp"])
    penalties = compute_penalties(fitted_model.summary_statistics, create_context(fitted_model, 5), summaries)
    assert (penalties[0] > 0).tolist() == [False, True]


@pytest.mark.parametrize(
    ("review", "is_borrowed"),
    [
        pytest.param({"customer_summaries": ["Zorba again", "poor Zorba"]}, True, id="another product's"),
        pytest.param({"customer_summaries": ["Zorba"], "text": "with zorba"}, False, id="in the review"),
        pytest.param({"customer_summaries": ["Zorba"], "product_summaries": ["ZORBA!"]}, False, id="this product's"),
        pytest.param({"customer_summaries": ["Zorba"] * 3}, False, id="a signature"),
    ],
)
def test_a_borrowed_name_has_a_penalty(fitted_model, review, is_borrowed):
    context, summaries = create_context(fitted_model, 5, **review), tokenize(fitted_model, ["superb Zorba"])
    assert (compute_penalties(fitted_model.summary_statistics, context, summaries) > 5).item() == is_borrowed


def test_a_frequent_summary_is_more_generic_than_a_rare_one(fitted_model):
    summaries = tokenize(fitted_model, ["good amp", "good amp!", "amp case good"])
    frequent, punctuated, rare = compute_genericity(fitted_model.summary_statistics, {}, summaries)[0]
    assert frequent == punctuated > rare


def test_a_truncated_phrase_is_not_more_specific_than_the_complete_one(fitted_model):
    summaries = tokenize(fitted_model, ["good amp", "good amp case"])
    truncated, complete = compute_genericity(fitted_model.summary_statistics, {}, summaries)[0]
    assert truncated > complete


def test_a_customers_own_phrase_is_not_generic(fitted_model):
    context = create_context(fitted_model, customer_summaries=["poor case", "GOOD AMP!"])
    genericity = compute_genericity(
        fitted_model.summary_statistics, context, tokenize(fitted_model, ["good amp", "good"])
    )
    assert (genericity[0] > 0).tolist() == [False, True]


@pytest.fixture(scope="module")
def summarize(bart, tmp_path_factory):
    """A pipeline whose summaries begin with the sentiment word that suits the text, as the training summaries do."""
    model = create_model(bart, "bart-senti", consensus=True, summary_statistics=True)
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


@pytest.mark.parametrize("options", [{"num_beams": 1}, {"do_sample": True}])
def test_use_rating_is_refused_without_beam_search(summarize, options):
    assert not summarize({"text": "amp", "rating": 2}, **options)[0]["rating_used"]
    with pytest.raises(UserInputError, match="use_rating=True needs beam search"):
        summarize("amp", use_rating=True, **options)


def test_use_rating_is_refused_without_statistics(bart):
    with pytest.raises(UserInputError, match="use_rating=True needs a model with summary statistics"):
        HHRRSPipeline(create_model(bart))("amp", use_rating=True)


def test_alternatives_differ_in_their_words(summarize):
    for prediction in summarize(generate_reviews(20), num_return_sequences=4):
        assert len({normalize_words(summary) for summary in [prediction["summary"], *prediction["alternatives"]]}) == 4


@pytest.mark.parametrize("options", [{}, {"consensus": False}, {"repetition_penalty": 1.3}])
def test_alternatives_come_with_their_scores_in_descending_order(summarize, options):
    for prediction in summarize(generate_reviews(6), num_return_sequences=3, **options):
        scores = [prediction["summary_score"], *prediction["alternative_scores"]]
        assert scores == sorted(scores, reverse=True) and len(set(scores)) == 3


def test_sampled_alternatives_have_no_scores(summarize):
    (prediction,) = summarize("amp", do_sample=True, num_beams=1, num_return_sequences=2)
    assert (prediction["summary_score"], prediction["alternative_scores"]) == (None, [None])


def test_a_summary_does_not_depend_on_its_batch(summarize):
    batched, single = ([row["summary"] for row in summarize(generate_reviews(12), batch_size=size)] for size in (12, 1))
    assert batched == single


def test_statistics_follow_a_resized_vocabulary(trained, tmp_path):
    model = HHRRSForConditionalGeneration.from_pretrained(trained)
    model.resize_token_embeddings(500, mean_resizing=False)
    model.save_pretrained(tmp_path)
    assert HHRRSPipeline(HHRRSForConditionalGeneration.from_pretrained(tmp_path))("amp") == HHRRSPipeline(model)("amp")


@pytest.fixture(params=[True, False], ids=["statistics", "no statistics"])
def model_and_inputs(request, trained):
    """With and without statistics. Without, it reranks by consensus alone, as a model of format version 2 does."""
    model = HHRRSForConditionalGeneration.from_pretrained(trained)
    if not request.param:
        model.set_summary_statistics(None)
    model.processor.history = ReviewTable(generate_reviews(60))
    return model, model.processor(generate_reviews(24))


@pytest.mark.parametrize("model_and_inputs", [False], indirect=True)
def test_consensus_only_reorders_the_beams(model_and_inputs):
    model, inputs = model_and_inputs
    reordered = model.generate(**inputs, num_return_sequences=4).unflatten(0, (-1, 4)).tolist()
    model.config.consensus = False
    plain = model.generate(**inputs, num_return_sequences=4).unflatten(0, (-1, 4)).tolist()
    assert reordered != plain and [sorted(beams) for beams in reordered] == [sorted(beams) for beams in plain]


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


def test_an_anagram_of_a_borrowed_name_has_no_penalty(fitted_model):
    context = create_context(fitted_model, 5, customer_summaries=["Zorba again"])
    summaries = tokenize(fitted_model, ["superb Zorba", "superb Zabor"])
    assert (compute_penalties(fitted_model.summary_statistics, context, summaries)[0] > 5).tolist() == [True, False]


def test_summaries_are_duplicates_only_if_their_letters_have_the_same_order(fitted_model):
    summaries = tokenize(fitted_model, ["good, not poor", "GOOD not Poor!", "poor, not good"])
    original, respelt, reordered = fitted_model.summary_statistics.compute_text_hashes(summaries)[0].tolist()
    assert original == respelt != reordered
