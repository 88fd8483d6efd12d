"""The paper's history reader: the review graphs, their edges and their RGCN."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import initialization as init

from .backbone_packing import can_read_values
from .configuration_hhrrs import HHRRSConfig
from .history_readers import EncodedHistories, HistoryInputs, HistoryReader
from .id_embeddings import create_id_tables
from .layers import Dense, NewLayer

try:
    import torch_scatter
except (ImportError, OSError, RuntimeError):  # the last two: it was built for another torch or another CUDA
    torch_scatter = None


def scatter_mean(values: Tensor, index: Tensor, size: int) -> Tensor:
    """Averages the rows of `values` that have the same `index` into `size` rows. A row without any is zero."""
    if torch_scatter is not None:
        # Its `scatter_mean` clamps the counts by boolean indexing, which reads them on the host.
        sums = torch_scatter.scatter_sum(values, index, dim=0, dim_size=size)
        counts = torch_scatter.scatter_sum(torch.ones_like(index), index, dim=0, dim_size=size)
        return sums / counts.clamp(min=1)[:, None]
    zeros = values.new_zeros(size, values.shape[1])
    return zeros.scatter_reduce(0, index[:, None].expand_as(values), values, "mean", include_self=False)


class RGCNLayer(nn.Module):
    """The layer of Schlichtkrull et al., "Modeling Relational Data with Graph Convolutional Networks" (2018).

    h_i' = relu(W_0 h_i + b + sum over relations q of the mean over q-neighbours j of W_q h_j)
    """

    def __init__(self, size: int, num_relations: int) -> None:
        super().__init__()
        self.num_relations = num_relations
        self.root = Dense(size, size)
        # All W_q concatenated: the mean commutes with W_q, so one matrix multiplication serves all relations.
        self.relations = Dense(num_relations * size, size, bias=False)

    def forward(
        self,
        nodes: Tensor,  # (nodes, hidden)
        edge_index: Tensor,  # (2, edges): source, target
        edge_type: Tensor,  # (edges,)
    ) -> Tensor:
        source, target = edge_index
        segment_ids = target * self.num_relations + edge_type
        means = scatter_mean(nodes.index_select(0, source), segment_ids, len(nodes) * self.num_relations)
        return (self.root(nodes) + self.relations(means.view(len(nodes), -1))).relu()


@dataclass(frozen=True)
class GraphNodes:
    """What an edge type is computed from. In the model, the leading dimensions are (batch, graphs).

    Args:
        text_vectors: (..., nodes, hidden), the layer-normalised vector of each node's text.
        ratings: (..., nodes), 0 where unrated.
        order: (..., nodes), each node's rank in time among both histories.
        mask: (..., nodes), False for padding.
    """

    text_vectors: Tensor
    ratings: Tensor
    order: Tensor
    mask: Tensor


# Gives a boolean matrix (..., nodes, nodes) whose entry [i, j] is set where node i sends a message to node j.
EdgeFunction = Callable[[GraphNodes], Tensor]


def link_adjacent_times(nodes: GraphNodes) -> Tensor:
    """Links each node with its predecessor and its successor in time."""
    is_later = nodes.order[..., :, None] > nodes.order[..., None, :]
    rank = (is_later & nodes.mask[..., None, :]).sum(-1)
    return (rank[..., :, None] - rank[..., None, :]).abs() == 1


def link_equal_ratings(nodes: GraphNodes) -> Tensor:
    """Links the rated nodes that have the same rating."""
    return (nodes.ratings[..., :, None] == nodes.ratings[..., None, :]) & (nodes.ratings[..., None] > 0)


def get_builtin_edge_types(config: HHRRSConfig) -> dict[str, EdgeFunction]:
    edge_types: dict[str, EdgeFunction] = {}
    if config.time_edges:
        edge_types["time"] = link_adjacent_times
    if config.rating_edges:
        edge_types["rating"] = link_equal_ratings
    return edge_types


def apply_edge_types(edge_types: Mapping[str, EdgeFunction], nodes: GraphNodes) -> dict[str, Tensor]:
    """Computes each edge type's adjacency matrix (..., nodes, nodes), without self-loops or edges at padding."""
    is_self_loop = torch.eye(nodes.mask.shape[-1], dtype=torch.bool, device=nodes.mask.device)
    is_allowed = nodes.mask[..., :, None] & nodes.mask[..., None, :] & ~is_self_loop
    matrices = {}
    for name, function in edge_types.items():
        matrix = function(nodes)
        if matrix.dtype != torch.bool or matrix.shape != is_allowed.shape:
            raise ValueError(
                f"The edge type {name!r} must return a torch.bool tensor of shape {tuple(is_allowed.shape)}, "
                f"got {matrix.dtype} of shape {tuple(matrix.shape)}."
            )
        matrices[name] = matrix & is_allowed
    return matrices


def build_adjacency(config: HHRRSConfig, order: Tensor, ratings: Tensor, mask: Tensor) -> dict[str, Tensor]:
    """Builds the matrices of the built-in edge types, which read no text. The arguments are as in `GraphNodes`."""
    nodes = GraphNodes(text_vectors=torch.empty(*mask.shape, 0), ratings=ratings, order=order, mask=mask)
    return apply_edge_types(get_builtin_edge_types(config), nodes)


