import importlib.util
import os
import sys

import pytest
import torch
from torch_geometric.nn import RGCNConv

from modeling_hhrrs import HHRRSConfig, history_graph
from modeling_hhrrs.history_graph import GraphNodes, apply_edge_types, build_adjacency, build_edge_list


@pytest.fixture(params=["torch-scatter", "torch"])
def scatter_backend(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setattr(history_graph, "torch_scatter", None)
    elif history_graph.torch_scatter is None:
        if os.environ.get("CI"):
            pytest.fail("torch-scatter is not installed")
        pytest.skip("torch-scatter is not installed")


def test_layer_matches_a_worked_example(scatter_backend):
    # In time 0 - 1 - 2; 0 and 2 have the same rating; 3 is isolated.
    edge_index = torch.tensor([[0, 1, 1, 2, 0, 2], [1, 0, 2, 1, 2, 0]])
    edge_type = torch.tensor([0, 0, 0, 0, 1, 1])
    layer = history_graph.RGCNLayer(1, 2)
    layer.load_state_dict(
        {
            "root.weight": torch.tensor([[2.0]]),
            "root.bias": torch.tensor([1.0]),
            "relations.weight": torch.tensor([[10.0, 100.0]]),
        }
    )
    nodes = torch.tensor([[1.0], [2.0], [4.0], [-8.0]], requires_grad=True)
    output = layer(nodes, edge_index, edge_type)
    assert output.flatten().tolist() == [3 + 20 + 400, 5 + 10 * (1 + 4) / 2, 9 + 20 + 100, 0]
    output.sum().backward()
    assert nodes.grad.flatten().tolist() == [2 + 5 + 100, 2 + 10 + 10, 2 + 5 + 100, 0]


def test_layer_matches_pytorch_geometric_in_values_and_gradients(scatter_backend):
    torch.manual_seed(0)
    layer, reference = history_graph.RGCNLayer(6, 2), RGCNConv(6, 6, 2)
    with torch.no_grad():
        reference.root.copy_(layer.root.weight.T)
        reference.bias.copy_(layer.root.bias.normal_())
        reference.weight.copy_(layer.relations.weight.T.reshape(2, 6, 6))
    nodes = torch.randn(12, 6, requires_grad=True)
    edge_index, edge_type = torch.randint(10, (2, 30)), torch.randint(2, (30,))
    actual, expected = layer(nodes, edge_index, edge_type), reference(nodes, edge_index, edge_type).relu()
    torch.testing.assert_close(actual, expected)
    node_gradient, weight_gradient = torch.autograd.grad(actual.square().sum(), [nodes, layer.relations.weight])
    expected_gradients = torch.autograd.grad(expected.square().sum(), [nodes, reference.weight])
    actual_gradients = (node_gradient, weight_gradient.T.reshape(2, 6, 6))
    torch.testing.assert_close(actual_gradients, expected_gradients, atol=1e-4, rtol=1e-4)


def test_a_graph_without_edges_uses_the_root_weight_alone(scatter_backend):
    layer, nodes = history_graph.RGCNLayer(4, 2), torch.randn(3, 4)
    output = layer(nodes, torch.zeros(2, 0, dtype=torch.long), torch.zeros(0, dtype=torch.long))
    torch.testing.assert_close(output, layer.root(nodes).relu())


def test_edges_link_neighbours_in_time_and_equal_ratings_within_each_graph():
    order = torch.tensor([[5, 0, 2, 0], [0, 1, 0, 0]])
    ratings = torch.tensor([[4, 4, 2, 4], [0, 0, 0, 0]])  # unrated reviews do not have equal ratings
    mask = torch.tensor([[1, 1, 1, 0], [1, 1, 0, 0]]).bool()
    matrices = build_adjacency(HHRRSConfig(), order, ratings, mask)
    edge_index, edge_type = build_edge_list(torch.stack(list(matrices.values())))
    edges = set(zip(edge_type.tolist(), *edge_index.tolist(), strict=True))
    assert edges == {(0, 1, 2), (0, 2, 1), (0, 2, 0), (0, 0, 2), (0, 4, 5), (0, 5, 4), (1, 0, 1), (1, 1, 0)}


@pytest.fixture
def nodes():
    mask = torch.tensor([True, True, False])
    return GraphNodes(text_vectors=torch.zeros(3, 4), ratings=torch.ones(3), order=torch.arange(3), mask=mask)


def test_an_edge_type_gets_no_self_loop_and_no_edge_at_padding(nodes):
    matrices = apply_edge_types({"all": lambda nodes: torch.ones(3, 3, dtype=torch.bool)}, nodes)
    assert matrices["all"].nonzero().tolist() == [[0, 1], [1, 0]]


@pytest.mark.parametrize("matrix", [torch.ones(3, dtype=torch.bool), torch.ones(3, 3)])
def test_an_edge_type_of_the_wrong_shape_or_dtype_is_refused_by_name(nodes, matrix):
    with pytest.raises(ValueError, match=r"'wrong' must return a torch.bool tensor of shape \(3, 3\)"):
        apply_edge_types({"wrong": lambda nodes: matrix}, nodes)


@pytest.mark.parametrize("error", ["ImportError", "OSError", "RuntimeError"])
def test_a_torch_scatter_that_fails_on_import_is_replaced_by_torchs_scatter(tmp_path, monkeypatch, error):
    (tmp_path / "torch_scatter.py").write_text(f"raise {error}('built for another version')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torch_scatter", raising=False)
    module = importlib.util.module_from_spec(history_graph.__spec__)
    history_graph.__spec__.loader.exec_module(module)
    assert module.torch_scatter is None
    assert module.scatter_mean(torch.tensor([[1.0], [3.0]]), torch.tensor([1, 1]), 2).tolist() == [[0.0], [2.0]]
