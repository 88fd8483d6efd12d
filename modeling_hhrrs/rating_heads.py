"""The interface of a rating head, and the paper's pooling and classifier."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from .configuration_hhrrs import HHRRSConfig
from .encoder_output import HHRRSEncoderOutput
from .layers import Dense, ZeroDense, check_shape, masked_mean, masked_softmax, pool_states

# Added to a history's length in `RatingBias`, which shrinks the statistics of a short history towards zero.
_RATING_PSEUDOCOUNT = 3


class SummaryStates(NamedTuple):
    """The decoder's output for a summary."""

    states: Tensor  # (batch, steps, hidden)
    mask: Tensor  # (batch, steps), False for padding


class RatingHead(nn.Module):
    """Computes the rating logits (batch, rating scale)."""

    # Whether `forward` gets `summary`: the reference summary in training, and otherwise the model's own greedy one.
    reads_summary = False

    def forward(self, encoded: HHRRSEncoderOutput, summary: SummaryStates | None) -> Tensor:
        raise NotImplementedError


def apply_rating_head(
    config: HHRRSConfig, head: RatingHead, encoded: HHRRSEncoderOutput, summary: SummaryStates | None
) -> Tensor:
    """Applies `head` to `encoded` and `summary`, and checks the shape of its logits."""
    logits = head(encoded, summary)
    check_shape(f"logits of {type(head).__name__}", logits, (len(encoded.memory_mask), config.rating_scale))
    return logits


def balance_logits(logits: Tensor, prior: list[float]) -> Tensor:
    """Converts rating `logits` under `prior` to a uniform prior. A rating that the training data lack gets -inf."""
    fractions = logits.new_tensor(prior)
    return (logits - fractions.log()).masked_fill(fractions == 0, -torch.inf)


def create_classifier_layers(config: HHRRSConfig) -> list[nn.Module]:
    """Creates the layers of an MLP from (..., hidden) to the rating logits."""
    hidden_size = config.d_model
    return [
        Dense(hidden_size, hidden_size),
        nn.GELU(),
        nn.Dropout(config.dropout),
        Dense(hidden_size, config.rating_scale),
    ]


class SentimentClassifier(RatingHead, nn.Sequential):
    """The paper's rating head: an MLP on the pooled vector z."""

    def __init__(self, config: HHRRSConfig) -> None:
        super().__init__()
        self.extend(create_classifier_layers(config))

    def forward(self, encoded: HHRRSEncoderOutput, summary: SummaryStates | None) -> Tensor:  # type: ignore[override]
        return nn.Sequential.forward(self, encoded.sentiment)


class RatingBias(nn.Module):
    """A shift of each rating's logit, from that rating's count and the mean rating in each history."""

    def __init__(self, config: HHRRSConfig) -> None:
        super().__init__()
        self.output = ZeroDense(3 * len(config.entity_types), 1)

    def forward(self, counts: Tensor) -> Tensor:
        """Maps `counts` (batch, entity types, rating scale) to the shifts (batch, rating scale)."""
        levels = torch.linspace(-2, 2, counts.shape[-1], device=counts.device)
        fractions = counts / (counts.sum(-1, keepdim=True) + _RATING_PSEUDOCOUNT)
        mean_levels = (fractions * levels).sum(-1, keepdim=True)
        # This feature lets the layer learn an offset for the mean.
        total_fractions = fractions.sum(-1, keepdim=True)
        features = torch.cat([counts.log1p(), mean_levels * levels, total_fractions * levels], dim=1).mT
        return self.output(features.to(self.output.weight.dtype))[..., 0]


class SentimentPooling(nn.Module):
    """Pools the review's vector and each graph's mean into the paper's z, and then applies a rating head.

    Args:
        rating_head: A head that does not read the summary, or None.
    """

    def __init__(self, config: HHRRSConfig, rating_head: RatingHead | None) -> None:
        super().__init__()
        self.config = config
        hidden_size, source_count = config.d_model, 1 + config.num_graphs
        has_rating_bias = rating_head is not None and config.rating_bias and config.entity_types
        self.review_norm = nn.LayerNorm(hidden_size)
        self.scores = Dense(source_count * hidden_size, source_count) if source_count > 1 else None
        self.from_counts = RatingBias(config) if has_rating_bias else None
        self.classifier = rating_head

    def forward(self, encoded: HHRRSEncoderOutput, rating_counts: Tensor | None) -> HHRRSEncoderOutput:
        """Returns `encoded` with `sentiment` and `rating_logits`. `rating_counts` are the input of `RatingBias`."""
        encoded = HHRRSEncoderOutput(**encoded, sentiment=self._pool_sources(encoded))
        if self.classifier is None:
            return encoded
        logits = apply_rating_head(self.config, self.classifier, encoded, None)
        if self.from_counts is not None and rating_counts is not None:
            logits = logits + self.from_counts(rating_counts)
        return HHRRSEncoderOutput(**encoded, rating_logits=logits)

    def _pool_sources(self, encoded: HHRRSEncoderOutput) -> Tensor:
        review_vectors = self.review_norm(pool_states(self.config, encoded.last_hidden_state, encoded["review_mask"]))
        if self.scores is None or encoded.nodes is None or encoded.node_mask is None:
            return review_vectors
        # (batch, 1 + graphs, hidden)
        sources = torch.cat([review_vectors[:, None], masked_mean(encoded.nodes, encoded.node_mask)], dim=1)
        source_mask = nn.functional.pad(encoded.node_mask.any(-1), (1, 0), value=True)
        # Unscaled, a few optimiser steps would saturate the softmax on one source.
        weights = masked_softmax(self.scores(sources.flatten(1)) * sources.shape[-1] ** -0.5, source_mask)
        return (weights[..., None] * sources).sum(1)
