"""Rating heads."""

import torch
from torch import Tensor, nn

from .configuration_hhrrs import HHRRSConfig
from .layers import Dense, ZeroDense, compute_attention, create_rating_classifier, masked_softmax, normalize


class SummaryViewHead(nn.Module):
    """The second classifier of Chan et al., "A Unified Dual-view Model for Review Summarization and Sentiment
    Classification with Inconsistency Loss" (2020): two hops of attention pool the decoder's states.

    g = sum_t softmax(w . h_t) h_t;  logits = MLP(sum_t softmax(W g . h_t / sqrt(d)) h_t)
    """

    def __init__(self, config: HHRRSConfig) -> None:
        super().__init__()
        self.glimpse = ZeroDense(config.d_model, 1)
        self.query = Dense(config.d_model, config.d_model)
        self.classifier = create_rating_classifier(config)

    def forward(self, states: Tensor, step_mask: Tensor) -> Tensor:
        """The rating logits (batch, rating scale), from `states` (batch, steps, hidden) where `step_mask` is set."""
        states = normalize(states)
        glimpse = masked_softmax(self.glimpse(states).mT, step_mask[:, None]) @ states
        return self.classifier((compute_attention(self.query(glimpse), states, step_mask) @ states)[:, 0])


class JointRatingHead(nn.Module):
    """The classifier of Ma et al., "A Hierarchical End-to-End Model for Jointly Improving Text Summarization and
    Sentiment Classification" (2018): max pooling over the encoder's states m and a sentiment view v of each step.

    v_t = tanh(W_v [sum_i softmax(W_q h_t . m_i / sqrt(d)) m_i; h_t]);  logits = MLP(max(m_1, ..., v_1, ...))
    """

    def __init__(self, config: HHRRSConfig) -> None:
        super().__init__()
        self.query = Dense(config.d_model, config.d_model)
        self.view = Dense(2 * config.d_model, config.d_model)
        self.classifier = create_rating_classifier(config)

    def forward(
        self,
        states: Tensor,  # (batch, steps, hidden)
        step_mask: Tensor,  # (batch, steps)
        *,
        memory: Tensor,  # (batch, tokens, hidden)
        memory_mask: Tensor,  # (batch, tokens)
    ) -> Tensor:
        """The rating logits (batch, rating scale)."""
        # Both kinds of vector are normalised, or the one with the larger scale would always be the maximum.
        states, memory = normalize(states), normalize(memory)
        contexts = compute_attention(self.query(states), memory, memory_mask) @ memory
        views = normalize(self.view(torch.cat([contexts, states], dim=-1)).tanh())
        mask = torch.cat([memory_mask, step_mask], dim=1)
        pooled = torch.cat([memory, views], dim=1).masked_fill(~mask[..., None], -torch.inf).amax(1)
        return self.classifier(normalize(pooled))
