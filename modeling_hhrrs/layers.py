"""The building blocks that the encoder and the decoder share.

- Token layouts, which spend no matrix multiplication on padding, and the bucket sizes that make shapes repeat.
- The layers that HHRRS adds to BART, each with its own initialisation.
- BART's attention on packed tokens and on a preallocated cache.

Where `can_read_values` holds, shapes depend on tensor values. Elsewhere they follow from the input shapes, and from the
capacities that `plan_packing` has computed on the host.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from transformers import initialization as init
from transformers.models.bart.modeling_bart import BartAttention, BartDecoder, BartEncoder

from .configuration_hhrrs import HHRRSConfig
from .reviews import ENTITY_TYPES

ModelInputs = dict[str, Tensor | int]
KeysAndValues = Sequence[tuple[Tensor, Tensor]]  # for each layer, two tensors (batch, heads, keys, head size)

IGNORE_INDEX = -100
# In an `IdTable`, the digest of a row whose id is withheld. No lookup reaches such a row.
WITHHELD_DIGEST = -1

# Above this fraction of non-padding tokens, gathering them costs more than it saves.
_MAX_PACKED_FRACTION = 0.97
# A further pass through the encoder costs about as much as attention over this many padding tokens.
_PASS_COST = 1024
# A row starts a new length group only where it is shorter than this fraction of the current group's width.
_NEW_GROUP_FRACTION = 0.7


class TokenLayout(NamedTuple):
    """Converts between padded tensors (rows, width, ...) and packed ones (tokens, ...).

    `indices` are the packed tokens' positions in the flattened padded tensor, or None where all positions are kept.
    """

    row_count: int
    width: int
    indices: Tensor | None = None

    def pack(self, padded: Tensor) -> Tensor:
        flat = padded.flatten(0, 1)
        return flat if self.indices is None else flat.index_select(0, self.indices)

    def unpack(self, packed: Tensor) -> Tensor:
        """The padded tensor, with zeros at the positions that were left out."""
        if self.indices is not None:
            padded = packed.new_zeros(self.row_count * self.width, *packed.shape[1:])
            packed = padded.index_copy_(0, self.indices, packed)
        return packed.unflatten(0, (self.row_count, self.width))

    def get_coordinates(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Each packed token's row and column."""
        flat = torch.arange(self.row_count * self.width, device=device) if self.indices is None else self.indices
        return flat // self.width, flat % self.width


def can_read_values(tensor: Tensor) -> bool:
    """Whether a shape may depend on the values of `tensor` at no cost."""
    return tensor.is_cpu and not torch.compiler.is_compiling()


def create_layout(mask: Tensor, capacity: int | None = None) -> TokenLayout:
    """A layout that holds at least the tokens where `mask` (rows, width) is set. `capacity` bounds their number."""
    indices = None
    if capacity is not None:
        indices = (~mask).flatten().to(torch.uint8).argsort(stable=True)[:capacity]
    elif can_read_values(mask) and mask.sum() < _MAX_PACKED_FRACTION * mask.numel():
        indices = mask.flatten().nonzero()[:, 0]
    return TokenLayout(mask.shape[0], mask.shape[1], indices)


def select_entity_types(config: HHRRSConfig, tensor: Tensor) -> Tensor:
    """Of an input (batch, 2, ...), the slice (batch, entity types, ...) for `config.entity_types`."""
    start = ENTITY_TYPES.index(config.entity_types[0])
    return tensor[:, start : start + len(config.entity_types)]


def get_target_mask(labels: Tensor) -> Tensor:
    """The decoder positions that the loss depends on: the first, and all up to each row's last label."""
    remaining_labels = (labels != IGNORE_INDEX).flip(-1).cumsum(-1).flip(-1)
    return (remaining_labels > 0) | (torch.arange(labels.shape[-1], device=labels.device) == 0)


