import pytest
import torch
from support.factories import generate_reviews
from transformers import GenerationConfig, GenerationMixin

from modeling_hhrrs import HHRRSForConditionalGeneration, HHRRSPipeline, ReviewTable
from modeling_hhrrs.beam_search import find_top_k
from modeling_hhrrs.encoder import ENCODER_INPUTS


@pytest.fixture
def model(trained):
    model = HHRRSForConditionalGeneration.from_pretrained(trained, consensus=False)
    model.processor.history = ReviewTable(generate_reviews(60))
    return model


def create_inputs(model, count=24):
    return {name: value for name, value in model.processor(generate_reviews(count)).items() if name in ENCODER_INPUTS}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_return_sequences": 3},
        {"num_beams": 1},
        {"num_beams": 1, "early_stopping": False, "min_new_tokens": 6},
        {"num_beams": 2, "early_stopping": False, "length_penalty": 2.0},
        {"num_beams": 7, "length_penalty": -1, "early_stopping": False},
        {"early_stopping": "never", "max_length": 9, "num_return_sequences": 4},
        {"forced_bos_token_id": None, "max_length": 5},
        {"forced_eos_token_id": None, "max_new_tokens": 3},
        {"max_length": 3},
        {"eos_token_id": [2]},
        {"min_length": 25, "no_repeat_ngram_size": 2},
        {"min_length": 12, "no_repeat_ngram_size": 1},
        {"min_length": 12, "no_repeat_ngram_size": 0},
        {"generation_config": GenerationConfig(num_beams=3, max_length=6)},
    ],
)
def test_the_static_search_gives_the_tokens_of_the_stock_one(model, options):
    inputs, stock_steps = create_inputs(model), []
    model.get_decoder().register_forward_hook(lambda *_: stock_steps.append(1))
    tokens = model.generate(**inputs, **options)
    assert not stock_steps
    assert torch.equal(tokens, GenerationMixin.generate(model, **inputs, **options))


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.3},
        {"eos_token_id": [2, 3]},
        {"max_length": 2},
        {"suppress_tokens": list(range(260, 300))},
    ],
)
def test_any_other_option_is_passed_to_the_stock_search(model, options):
    inputs = create_inputs(model, 6)
    assert torch.equal(model.generate(**inputs, **options), GenerationMixin.generate(model, **inputs, **options))


@pytest.mark.parametrize("size", [100, 4096, 50_265])
def test_the_blockwise_top_k_equals_torchs(size):
    values = torch.randperm(6 * size, generator=torch.Generator().manual_seed(0)).float().view(2, 3, size)
    values[0, 0, -3:] += 6 * size  # past the last full block
    values[0, 1, 70:80] += 6 * size  # all in one block
    torch.testing.assert_close(tuple(find_top_k(values, 8)), tuple(values.topk(8)))


@pytest.mark.parametrize("options", [{}, {"repetition_penalty": 1.3}])
def test_generate_leaves_the_encoder_outputs_unchanged(model, options):
    with torch.no_grad():
        encoded = model.get_encoder()(**create_inputs(model))
    expected = {name: value.clone() for name, value in encoded.items()}
    model.generate(encoder_outputs=encoded, **options)
    torch.testing.assert_close(dict(encoded), expected, rtol=0, atol=0)


def test_input_ids_may_be_positional(model):
    inputs = create_inputs(model, 3)
    expected = model.generate(**inputs)
    assert torch.equal(model.generate(inputs.pop("input_ids"), **inputs), expected)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_length", 100_000),
        ("max_new_tokens", 100_000),
        ("num_beams", 20_000),
        ("num_beams", 0),
        ("length_penalty", 1000),
        ("length_penalty", float("nan")),
    ],
)
def test_an_option_out_of_range_is_refused_by_name(model, cli, trained, data, name, value):
    with pytest.raises(ValueError, match=f"{name} must be between .* got {value}"):
        model.generate(**create_inputs(model, 1), **{name: value})
    if name != "max_new_tokens":
        assert f"{name} must be between" in cli("summarize", trained, data, f"--{name}", value, fails=True).err


def test_the_default_batch_shrinks_as_beams_and_length_grow(model):
    pipeline = HHRRSPipeline(model, device="cpu")
    assert pipeline.get_batch_size() == 32
    assert pipeline.get_batch_size(num_beams=128, max_length=128) == 2
    assert pipeline.get_batch_size(num_beams=128, batch_size=5) == 5
