"""The history reader of the baseline `memattr`."""

import torch
from torch import Tensor, nn

from .configuration_hhrrs import HHRRSConfig
from .history_graph import EncodedHistories
from .id_embeddings import create_id_tables
from .layers import Dense, ZeroDense, compute_attention, normalize

_MEMORY_HOP_COUNT = 2


class MemoryNetwork(nn.Module):
    """The memory of Liu and Wan, "Neural Review Summarization Leveraging User and Product Information" (2019).

    The review's vector q selects earlier reviews by their texts k, and reads their summaries v. Each hop computes
    r = sum_i softmax(q . k_i / sqrt(d)) v_i, and the next one has the query q + W [q; r]. The nodes are each id's
    embedding and the last r.
    """

    def __init__(self, config: HHRRSConfig) -> None:
        super().__init__()
        self.config = config
        self.query_update = ZeroDense(2 * config.d_model, config.d_model)
        self.ids = create_id_tables(config)
        self.projections = nn.ModuleDict({name: Dense(config.embedding_size, config.d_model) for name in self.ids})
        self.keys_and_values = Dense(config.d_model, 2 * config.d_model, bias=False)

    def forward(
        self,
        review_vectors: Tensor,  # (batch, hidden)
        *,
        text_vectors: Tensor,  # (batch, entity types, history, hidden)
        summary_vectors: Tensor,  # the same shape
        mask: Tensor,  # (batch, entity types, history), set for the earlier reviews that have a summary
        id_digests: Tensor,  # (batch, entity types)
    ) -> EncodedHistories:
        query, entry_mask = normalize(review_vectors)[:, None], mask.flatten(1)
        keys, values = normalize(text_vectors).flatten(1, 2), normalize(summary_vectors).flatten(1, 2)
        weights = compute_attention(query, keys, entry_mask)
        for _ in range(_MEMORY_HOP_COUNT - 1):
            query = query + self.query_update(torch.cat([query, weights @ values], dim=-1))
            weights = compute_attention(query, keys, entry_mask)
        # An embedding starts at zero and gets few updates, so unscaled it would stay far smaller than the summaries.
        attributes = [
            self.projections[name](self.ids[name](id_digests[:, index]) * self.config.d_model**0.5)
            for index, name in enumerate(self.config.entity_types)
            if name in self.ids
        ]
        nodes = torch.stack([*attributes, (weights @ values)[:, 0]], dim=1)[:, None]
        node_mask = nn.functional.pad(entry_mask.any(-1, keepdim=True), (len(attributes), 0), value=True)[:, None]
        return EncodedHistories(nodes, node_mask, self.keys_and_values(nodes), weights.view_as(mask))
