"""The interface between the encoder and the module that reads a review's histories."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn

from .configuration_hhrrs import HHRRSConfig
from .layers import check_shape


class HistoryInputs(NamedTuple):
    """What a history reader gets, for the entity types that the model reads."""

    text_vectors: Tensor  # (batch, entity types, history, hidden)
    ratings: Tensor  # (batch, entity types, history), 0 where unrated
    order: Tensor  # (batch, entity types, history), the rank in time among both histories
    mask: Tensor  # (batch, entity types, history), False for padding
    id_digests: Tensor  # (batch, entity types)
    summary_ids: Tensor | None  # (batch, entity types, history, tokens), under `separate_summaries`
    review_ids: Tensor | None  # (batch, tokens), or None for `inputs_embeds`
    encode_texts: Callable[[Tensor], Tensor]  # from token ids (..., tokens) to vectors like `text_vectors`


class EncodedHistories(NamedTuple):
    """What a history reader returns. The number of graphs is `config.num_graphs`."""

    nodes: Tensor  # (batch, graphs, nodes, hidden), which the rating head and the contrastive loss pool
    node_mask: Tensor  # (batch, graphs, nodes), False for padding
    node_memory: Tensor  # (batch, graphs, nodes, 2 * hidden), the keys and values that the decoder attends to
    # (batch, entity types, history): each earlier review's attention, where the nodes are not those reviews.
    read_weights: Tensor | None = None


class HistoryReader(nn.Module):
    """Turns the histories into the nodes that the decoder attends to."""

    # The encoder's attribute that holds the reader, which is the prefix of its weights in a checkpoint.
    module_name = "history_reader"

    def forward(self, histories: HistoryInputs) -> EncodedHistories:
        raise NotImplementedError


def read_histories(config: HHRRSConfig, reader: HistoryReader, histories: HistoryInputs) -> EncodedHistories:
    """Applies `reader` to `histories`, and checks the shapes of its result."""
    result: EncodedHistories = reader(histories)
    shape, name = (len(histories.mask), config.num_graphs, result.node_mask.shape[-1]), type(reader).__name__
    check_shape(f"node_mask of {name}", result.node_mask, shape)
    check_shape(f"nodes of {name}", result.nodes, (*shape, config.d_model))
    check_shape(f"node_memory of {name}", result.node_memory, (*shape, 2 * config.d_model))
    return result