def map_length_groups(function: Callable[[Tensor, int], Tensor], mask: Tensor) -> Tensor:
    """Applies `function` to groups of rows of similar length, since attention runs on the padded layout.

    Args:
        function: Takes a group's row indices and its width, and returns a row for each index.
        mask: (rows, width), set for the tokens that are not padding.

    Returns:
        The rows of all groups, in the order of `mask`.
    """
    lengths, order = (mask.shape[1] - mask.long().flip(-1).argmax(-1)).sort(descending=True, stable=True)
    sorted_lengths, starts = lengths.tolist(), [0]
    for index, length in enumerate(sorted_lengths):
        width = sorted_lengths[starts[-1]]
        if length < _NEW_GROUP_FRACTION * width and (width - length) * (len(sorted_lengths) - index) > _PASS_COST:
            starts.append(index)
    groups = zip(order.tensor_split(starts[1:]), starts, strict=True)
    outputs = [function(rows, sorted_lengths[start]) for rows, start in groups]
    return torch.cat(outputs).index_select(0, order.argsort())


def find_first_copies(texts: Tensor) -> Tensor:
    """For each row of `texts` (rows, tokens), on a CPU, the index of the first equal row."""
    first_indices: dict[bytes, int] = {}
    return torch.tensor([first_indices.setdefault(row.tobytes(), index) for index, row in enumerate(texts.numpy())])


