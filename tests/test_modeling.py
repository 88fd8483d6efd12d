import copy
import pickle

import pytest
import torch
from support.factories import BASELINE_RECIPES, ROOT, create_model, create_randomized_model, generate_reviews
from support.model_outputs import (
    DECODER_INPUT_IDS,
    compute_logits,
    compute_loss_and_gradients,
    concatenate_logits,
    generate_unlabelled_reviews,
)
from transformers import AutoModel, BartForConditionalGeneration

from modeling_hhrrs import HHRRSForConditionalGeneration, ReviewTable, UserInputError
from modeling_hhrrs.reviews import compute_digest

ABLATIONS = sorted(path.stem for path in (ROOT / "configuration/ablations").iterdir())
RECIPES = [None, "paper", "bart", "bart-senti", *BASELINE_RECIPES, *ABLATIONS]


@pytest.mark.parametrize("recipe", RECIPES)
def test_an_untrained_model_gives_barts_logits(bart, recipe):
    torch.use_deterministic_algorithms(True)  # turns uninitialised memory into NaN
    try:
        model = create_model(bart, recipe, customer_summaries=0).eval()
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())
    model.processor.history = ReviewTable(generate_reviews(60))
    inputs = model.processor(generate_reviews(5))
    backbone = BartForConditionalGeneration.from_pretrained(bart)
    expected = backbone(inputs["input_ids"], inputs["attention_mask"], labels=inputs["labels"]).logits
    torch.testing.assert_close(model(**inputs).logits, expected)


@pytest.mark.parametrize("recipe", [None, "paper", "mixed-graph", *BASELINE_RECIPES])
def test_a_prediction_depends_on_neither_padding_nor_other_rows(bart, recipe):
    model = create_randomized_model(bart, recipe)
    reviews = [*generate_unlabelled_reviews(6), {"text": "cable"}]
    expected = torch.cat([compute_logits(model, [review]) for review in reviews])
    torch.testing.assert_close(compute_logits(model, reviews), expected, atol=1e-4, rtol=1e-4)


def test_a_prediction_does_not_depend_on_the_reviews_own_summary_or_rating(bart):
    model = create_randomized_model(bart)  # its table holds these same reviews
    relabelled = [review | {"summary": "other words", "rating": 1} for review in generate_reviews(6)]
    expected = compute_logits(model, generate_unlabelled_reviews(6))
    assert torch.equal(compute_logits(model, generate_reviews(6)), expected)
    assert torch.equal(compute_logits(model, relabelled), expected)


@pytest.mark.parametrize("recipe", [None, "memattr"])
def test_unknown_ids_give_the_prediction_without_history(bart, recipe):
    model = create_randomized_model(bart, recipe)
    expected = compute_logits(model, [{"text": "good amp"}])
    assert expected.isfinite().all()
    actual = compute_logits(model, [{"text": "good amp", "customer_id": "new", "product_id": "new"}])
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("recipe", [None, "memattr"])
def test_plain_tokenizer_output_gives_the_prediction_without_history(bart, recipe):
    model = create_randomized_model(bart, recipe)
    inputs = model.processor.tokenizer(["good amp"], return_tensors="pt")
    actual = concatenate_logits(model(**inputs, decoder_input_ids=DECODER_INPUT_IDS))
    torch.testing.assert_close(actual, compute_logits(model, [{"text": "good amp"}]))


@pytest.mark.parametrize(
    ("recipe", "entity_type", "field", "has_effect"),
    [
        ("paper", "customer", "text", True),
        ("paper", "product", "text", True),
        ("paper", "customer", "rating", True),
        ("paper", "customer", "summary", False),
        (None, "customer", "summary", True),
        ("no-customer-history", "customer", "text", False),
        ("no-product-history", "product", "text", False),
        ("no-rating-embedding", "customer", "rating", False),
        ("bart-senti", "customer", "summary", False),
        ("memattr", "customer", "summary", True),
        ("memattr", "product", "summary", True),
        ("memattr", "customer", "rating", False),
    ],
)
def test_a_history_field_affects_the_output_unless_it_is_disabled(bart, recipe, entity_type, field, has_effect):
    model = create_randomized_model(bart, recipe)
    original = {"text": "poor case", "summary": "poor", "rating": 2}
    changed = original | {field: 5 if field == "rating" else "superb pedal"}
    original_logits = compute_logits(model, [{"text": "amp", f"{entity_type}_history": [original]}])
    changed_logits = compute_logits(model, [{"text": "amp", f"{entity_type}_history": [changed]}])
    assert torch.allclose(original_logits, changed_logits, atol=1e-5) != has_effect


@pytest.mark.parametrize(
    "options", [{"num_beams": 1}, {"num_beams": 3, "num_return_sequences": 2}, {"num_beams": 1, "do_sample": True}]
)
def test_the_cache_does_not_change_the_generated_tokens(bart, options):
    model = create_randomized_model(bart)
    inputs = model.processor(generate_reviews(4))
    outputs = []
    for use_cache in True, False:
        torch.manual_seed(0)
        outputs.append(model.generate(**inputs, **options, use_cache=use_cache, max_length=10))
    assert torch.equal(*outputs)


