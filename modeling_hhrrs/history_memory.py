"""The history reader of the baseline `memattr`."""

import torch
from torch import nn

from .configuration_hhrrs import HHRRSConfig
from .history_readers import EncodedHistories, HistoryInputs, HistoryReader
from .id_embeddings import create_id_tables
from .layers import Dense, ZeroDense, compute_attention, normalize
from .reviews import UserInputError

_HOP_COUNT = 2


class MemoryNetwork(HistoryReader):
    """The memory of Liu and Wan, "Neural Review Summarization Leveraging User and Product Information" (2019).

    The review's vector q selects earlier reviews by their texts k, and reads their summaries v. Each hop computes
    r = sum_i softmax(q . k_i / sqrt(d)) v_i, and the next one has the query q + W [q; r]. The nodes are each id's
    embedding and the last r.
    """

    module_name = "memory_network"

    def __init__(self, config: HHRRSConfig) -> None:
        super().__init__()
        self.config = config
        self.query_update = ZeroDense(2 * config.d_model, config.d_model)
        self.ids = create_id_tables(config)
        self.projections = nn.ModuleDict({name: Dense(config.embedding_size, config.d_model) for name in self.ids})
        self.keys_and_values = Dense(config.d_model, 2 * config.d_model, bias=False)

    def forward(self, histories: HistoryInputs) -> EncodedHistories:
        if histories.review_ids is None:
            raise UserInputError("With memory_network=True, the encoder needs input_ids, not inputs_embeds.")
        if histories.summary_ids is None:
            raise UserInputError(
                "With memory_network=True, history_input_ids must come with node_summary_ids. "
                "Create the processor with separate_summaries=True."
            )
        # The review is encoded as the earlier reviews are, so that their similarity needs no training.
        query = normalize(histories.encode_texts(histories.review_ids))[:, None]
        keys = normalize(histories.text_vectors).flatten(1, 2)
        values = normalize(histories.encode_texts(histories.summary_ids)).flatten(1, 2)
        has_summary = (histories.summary_ids[..., 0] != self.config.pad_token_id).flatten(1)
        weights = compute_attention(query, keys, has_summary)
        for _ in range(_HOP_COUNT - 1):
            query = query + self.query_update(torch.cat([query, weights @ values], dim=-1))
            weights = compute_attention(query, keys, has_summary)
        # An embedding starts at zero and gets few updates, so unscaled it would stay far smaller than the summaries.
        attributes = [
            self.projections[name](self.ids[name](histories.id_digests[:, index]) * self.config.d_model**0.5)
            for index, name in enumerate(self.config.entity_types)
            if name in self.ids
        ]
        nodes = torch.stack([*attributes, (weights @ values)[:, 0]], dim=1)[:, None]
        node_mask = nn.functional.pad(has_summary.any(-1, keepdim=True), (len(attributes), 0), value=True)[:, None]
        return EncodedHistories(nodes, node_mask, self.keys_and_values(nodes), weights.view_as(histories.mask))