def build_edge_list(adjacency: Tensor) -> tuple[Tensor, Tensor]:
    """Builds `edge_index` and `edge_type` of `adjacency` (relations, batch, nodes, nodes), taken as one graph.

    Where the list's length must be static, it has every pair of nodes. Those with no edge lead to a dummy node, which
    follows the last graph's nodes.
    """
    _, batch_size, node_count, _ = adjacency.shape
    is_edge = adjacency.flatten()
    pairs = is_edge.nonzero()[:, 0] if can_read_values(is_edge) else torch.arange(len(is_edge), device=is_edge.device)
    total_count = batch_size * node_count
    source = pairs // node_count % total_count
    target = torch.where(is_edge[pairs], source - source % node_count + pairs % node_count, total_count)
    return torch.stack([source, target]), pairs // (total_count * node_count)


def group_by_graph(config: HHRRSConfig, tensor: Tensor) -> Tensor:
    """Regroups (batch, entity types, history, ...) as (batch, graphs, nodes, ...)."""
    return tensor.flatten(1, 2).unflatten(1, (config.num_graphs, -1))


class RatingEmbedding(nn.Embedding, NewLayer):
    """Initialised to the norm of the text vector that it is concatenated with, which would otherwise dominate it."""

    def __init__(self, num_ratings: int, size: int, text_size: int) -> None:
        self.std = (text_size / size) ** 0.5
        super().__init__(num_ratings, size)

    def reset_parameters(self) -> None:
        init.normal_(self.weight, std=self.std)


class ReviewGraphs(HistoryReader):
    """The paper's history reader: a graph for each history, whose nodes are the earlier reviews.

    h_i = W [LN(r_i); E_rating(s_i); E_id] + b, followed by `config.rgcn_layers` layers.

    Args:
        edge_types: The function of each relation, by name.
        create_layer: Takes the hidden size and the number of relations, as `RGCNLayer` does, and returns a
            module with the same `forward`.
    """

    module_name = "graphs"

    def __init__(
        self,
        config: HHRRSConfig,
        edge_types: Mapping[str, EdgeFunction],
        create_layer: Callable[[int, int], nn.Module] = RGCNLayer,
    ) -> None:
        super().__init__()
        self.config = config
        self.edge_types = dict(edge_types)
        hidden_size, embedding_size = config.d_model, config.embedding_size
        feature_size = hidden_size
        self.text_norm = nn.LayerNorm(hidden_size)
        self.ratings = None
        if config.rating_embedding:
            self.ratings = RatingEmbedding(config.rating_scale + 1, embedding_size, hidden_size)
            feature_size += embedding_size
        self.ids = create_id_tables(config)
        self.projections = nn.ModuleDict()
        for name in config.entity_types:
            id_size = embedding_size if name in self.ids else 0
            self.projections[name] = Dense(feature_size + id_size, hidden_size)
        self.rgcns = nn.ModuleList(
            nn.ModuleList(create_layer(hidden_size, len(edge_types)) for _ in range(config.rgcn_layers))
            for _ in range(config.num_graphs)
        )
        self.memories = nn.ModuleList(Dense(hidden_size, 2 * hidden_size, bias=False) for _ in range(config.num_graphs))

    def forward(self, histories: HistoryInputs) -> EncodedHistories:
        text_vectors = self.text_norm(histories.text_vectors)
        states = group_by_graph(self.config, self._embed_nodes(text_vectors, histories.ratings, histories.id_digests))
        nodes = GraphNodes(
            text_vectors=group_by_graph(self.config, text_vectors),
            ratings=group_by_graph(self.config, histories.ratings),
            order=group_by_graph(self.config, histories.order),
            mask=group_by_graph(self.config, histories.mask),
        )
        matrices = apply_edge_types(self.edge_types, nodes).values()
        graphs = []
        for index, rgcn in enumerate(self.rgcns):
            graph = nn.functional.pad(states[:, index].flatten(0, 1), (0, 0, 0, 1))  # with the dummy node
            if self.config.rgcn_layers:
                edge_index, edge_type = build_edge_list(torch.stack([matrix[:, index] for matrix in matrices]))
                for layer in rgcn.children():
                    graph = layer(graph, edge_index, edge_type)
            graphs.append(graph[:-1].view_as(states[:, index]))
        memories = [projection(graph) for projection, graph in zip(self.memories, graphs, strict=True)]
        return EncodedHistories(torch.stack(graphs, dim=1), nodes.mask, torch.stack(memories, dim=1))

    def _embed_nodes(self, text_vectors: Tensor, ratings: Tensor, id_digests: Tensor) -> Tensor:
        """Computes the first layer's input: (batch, entity types, history, hidden)."""
        features = text_vectors
        if self.ratings is not None:
            features = torch.cat([features, self.ratings(ratings)], dim=-1)
        states = []
        for index, entity_type in enumerate(self.config.entity_types):
            node_features = features[:, index]
            if entity_type in self.ids:
                id_embeddings = self.ids[entity_type](id_digests[:, index])[:, None].expand(-1, ratings.shape[-1], -1)
                node_features = torch.cat([node_features, id_embeddings], dim=-1)
            states.append(self.projections[entity_type](node_features))
        return torch.stack(states, dim=1)
