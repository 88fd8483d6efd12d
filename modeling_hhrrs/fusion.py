"""What HHRRS adds to BART's decoder: graph attention, the sentiment gate and the phrase bias."""

import torch
from torch import Tensor, nn

from .backbone_packing import TokenLayout
from .configuration_hhrrs import HHRRSConfig
from .layers import Dense, ZeroDense, compute_attention

_PHRASE_HIDDEN_SIZE = 32


class GraphAttention(nn.Module):
    """Multi-head attention from the decoder's output to one graph's nodes. An empty graph gives zeros."""

    def __init__(self, config: HHRRSConfig) -> None:
        super().__init__()
        hidden_size = config.d_model
        self.head_count = config.decoder_attention_heads
        self.query_norm = nn.LayerNorm(hidden_size)
        self.query = Dense(hidden_size, hidden_size, bias=False)
        self.output = ZeroDense(hidden_size, hidden_size)

    def forward(
        self,
        states: Tensor,  # (tokens, hidden)
        layout: TokenLayout,
        node_memory: Tensor,  # (batch, nodes, 2 * hidden)
        node_mask: Tensor,  # (batch, nodes)
    ) -> tuple[Tensor, Tensor]:
        """Returns the output (tokens, hidden), and the weights (rows, columns, nodes), averaged over the heads."""
        queries = self._split_heads(layout.unpack(self.query(self.query_norm(states))))
        keys, values = (self._split_heads(part) for part in node_memory.chunk(2, dim=-1))
        weights = compute_attention(queries, keys, node_mask[:, None])
        return self.output(layout.pack((weights @ values).transpose(1, 2).flatten(2))), weights.mean(1)

    def _split_heads(self, states: Tensor) -> Tensor:
        """Reshapes `states` (batch, items, hidden) to (batch, heads, items, head size)."""
        return states.unflatten(-1, (self.head_count, -1)).transpose(1, 2)


class SentimentGate(nn.Module):
    """W_o (g * z), where g = sigmoid(W_1 h + W_2 z + b)."""

    def __init__(self, config: HHRRSConfig) -> None:
        super().__init__()
        hidden_size = config.d_model
        self.from_state = Dense(hidden_size, hidden_size)
        self.from_sentiment = Dense(hidden_size, hidden_size, bias=False)
        self.output = ZeroDense(hidden_size, hidden_size)

    def forward(self, states: Tensor, layout: TokenLayout, sentiment: Tensor) -> Tensor:
        rows, _ = layout.get_coordinates(states.device)
        gate = torch.sigmoid(self.from_state(states) + self.from_sentiment(sentiment).index_select(0, rows))
        return self.output(gate * sentiment.index_select(0, rows))


class Fusion(nn.Module):
    """Adds each graph's attention output, and then the gated sentiment vector, to the decoder's output."""

    def __init__(self, config: HHRRSConfig) -> None:
        super().__init__()
        self.graph_attentions = nn.ModuleList(GraphAttention(config) for _ in range(config.num_graphs))
        self.gate = SentimentGate(config) if config.sentiment_gate else None

    def forward(
        self,
        states: Tensor,  # (tokens, hidden)
        layout: TokenLayout,  # a row for each review, and a column for each of its steps or beams
        *,
        node_memory: Tensor | None,  # this and the next two: as in `HHRRSEncoderOutput`
        node_mask: Tensor | None,
        sentiment: Tensor | None,
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the new states (tokens, hidden), and the graph attention weights (rows, columns, graphs, nodes)."""
        fused_states, weights = states, []
        for index, attention in enumerate(self.graph_attentions):
            assert node_memory is not None and node_mask is not None
            output, graph_weights = attention(
                states, layout, node_memory=node_memory[:, index], node_mask=node_mask[:, index]
            )
            fused_states = fused_states + output
            weights.append(graph_weights)
        if self.gate is not None:
            fused_states = fused_states + self.gate(fused_states, layout, sentiment)
        return fused_states, torch.stack(weights, dim=2) if weights else None


class PhraseBias(nn.Module):
    """Shifts the logit of each token that occurs in an earlier summary.

    An MLP reads how often the token occurs in each history, and how often it follows the previous token there. It
    depends on no other token of the prefix, so it adds nothing to the decoder's cache.
    """

    def __init__(self, config: HHRRSConfig) -> None:
        super().__init__()
        self.config = config
        self.hidden = Dense(6 * len(config.entity_types) + 2, _PHRASE_HIDDEN_SIZE)
        self.output = ZeroDense(_PHRASE_HIDDEN_SIZE, 1)

    def forward(
        self,
        logits: Tensor,  # (positions, vocabulary), changed in place
        *,
        previous_ids: Tensor,  # (positions,): the decoder's input at each position
        row_indices: Tensor,  # (positions,): each position's row in the batch
        summary_ids: Tensor,  # (batch, entity types, tokens)
    ) -> Tensor:
        token_ids, counts = self._count_tokens(previous_ids, row_indices, summary_ids)
        totals = counts.sum(1, keepdim=True)
        logit_gaps = (logits.detach().gather(1, token_ids) - logits.detach().amax(1, keepdim=True)).float()
        is_eos = (token_ids == self.config.eos_token_id).float()
        # The constants scale each feature to about unit range.
        features = [
            counts.log1p(),
            3 * counts / (totals + 1),
            (totals.log1p() / 3).expand_as(counts),
            torch.stack([logit_gaps.clamp(min=-20) / 5 + 1, is_eos], dim=-1),
        ]
        shifts = self.output(self.hidden(torch.cat(features, dim=-1).to(self.hidden.weight.dtype)).relu())[..., 0]
        return logits.scatter_add_(1, token_ids, (shifts * counts.any(-1)).to(logits.dtype))

    def _count_tokens(self, previous_ids: Tensor, row_indices: Tensor, summary_ids: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the sorted token ids (positions, tokens), and their counts (positions, tokens, 2 * entity types).

        Each history's unigram count comes first, then each history's bigram count. Only the first copy of a token id
        has counts.
        """
        token_mask = ((summary_ids != self.config.pad_token_id) & (summary_ids != self.config.bos_token_id))[
            row_indices
        ]
        sorted_ids = summary_ids.flatten(1).sort().values
        first_indices = torch.searchsorted(sorted_ids, summary_ids.flatten(1).contiguous()).view_as(summary_ids)
        bigram_mask = token_mask & (summary_ids.roll(1, -1)[row_indices] == previous_ids[:, None, None])
        occurrences = torch.cat([token_mask, bigram_mask], dim=1).float()
        counts = occurrences.new_zeros(*occurrences.shape[:2], sorted_ids.shape[1])
        counts.scatter_add_(2, first_indices[row_indices].repeat(1, 2, 1), occurrences)
        return sorted_ids[row_indices], counts.mT
