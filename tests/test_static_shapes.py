"""The code that runs on a GPU, run on a CPU: no value is read on the host, and padding to buckets changes nothing."""

import pytest
import torch
from support.factories import BASELINE_RECIPES, create_randomized_model, generate_reviews
from support.model_outputs import compute_loss_and_gradients

from modeling_hhrrs import backbone, backbone_packing, beam_search, history_graph
from modeling_hhrrs.backbone_packing import plan_packing
from modeling_hhrrs.generation_options import get_search_settings, resolve_options

RECIPES = [None, "paper", "mixed-graph", "no-customer-history", "bart", *BASELINE_RECIPES]


def create_inputs(model):
    reviews = [*generate_reviews(9), {"text": "amp " * 60, "summary": "good amp " * 6}, {"text": "amp"}]
    return model.processor(reviews)


def get_default_settings(model):
    return get_search_settings(resolve_options(model, None, {}))


@pytest.fixture
def searching_model(bart):
    return create_randomized_model(bart)


def prefill_search(model, inputs):
    """Returns the leading arguments of `decode_one_token`, and the search's state."""
    encoded, settings = model(**inputs).encoder_outputs, get_default_settings(model)
    token_bias = encoded.last_hidden_state.new_zeros(len(encoded.memory_mask), model.config.vocab_size)
    search_inputs, cache_size = {**encoded, "token_bias": token_bias}, settings.get_cache_size(settings.step_count)
    return (model, settings), beam_search.prefill(model, settings, search_inputs, cache_size)


def move_to_meta(inputs):
    return {name: value.to("meta") if torch.is_tensor(value) else value for name, value in inputs.items()}


@pytest.fixture
def force_static_shapes(monkeypatch):
    def patch_modules():
        for module in backbone, history_graph, backbone_packing, beam_search:
            monkeypatch.setattr(module, "can_read_values", lambda tensor: False)

    return patch_modules


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("is_planned", [True, False])
def test_static_shapes_give_the_same_loss_and_gradients(bart, force_static_shapes, recipe, is_planned):
    model = create_randomized_model(bart, recipe)
    inputs = create_inputs(model)
    expected = compute_loss_and_gradients(model, inputs)
    force_static_shapes()
    actual = compute_loss_and_gradients(model, plan_packing(inputs, model.config) if is_planned else inputs)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("recipe", [None, "paper"])
def test_static_shapes_give_the_same_summaries(bart, force_static_shapes, recipe):
    model = create_randomized_model(bart, recipe)
    inputs = create_inputs(model)
    expected = model.generate(**inputs, num_return_sequences=2)
    force_static_shapes()
    assert torch.equal(model.generate(**plan_packing(inputs, model.config), num_return_sequences=2), expected)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("has_torch_scatter", [True, False])
def test_forward_and_backward_run_on_the_meta_device(bart, monkeypatch, recipe, has_torch_scatter):
    if not has_torch_scatter:
        monkeypatch.setattr(history_graph, "torch_scatter", None)
    model = create_randomized_model(bart, recipe)
    inputs = move_to_meta(plan_packing(create_inputs(model), model.config))
    model.train().to("meta")(**inputs, return_logits=False).loss.backward()
    assert model.get_decoder().layers[0].fc1.weight.grad.is_meta


@torch.no_grad()
def test_every_search_step_runs_on_the_meta_device(searching_model):
    inputs = move_to_meta(create_inputs(searching_model))
    arguments, state = prefill_search(searching_model.to("meta"), inputs)
    beam_search.decode_one_token(*arguments, state)
    assert all(tensor.is_meta and len(tensor) == 11 for tensor in state.get_results().values())


@pytest.mark.parametrize("recipe", [None, "paper"])
def test_the_loss_compiles_as_one_graph(bart, recipe):
    model = create_randomized_model(bart, recipe)
    inputs = plan_packing(create_inputs(model), model.config)
    expected = compute_loss_and_gradients(model, inputs)
    actual = compute_loss_and_gradients(torch.compile(model, fullgraph=True, backend="eager"), inputs)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)


@torch.no_grad()
def test_the_decoding_step_compiles_as_one_graph_for_all_steps(searching_model):
    torch.compiler.reset()
    inputs, compiled_graphs = create_inputs(searching_model), []

    def record_graph(graph, example_inputs):
        compiled_graphs.append(graph)
        return graph

    results = []
    compiled_step = torch.compile(beam_search.decode_one_token, fullgraph=True, backend=record_graph)
    for decode in compiled_step, beam_search.decode_one_token:
        arguments, state = prefill_search(searching_model, inputs)
        while not state.is_done.all():
            decode(*arguments, state)
        results.append(state.get_results())
    torch.testing.assert_close(*results)
    assert len(compiled_graphs) == 1
