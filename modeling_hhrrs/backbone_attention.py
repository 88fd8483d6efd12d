"""BART's attention on packed tokens and on a preallocated cache."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers.models.bart.modeling_bart import BartAttention

from .backbone_packing import TokenLayout

KeysAndValues = Sequence[tuple[Tensor, Tensor]]  # for each layer, two tensors (batch, heads, keys, head size)


def create_attention_bias(allowed: Tensor, dtype: torch.dtype) -> Tensor:
    """Creates the bias of attention scores (batch, heads, queries, keys) for `allowed` (batch, queries or 1, keys)."""
    return torch.where(allowed, 0.0, torch.finfo(dtype).min / 2).to(dtype)[:, None]


def get_compute_dtype(states: Tensor) -> torch.dtype:
    """Returns the dtype in which a linear layer multiplies `states`."""
    device_type = states.device.type
    is_autocast = device_type != "meta" and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if is_autocast else states.dtype


def split_heads(attention: BartAttention, packed: Tensor, layout: TokenLayout) -> Tensor:
    """Reshapes `packed` (tokens, hidden) to (rows, heads, width, head size)."""
    return layout.unpack(packed).unflatten(-1, (-1, attention.head_dim)).transpose(1, 2)


def project_keys_and_values(attention: BartAttention, states: Tensor, layout: TokenLayout) -> tuple[Tensor, Tensor]:
    keys, values = attention.k_proj(states), attention.v_proj(states)
    return split_heads(attention, keys, layout), split_heads(attention, values, layout)


class PackedPlan(NamedTuple):
    """Attention to keys and values that are computed in this pass."""

    query_layout: TokenLayout
    key_layout: TokenLayout
    bias: Tensor | None  # (rows, 1, queries or 1, keys); None for causal attention

    def get_keys_and_values(self, attention: BartAttention, states: Tensor) -> tuple[Tensor, Tensor]:
        return project_keys_and_values(attention, states, self.key_layout)


class CachedPlan(NamedTuple):
    """Attention to a cache. The beams of a review are several queries into one copy of it."""

    query_layout: TokenLayout
    cache: KeysAndValues
    bias: Tensor  # (batch, 1, queries or 1, keys)
    write_indices: Tensor | None = None  # (queries,): in self-attention, where the queries' own keys and values go

    def get_keys_and_values(self, attention: BartAttention, states: Tensor) -> tuple[Tensor, Tensor]:
        assert attention.layer_idx is not None
        keys, values = self.cache[attention.layer_idx]
        if self.write_indices is not None:
            new_keys, new_values = project_keys_and_values(attention, states, self.query_layout)
            keys.index_copy_(2, self.write_indices, new_keys)
            values.index_copy_(2, self.write_indices, new_values)
        return keys, values


class PlannedAttention(BartAttention):
    """Follows a plan where `attention_mask` is one, and is BART's own attention otherwise.

    All other parts of a BART layer treat each token alone, so the stock layers run on packed states (tokens, hidden)
    when they get a `PackedPlan` or a `CachedPlan` as their `attention_mask`.
    """

    def __init__(self, original: BartAttention) -> None:
        super().__init__(
            original.embed_dim,
            original.num_heads,
            dropout=original.dropout,
            is_decoder=original.is_decoder,
            is_causal=original.is_causal,
            config=original.config,
            layer_idx=original.layer_idx,
        )

    def forward(
        self,
        hidden_states: Tensor,
        key_value_states: Tensor | None = None,
        attention_mask: PackedPlan | CachedPlan | Tensor | None = None,
        **kwargs: object,
    ) -> tuple[Tensor, Tensor | None]:
        if not isinstance(attention_mask, (PackedPlan, CachedPlan)):
            return super().forward(hidden_states, key_value_states, attention_mask=attention_mask, **kwargs)
        plan = attention_mask
        states = hidden_states.to(get_compute_dtype(hidden_states))  # autocast would cast it for each projection
        queries = split_heads(self, self.q_proj(states), plan.query_layout)
        keys, values = plan.get_keys_and_values(self, states if key_value_states is None else key_value_states)
        dropout = self.dropout if self.training else 0.0
        output = nn.functional.scaled_dot_product_attention(
            queries, keys, values, attn_mask=plan.bias, dropout_p=dropout, is_causal=plan.bias is None
        )
        return self.out_proj(plan.query_layout.pack(output.transpose(1, 2).flatten(2))), None


def install_planned_attention(layers: nn.ModuleList) -> None:
    """Replaces each attention module of new `layers`, whose weights are not initialised yet."""
    for layer in layers:
        for name, child in layer.named_children():
            if isinstance(child, BartAttention):
                setattr(layer, name, PlannedAttention(child))
