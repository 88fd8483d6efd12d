"""The building blocks that the encoder and the decoder share.

- Token layouts, which spend no matrix multiplication on padding, and the bucket sizes that make shapes repeat.
- The layers that HHRRS adds to BART, each with its own initialisation.
- BART's attention on packed tokens and on a preallocated cache.

Where `can_read_values` holds, shapes depend on tensor values. Elsewhere they follow from the input shapes, and from the
capacities that `plan_packing` has computed on the host.
"""

import torch
from torch import Tensor, nn
from transformers import initialization as init

from .configuration_hhrrs import HHRRSConfig
from .reviews import ENTITY_TYPES

IGNORE_INDEX = -100


def select_entity_types(config: HHRRSConfig, tensor: Tensor) -> Tensor:
    """Of an input (batch, 2, ...), the slice (batch, entity types, ...) for `config.entity_types`."""
    start = ENTITY_TYPES.index(config.entity_types[0])
    return tensor[:, start : start + len(config.entity_types)]


class NewLayer(nn.Module):
    """A layer that a BART checkpoint lacks. The enclosing model's `_init_weights` calls `reset_parameters`."""

    def reset_parameters(self) -> None:
        raise NotImplementedError


class Dense(nn.Linear, NewLayer):
    """A linear layer whose initialisation preserves the variance of its input."""

    def reset_parameters(self) -> None:
        init.normal_(self.weight, std=self.in_features**-0.5)
        if self.bias is not None:
            init.zeros_(self.bias)


class ZeroDense(nn.Linear, NewLayer):
    """A linear layer initialised to zero, so that the branch that it ends starts as a no-op."""

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features, bias=False)

    def reset_parameters(self) -> None:
        init.zeros_(self.weight)


class RatingEmbedding(nn.Embedding, NewLayer):
    """Initialised to the norm of the text vector that it is concatenated with, which would otherwise dominate it."""

    def __init__(self, num_ratings: int, size: int, text_size: int) -> None:
        self.std = (text_size / size) ** 0.5
        super().__init__(num_ratings, size)

    def reset_parameters(self) -> None:
        init.normal_(self.weight, std=self.std)


def create_rating_classifier(config: HHRRSConfig) -> nn.Module:
    """An MLP from (..., hidden) to the rating logits."""
    return nn.Sequential(
        Dense(config.d_model, config.d_model),
        nn.GELU(),
        nn.Dropout(config.dropout),
        Dense(config.d_model, config.rating_scale),
    )


def normalize(states: Tensor) -> Tensor:
    """Layer normalisation without weights."""
    return nn.functional.layer_norm(states, states.shape[-1:])


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """The mean of `values` (..., items, hidden) where `mask` (..., items) is set, or zeros where none is."""
    return (values * mask[..., None]).sum(-2) / mask.sum(-1, keepdim=True).clamp(min=1)


def masked_softmax(scores: Tensor, mask: Tensor) -> Tensor:
    """A softmax over the positions where `mask` is set, or zeros where none is."""
    return scores.masked_fill(~mask, torch.finfo(scores.dtype).min).softmax(-1) * mask


def compute_attention(queries: Tensor, keys: Tensor, mask: Tensor) -> Tensor:
    """Scaled dot-product weights (..., queries, keys), or zeros where `mask` (..., keys) has no key."""
    return masked_softmax(queries @ keys.mT * queries.shape[-1] ** -0.5, mask[..., None, :])