@pytest.mark.parametrize("use_cache", [True, False])
def test_generation_encodes_each_review_once(bart, use_cache):
    model = create_randomized_model(bart)
    encoded_rows = []
    model.get_encoder().graphs.register_forward_hook(lambda module, args, output: encoded_rows.extend(output.nodes))
    model.generate(**model.processor(generate_reviews(4)), use_cache=use_cache, max_length=10, consensus=False)
    assert len(encoded_rows) == 4


@pytest.mark.parametrize("recipe", [None, "paper", *BASELINE_RECIPES])
def test_skipping_padding_and_logits_changes_neither_loss_nor_gradients(bart, recipe):
    model = create_randomized_model(bart, recipe)
    inputs = model.processor([*generate_reviews(5), {"text": "amp " * 60, "summary": "good amp " * 6}, {"text": "amp"}])
    inputs["labels"][0, :2] = -100
    expected = compute_loss_and_gradients(model, inputs, return_logits=True)
    actual = compute_loss_and_gradients(model, inputs, return_logits=False)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("recipe", [None, "paper", *BASELINE_RECIPES])
def test_bf16_runs_as_weights_and_as_autocast(bart, recipe):
    model = create_randomized_model(bart, recipe)
    inputs = model.processor(generate_reviews(3))
    expected = model(**inputs).loss
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(**inputs, return_logits=False).loss
    loss.backward()
    torch.testing.assert_close([loss, model.bfloat16()(**inputs).loss], [expected] * 2, rtol=0.05, atol=0)
    assert len(model.generate(**inputs, max_length=6)) == 3


def test_a_saved_model_reloads_with_every_weight_and_can_be_pickled(bart, tmp_path):
    model = create_randomized_model(bart)
    model.save_pretrained(tmp_path)
    loaded = AutoModel.from_pretrained(tmp_path)
    assert type(loaded) is HHRRSForConditionalGeneration and loaded.processor.history is None
    for other in loaded, pickle.loads(pickle.dumps(loaded)), copy.deepcopy(loaded):
        torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_add_ids_appends_a_row_for_each_repeated_id(bart):
    model = create_randomized_model(bart)
    table = model.get_encoder().graphs.ids["customer"]
    old_weight = table.weight.clone()
    model.add_ids([{"customer_id": "seen once"}, {"customer_id": 123}, {"customer_id": "123"}])
    assert len(table.weight) == model.config.num_customers + 1 == len(old_weight) + 1
    assert torch.equal(table.weight[:-1], old_weight)
    rows = table.lookup(torch.tensor([compute_digest("123"), compute_digest("seen once")]))
    assert rows.tolist() == [len(old_weight), 0]


def test_add_ids_changes_no_prediction(bart):
    model = create_randomized_model(bart)
    new_reviews = generate_reviews(40, seed=1)
    model.processor.history = ReviewTable(generate_reviews(60) + new_reviews)
    reviews = generate_unlabelled_reviews(9) + new_reviews[:9]
    expected = compute_logits(model, reviews)
    model.add_ids(new_reviews)
    assert torch.equal(compute_logits(model, reviews), expected)


def test_balanced_ratings_divide_by_the_prior_and_exclude_unseen_ratings(bart):
    model = create_model(bart)
    model.config.rating_prior = [0.0, 0.05, 0.05, 0.2, 0.7]
    logits = torch.tensor([[0.01, 0.2, 0.09, 0.2, 0.5]]).log()
    assert (model.predict_ratings(logits), model.predict_ratings(logits, balance_ratings=True)) == (5, 2)


def test_a_misspelt_input_is_refused(bart):
    model = create_model(bart)
    with pytest.raises(TypeError, match="history_rating"):
        model(**model.processor("amp"), history_rating=torch.zeros(1))


@pytest.mark.parametrize("missing_name", ["input_ids", "history_ratings"])
def test_a_missing_input_is_refused_by_name(bart, missing_name):
    model = create_model(bart)
    inputs = model.processor("amp")
    del inputs[missing_name]
    with pytest.raises(UserInputError, match=missing_name):
        model(**inputs)


def replicate_on_cpu(module):
    """A replica as `DataParallel` makes it: its weights are plain attributes, and it has no parameters."""
    replica = module._replicate_for_data_parallel()
    for name, parameter in module._parameters.items():
        setattr(replica, name, None if parameter is None else parameter.clone())
    for name, child in module._modules.items():
        replica._modules[name] = None if child is None else replicate_on_cpu(child)
    return replica


@pytest.mark.parametrize("recipe", [None, "paper", "dualview", "hssc", "memattr"])
@pytest.mark.parametrize("output_hidden_states", [False, True])
def test_a_data_parallel_replica_gives_the_models_loss(bart, recipe, output_hidden_states):
    model = create_randomized_model(bart, recipe)
    inputs = {**model.processor(generate_reviews(4)), "output_hidden_states": output_hidden_states}
    torch.testing.assert_close(replicate_on_cpu(model)(**inputs).loss, model(**inputs).loss)
