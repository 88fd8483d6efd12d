"""The capture and replay logic on a CPU, with a mock of CUDA graphs. tests/test_gpu.py has the real ones."""

from contextlib import contextmanager, nullcontext
from unittest.mock import Mock

import pytest
import torch
from support.factories import assert_same_weights, create_model, create_trainer, generate_reviews
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import TrainerCallback

from modeling_hhrrs import (
    HHRRSForConditionalGeneration,
    HHRRSPipeline,
    ReviewTable,
    backbone,
    backbone_cuda_graphs,
    backbone_packing,
    history_graph,
)
from modeling_hhrrs.training import graphed_step

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the real graphs are tested instead")

REVIEWS = [
    review | {"text": review["text"] + " amp" * (index % 3 * 20)} for index, review in enumerate(generate_reviews(24))
]


class MockGraph(TorchDispatchMode):
    """Records each operator with its tensors, and replays it on those same tensors, without the Python around it."""

    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert "_local_scalar_dense" not in str(operator) and "nonzero" not in str(operator), "a read on the host"
        if operator._schema.is_mutable and torch.Tag.inplace_view not in operator.tags:
            self.overwritten += [(tensor, tensor.clone()) for tensor in tree_leaves(args[0])]
        output = operator(*args, **kwargs or {})
        if not operator.is_view and "_unsafe_view" not in str(operator):
            self.calls.append((operator, args, kwargs or {}, output))
        return output

    @torch.no_grad()
    def replay(self):
        for operator, args, kwargs, output in self.calls:
            for recorded, new in zip(tree_leaves(output), tree_leaves(operator(*args, **kwargs)), strict=True):
                if torch.is_tensor(recorded) and recorded is not new:
                    recorded.data.copy_(new)


@contextmanager
def capture(graph, *args, **kwargs):
    with graph:
        yield
    # A real capture runs nothing, so gradients are restored. The search's state must stay valid for the next capture.
    if torch.is_grad_enabled():
        for tensor, value in reversed(graph.overwritten):
            tensor.data.copy_(value)


@pytest.fixture(autouse=True)
def mock_cuda(monkeypatch):
    mocks = {"CUDAGraph": MockGraph, "graph": capture, "device": nullcontext, "is_current_stream_capturing": bool}
    for name, mock in (mocks | dict.fromkeys(("graph_pool_handle", "Stream", "Event", "current_stream"), Mock)).items():
        monkeypatch.setattr(torch.cuda, name, mock)
    for module in backbone_cuda_graphs, graphed_step:
        monkeypatch.setattr(module, "is_on_gpu", lambda model: True)
    for module in backbone, history_graph, backbone_packing:
        monkeypatch.setattr(module, "can_read_values", lambda tensor: False)
    monkeypatch.setattr("modeling_hhrrs.beam_search.can_read_values", lambda tensor: False)


@pytest.fixture
def model(trained):
    return HHRRSForConditionalGeneration.from_pretrained(trained)


def summarize(model, use_cuda_graphs):
    model.use_cuda_graphs = use_cuda_graphs
    pipeline = HHRRSPipeline(model, ReviewTable(generate_reviews(60)), batch_size=5, max_length=8)
    return [(prediction["summary"], prediction["rating"]) for prediction in pipeline(REVIEWS)]


def test_replayed_graphs_give_the_same_summaries(model):
    assert summarize(model, True) == summarize(model, False)
    assert len(model.graph_cache) > 2


@pytest.mark.parametrize("change", ["weights", "addresses", "config", "hook"])
def test_a_change_to_the_model_shows_after_capture(model, change):
    before = summarize(model, True)
    shift = 5.0 * (torch.arange(model.config.vocab_size) % 2)
    if change == "weights":
        model.final_logits_bias += shift
    elif change == "addresses":
        model.final_logits_bias = model.final_logits_bias + shift
    elif change == "config":
        model.config.mean_pooling = False
    else:
        model.lm_head.register_forward_hook(lambda module, args, output: output + shift)
    assert summarize(model, True) == summarize(model, False) != before


@pytest.mark.parametrize("accumulation_steps", [1, 2])
def test_replayed_training_steps_give_the_same_weights_and_logs(bart, tmp_path, accumulation_steps):
    models, losses = [create_model(bart, contrastive_dropout=0) for _ in range(2)], []
    arguments = {"optim": "sgd", "learning_rate": 0.05, "per_device_train_batch_size": 4, "logging_steps": 2}
    arguments["gradient_accumulation_steps"] = accumulation_steps
    graph_counts = []

    class CountGraphs(TrainerCallback):
        def on_train_end(self, *args, **kwargs):
            graph_counts.append(trainer.graphed_step and len(trainer.graphed_step.graphs))

    for model, is_graphed in zip(models, (True, False), strict=True):
        trainer = create_trainer(model, tmp_path / str(is_graphed), REVIEWS, cuda_graphs=is_graphed, **arguments)
        trainer.data_collator.config = model.config
        trainer.add_callback(CountGraphs)
        trainer.train()
        losses.append([entry["generation_loss"] for entry in trainer.state.log_history if "loss" in entry])
    assert graph_counts[0] > 0 and graph_counts[1] is None
    assert losses[0] == pytest.approx(losses[1])
    assert_same_weights(*models, 1e-5)


@pytest.mark.parametrize("conflict", ["gradient_checkpointing", "hooks"])
def test_training_refuses_graphs_where_a_replay_would_skip_python_code(bart, tmp_path, conflict):
    model = create_model(bart)
    if conflict == "hooks":
        model.lm_head.register_forward_hook(lambda *_: None)
    trainer = create_trainer(model, tmp_path, cuda_graphs=True, gradient_checkpointing=conflict != "hooks")
    with pytest.raises(ValueError, match=f"cuda_graphs=True cannot be combined with .*{conflict}"):
        trainer.train()


def test_a_failed_capture_leaves_no_cast_in_the_autocast_cache():
    layer, graphs = torch.nn.Linear(2, 2), backbone_cuda_graphs.GraphCache()
    graphs._stream, inputs = None, torch.ones(1, 2)

    def run_out_of_memory():
        layer(inputs)
        raise torch.OutOfMemoryError

    with torch.autocast("cpu"):
        with pytest.raises(torch.OutOfMemoryError):
            graphs.capture(run_out_of_memory)
        for parameter in layer.parameters():  # a cached cast would now differ, as one that a real capture never ran
            parameter.data.zero_()
        assert not layer(inputs).any()
