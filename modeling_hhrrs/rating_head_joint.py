"""The rating head of the baseline `hssc`."""

import torch
from torch import Tensor, nn

from .configuration_hhrrs import HHRRSConfig
from .encoder_output import HHRRSEncoderOutput
from .layers import Dense, compute_attention, normalize
from .rating_heads import RatingHead, SummaryStates, create_classifier_layers


class JointRatingHead(RatingHead):
    """The classifier of Ma et al., "A Hierarchical End-to-End Model for Jointly Improving Text Summarization and
    Sentiment Classification" (2018): max pooling over the encoder's states m and a sentiment view v of each step.

    v_t = tanh(W_v [sum_i softmax(W_q h_t . m_i / sqrt(d)) m_i; h_t]);  logits = MLP(max(m_1, ..., v_1, ...))
    """

    reads_summary = True

    def __init__(self, config: HHRRSConfig) -> None:
        super().__init__()
        self.query = Dense(config.d_model, config.d_model)
        self.view = Dense(2 * config.d_model, config.d_model)
        self.classifier = nn.Sequential(*create_classifier_layers(config))

    def forward(self, encoded: HHRRSEncoderOutput, summary: SummaryStates | None) -> Tensor:
        assert summary is not None
        # Both kinds of vector are normalised, or the one with the larger scale would always be the maximum.
        states, memory = normalize(summary.states), normalize(encoded.last_hidden_state)
        contexts = compute_attention(self.query(states), memory, encoded.memory_mask) @ memory
        views = normalize(self.view(torch.cat([contexts, states], dim=-1)).tanh())
        mask = torch.cat([encoded.memory_mask, summary.mask], dim=1)
        pooled = torch.cat([memory, views], dim=1).masked_fill(~mask[..., None], -torch.inf).amax(1)
        return self.classifier(normalize(pooled))
