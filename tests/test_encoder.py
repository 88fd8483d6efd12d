import pytest
import torch
from support.factories import create_randomized_model
from support.model_outputs import compute_logits

from modeling_hhrrs import UserInputError


def create_review(*earlier_summaries):
    history = [{"text": f"{index}", "summary": summary} for index, summary in enumerate(earlier_summaries)]
    return {"text": "good amp", "customer_history": history}


def record_token_counts(module):
    """A list that gets the number of packed tokens of each later call of `module`."""
    token_counts = []
    module.register_forward_hook(lambda module, args, output: token_counts.append(len(output)))
    return token_counts


def compute_logits_from_embeddings(model, review):
    inputs = dict(model.processor(review))
    return model(inputs_embeds=model.get_input_embeddings()(inputs.pop("input_ids")), **inputs).logits


@pytest.fixture
def mixed_length_reviews():
    texts = ["amp " * length for length in (3, 100, 4, 40, 5, 6, 41, *range(7, 24))]
    return [{"text": text, "product_history": [text + "case"]} for text in texts]


def test_grouping_by_length_changes_no_output(bart, mixed_length_reviews):
    model = create_randomized_model(bart, "paper")
    expected = torch.cat([compute_logits(model, [review]) for review in mixed_length_reviews])
    torch.testing.assert_close(compute_logits(model, mixed_length_reviews), expected, atol=1e-4, rtol=1e-4)


def test_the_layers_skip_padding_tokens(bart, mixed_length_reviews):
    model = create_randomized_model(bart, "paper")
    inputs = model.processor(mixed_length_reviews)
    token_counts = record_token_counts(model.get_encoder().layers[0])
    model(**inputs)
    history_token_count = (inputs.history_input_ids != model.config.pad_token_id).sum() + 1  # and the empty text
    assert sum(token_counts) <= 1.03 * (inputs.attention_mask.sum() + history_token_count)


def test_each_distinct_history_text_is_encoded_once(bart):
    model = create_randomized_model(bart, history_encoder_layers=1)
    token_counts = record_token_counts(model.get_encoder().layers[0])
    history = [{"text": text} for text in ("amp", "case", "pick")]
    inputs = model.processor([{"text": "cable", "customer_history": history, "product_history": history}] * 5)
    model(**inputs)
    history_token_count = (inputs.history_input_ids[0, 0] != model.config.pad_token_id).sum()
    assert sum(token_counts) == inputs.attention_mask.sum() + history_token_count


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("second_text", ["case pick", "case pick strap"])
def test_first_token_pooling_computes_only_that_token_in_the_last_layer(bart, attention, second_text):
    model = create_randomized_model(bart, "paper")
    model.set_attn_implementation(attention)
    encoder = model.get_encoder()
    token_counts = record_token_counts(encoder.layers[-1].fc1)
    inputs = model.processor(["amp cable", second_text])
    actual = encoder.encode_texts(inputs.input_ids)
    assert sum(token_counts) == len(actual)
    expected = encoder(inputs.input_ids, inputs.attention_mask).last_hidden_state[:, 0]
    torch.testing.assert_close(actual, expected)
    parameters = list(encoder.layers.parameters())
    torch.testing.assert_close(
        torch.autograd.grad(actual[:, 0].sum(), parameters), torch.autograd.grad(expected[:, 0].sum(), parameters)
    )


@pytest.mark.parametrize(
    ("long_history_size", "expected"),
    [(16, "<s>fine</s><s>fine</s><s> case</s>"), (0, "<s>fine</s><s>fine</s><s></s>")],
)
def test_the_memory_mask_keeps_only_the_summary_tokens_that_a_customer_repeats(bart, long_history_size, expected):
    model = create_randomized_model(bart, long_history_size=long_history_size)
    inputs = model.processor([create_review("good case", "poor case", "fine tuner", "fine strap"), "amp " * 40])
    memory_mask = model(**inputs).encoder_outputs.memory_mask
    assert model.processor.decode(inputs["input_ids"][0, memory_mask[0]]) == "<s>good amp</s>" + expected


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("isolated_review", [True, False])
def test_earlier_summaries_do_not_change_an_isolated_reviews_states(bart, attention, isolated_review):
    model = create_randomized_model(bart, isolated_review=isolated_review)
    model.set_attn_implementation(attention)
    inputs = model.processor([create_review(), create_review("awful tuner", "poor case")])
    for output_hidden_states in False, True:
        states = model(**inputs, output_hidden_states=output_hidden_states).encoder_last_hidden_state
        without_summaries, with_summaries = states[:, inputs["review_mask"][0].bool()]
        assert torch.allclose(without_summaries, with_summaries, atol=1e-5) == isolated_review


def test_a_model_without_the_customer_graph_ignores_the_customers_summaries(bart):
    model = create_randomized_model(bart, customer_graph=False)
    model.processor.customer_summaries = 3
    expected = compute_logits(model, [create_review()])
    torch.testing.assert_close(compute_logits(model, [create_review("poor case", "poor case")]), expected)


def test_inputs_embeds_give_the_logits_of_input_ids(bart):
    model = create_randomized_model(bart)
    expected = model(**model.processor("good amp")).logits
    torch.testing.assert_close(compute_logits_from_embeddings(model, "good amp"), expected)


def test_inputs_embeds_with_earlier_summaries_are_refused(bart):
    with pytest.raises(UserInputError, match="needs input_ids"):
        compute_logits_from_embeddings(create_randomized_model(bart), create_review("poor case"))
