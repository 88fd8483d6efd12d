"""The layers and tensor operations from which the modules that BART lacks are built."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from transformers import initialization as init

from .configuration_hhrrs import HHRRSConfig
from .reviews import ENTITY_TYPES

IGNORE_INDEX = -100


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


def check_shape(description: str, tensor: Tensor, shape: Sequence[int]) -> None:
    """Refuses a `tensor` from a subclass's code that lacks `shape`, since broadcasting could hide the mistake."""
    if tensor.shape != tuple(shape):
        raise ValueError(f"The {description} must have the shape {tuple(shape)}, got {tuple(tensor.shape)}.")


def select_entity_types(config: HHRRSConfig, tensor: Tensor) -> Tensor:
    """Slices an input (batch, 2, ...) to (batch, entity types, ...), for `config.entity_types`."""
    start = ENTITY_TYPES.index(config.entity_types[0])
    return tensor[:, start : start + len(config.entity_types)]


def normalize(states: Tensor) -> Tensor:
    """Applies layer normalisation without weights."""
    return nn.functional.layer_norm(states, states.shape[-1:])


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Averages `values` (..., items, hidden) where `mask` (..., items) is set. It gives zeros where none is."""
    return (values * mask[..., None]).sum(-2) / mask.sum(-1, keepdim=True).clamp(min=1)


def pool_states(config: HHRRSConfig, states: Tensor, mask: Tensor) -> Tensor:
    """Reduces each text's `states` (texts, tokens, hidden) to their mean where `mask` is set, or to the first."""
    return masked_mean(states, mask) if config.mean_pooling else states[:, 0]


def masked_softmax(scores: Tensor, mask: Tensor) -> Tensor:
    """Computes a softmax of `scores` over the positions where `mask` is set. It gives zeros where none is."""
    return scores.masked_fill(~mask, torch.finfo(scores.dtype).min).softmax(-1) * mask


def compute_attention(queries: Tensor, keys: Tensor, mask: Tensor) -> Tensor:
    """Computes scaled dot-product weights (..., queries, keys), or zeros where `mask` (..., keys) has no key."""
    return masked_softmax(queries @ keys.mT * queries.shape[-1] ** -0.5, mask[..., None, :])