def round_to_bucket(size: int, minimum: int, steps_per_doubling: int = 1) -> int:
    """The next bucket size: a multiple of `minimum`, with at most `steps_per_doubling` sizes for each power of two."""
    step = max(minimum, 2 ** (size - 1).bit_length() // (2 * steps_per_doubling))
    return max(-(-size // step), 1) * step


class _BucketRule(NamedTuple):
    """How `pad_to_buckets` pads a tensor. `minimum` and `steps_per_doubling` are those of `round_to_bucket`."""

    dim: int
    fill_value: int
    minimum: int
    steps_per_doubling: int = 1
    has_position_embeddings: bool = True


def pad_to_buckets(tensors: Mapping[str, Tensor | int], config: HHRRSConfig) -> ModelInputs:
    """The model's inputs or the encoder's outputs, with each token dimension padded to one of a few sizes."""
    token_rule = _BucketRule(dim=1, fill_value=config.pad_token_id, minimum=16, steps_per_doubling=4)
    zero_rule = token_rule._replace(fill_value=0)
    summary_rule = _BucketRule(dim=2, fill_value=config.pad_token_id, minimum=256, has_position_embeddings=False)
    rules = {
        "input_ids": token_rule,
        "review_ids": token_rule,
        "attention_mask": zero_rule,
        "review_mask": zero_rule,
        "memory_mask": zero_rule,
        "last_hidden_state": zero_rule,
        "history_summary_ids": summary_rule,
        "summaries": summary_rule,
        "history_input_ids": _BucketRule(dim=3, fill_value=config.pad_token_id, minimum=32),
        "node_summary_ids": _BucketRule(dim=3, fill_value=config.pad_token_id, minimum=32),
        "labels": _BucketRule(dim=1, fill_value=IGNORE_INDEX, minimum=32),
    }
    padded = dict(tensors)
    for name in rules.keys() & tensors.keys():
        tensor, rule = tensors[name], rules[name]
        assert isinstance(tensor, Tensor)
        width = round_to_bucket(tensor.shape[rule.dim], rule.minimum, rule.steps_per_doubling)
        if rule.has_position_embeddings:
            width = min(width, config.max_position_embeddings)
        if width > tensor.shape[rule.dim]:
            amounts = (0, 0) * (tensor.ndim - 1 - rule.dim) + (0, width - tensor.shape[rule.dim])
            padded[name] = nn.functional.pad(tensor, amounts, value=rule.fill_value)
    return padded


def plan_packing(inputs: Mapping[str, Tensor], config: HHRRSConfig) -> ModelInputs:
    """Gives a batch of the processor, on a CPU, the static shapes that suit an accelerator.

    It is padded to bucket sizes, and gains the inputs by which the model leaves padding and repeated history texts out
    without reading a value on the host: `target_capacity`, `history_capacity` and `history_sources`.
    """
    planned = pad_to_buckets(inputs, config)
    if "labels" in inputs:
        planned["target_capacity"] = round_to_bucket(int(get_target_mask(inputs["labels"]).sum()), 256, 2)
    if config.entity_types and config.history_encoder_layers:
        history = select_entity_types(config, inputs["history_input_ids"])
        texts = history.flatten(0, 2)
        sources = find_first_copies(texts)
        lengths = (texts[sources.unique()] != config.pad_token_id).sum(-1).clamp(min=1)
        planned["history_capacity"] = round_to_bucket(int(lengths.sum()), 512, 2)
        planned["history_sources"] = sources.view(history.shape[:-1])
    return planned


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


class IdTable(NewLayer):
    """An embedding for each known id digest. Row 0 serves every other id.

    Args:
        is_private: Whether the state dict withholds the digests, since a guessed id can be tested against them. No
            library can then write them into a weights file; the model saves them in a private file.
    """

    digests: Tensor  # (ids,), sorted
    rows: Tensor  # (ids,), each digest's row

    def __init__(self, num_ids: int, size: int, is_private: bool) -> None:
        super().__init__()
        self.is_private = is_private
        self.weight = nn.Parameter(torch.zeros(num_ids + 1, size))
        self.register_buffer("digests", torch.zeros(num_ids, dtype=torch.long))
        self.register_buffer("rows", torch.zeros(num_ids, dtype=torch.long))

    def reset_parameters(self) -> None:
        for tensor in (self.weight, self.digests, self.rows):
            init.zeros_(tensor)

    def lookup(self, digests: Tensor) -> Tensor:
        """The row index of each digest, or 0 for an unknown one."""
        if not len(self.digests):
            return torch.zeros_like(digests)
        position = torch.searchsorted(self.digests, digests.contiguous()).clamp(max=len(self.digests) - 1)
        return self.rows[position] * (self.digests[position] == digests)

    def forward(self, digests: Tensor) -> Tensor:
        return nn.functional.embedding(self.lookup(digests), self.weight)

    def add(self, digests: Tensor) -> None:
        """Appends a row for each new digest. It starts as the unknown row, so no prediction changes."""
        digests = digests.to(self.digests.device).unique()
        new_digests = digests[self.lookup(digests) == 0]
        new_rows = torch.arange(len(new_digests), device=digests.device) + len(self.weight)
        self.digests, order = torch.cat([self.digests, new_digests]).sort()
        self.rows = torch.cat([self.rows, new_rows])[order]
        self._set_weight(torch.cat([self.weight.data, self.weight.data[:1].expand(len(new_digests), -1)]))

    def get_row_digests(self) -> Tensor:
        """The digest of each row after row 0: (ids,)."""
        row_digests = self.digests.new_full((len(self.digests) + 1,), WITHHELD_DIGEST)
        row_digests[self.rows] = self.digests
        return row_digests[1:]

    def clear_digests(self) -> None:
        self.digests, self.rows = torch.full_like(self.digests, WITHHELD_DIGEST), torch.zeros_like(self.rows)

    def restore_digests(self, row_digests: Tensor) -> None:
        """Gives each withheld row its entry of `row_digests`. Rows are only ever appended, so a prefix is valid."""
        merged = self.get_row_digests()
        count = min(len(merged), len(row_digests))
        is_withheld = merged[:count] == WITHHELD_DIGEST
        merged[:count] = torch.where(is_withheld, row_digests[:count].to(merged.device), merged[:count])
        self.digests, order = merged.sort()
        self.rows = torch.where(self.digests == WITHHELD_DIGEST, 0, order + 1)

    def _resize(self, id_count: int) -> None:
        """Reallocates the table to load `id_count` ids. An adapter can have more ids than its base model, or fewer."""
        if id_count != len(self.digests):
            self.digests = self.digests.new_full((id_count,), WITHHELD_DIGEST)
            self.rows = self.rows.new_zeros(id_count)
            self._set_weight(self.weight.data.new_zeros(id_count + 1, self.weight.shape[1]))

    def _set_weight(self, weight: Tensor) -> None:
        if weight.shape != self.weight.shape:
            self.weight = nn.Parameter(weight, requires_grad=self.weight.requires_grad)

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # `keep_vars` asks for the module's own tensors, to trace or to inspect it.
        if self.is_private and not keep_vars:
            destination[f"{prefix}digests"] = torch.full_like(self.digests, WITHHELD_DIGEST)
            destination[f"{prefix}rows"] = torch.zeros_like(self.rows)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        row_digests = self.get_row_digests()
        if (digests := state_dict.get(f"{prefix}digests")) is not None:
            self._resize(len(digests))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        if not row_digests.is_meta:
            self.restore_digests(row_digests)


def create_id_tables(config: HHRRSConfig) -> nn.ModuleDict:
    """An `IdTable` for each of `config.entity_types`."""
    id_counts = {"customer": config.num_customers, "product": config.num_products}
    return nn.ModuleDict(
        {name: IdTable(id_counts[name], config.embedding_size, name == "customer") for name in config.entity_types}
    )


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


def create_attention_bias(allowed: Tensor, dtype: torch.dtype) -> Tensor:
    """What to add to attention scores (batch, heads, queries, keys) for a mask (batch, queries or 1, keys)."""
    return torch.where(allowed, 0.0, torch.finfo(dtype).min / 2).to(dtype)[:, None]


def masked_softmax(scores: Tensor, mask: Tensor) -> Tensor:
    """A softmax over the positions where `mask` is set, or zeros where none is."""
    return scores.masked_fill(~mask, torch.finfo(scores.dtype).min).softmax(-1) * mask


def compute_attention(queries: Tensor, keys: Tensor, mask: Tensor) -> Tensor:
    """Scaled dot-product weights (..., queries, keys), or zeros where `mask` (..., keys) has no key."""
    return masked_softmax(queries @ keys.mT * queries.shape[-1] ** -0.5, mask[..., None, :])


def get_compute_dtype(states: Tensor) -> torch.dtype:
    """The dtype in which a linear layer multiplies `states`."""
    device_type = states.device.type
    is_autocast = device_type != "meta" and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if is_autocast else states.dtype


def embed_tokens(stack: BartEncoder | BartDecoder, token_ids: Tensor, positions: Tensor) -> Tensor:
    """The first layer's input (tokens, hidden), from `token_ids` and their `positions`, both (tokens,)."""
    states = stack.embed_tokens(token_ids) + stack.embed_positions(token_ids, position_ids=positions)[0]
    return nn.functional.dropout(stack.layernorm_embedding(states), cast(float, stack.dropout), stack.training)


def sample_layers(stack: BartEncoder | BartDecoder) -> list[nn.Module]:
    """The layers that LayerDrop keeps for one pass."""
    if not (stack.training and stack.layerdrop):
        return list(stack.layers)
    return [layer for layer in stack.layers if torch.rand([]) >= stack.layerdrop]


def split_heads(attention: BartAttention, packed: Tensor, layout: TokenLayout) -> Tensor:
    """(tokens, hidden) to (rows, heads, width, head size)."""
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


def install_planned_attention(stack: BartEncoder | BartDecoder) -> None:
    """Replaces each attention module of a new `stack`, whose weights are not initialised yet."""
    for layer in stack.layers:
        for name, child in layer.named_children():
            if isinstance(child, BartAttention):
                setattr(layer, name, PlannedAttention(child))
