"""The adapter between the model and its backbone, a BART or an mBART.

It chooses the token layout, the attention plan and the kernels of each pass. The model sees none of these choices.
"""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from transformers import Cache
from transformers.modeling_outputs import BaseModelOutput, BaseModelOutputWithPastAndCrossAttentions
from transformers.models.bart.modeling_bart import BartDecoder, BartEncoder
from transformers.utils import ModelOutput, TransformersKwargs

from .backbone_attention import (
    CachedPlan,
    KeysAndValues,
    PackedPlan,
    create_attention_bias,
    get_compute_dtype,
    install_planned_attention,
    project_keys_and_values,
)
from .backbone_cpu_kernels import use_fast_linear_kernels
from .backbone_cuda_attention import exclude_cudnn_attention
from .backbone_mbart import BartDecoderLayer, BartEncoderLayer
from .backbone_packing import (
    TokenLayout,
    build_text_mask,
    can_read_values,
    create_layout,
    find_first_copies,
    get_target_mask,
    map_length_groups,
)
from .configuration_hhrrs import HHRRSConfig
from .layers import pool_states
from .reviews import UserInputError

PROMPT_LEARNING_MESSAGE = "HHRRS does not support PEFT's prompt tuning, prefix tuning or p-tuning. Use LoRA."
RECORD_OPTIONS = ("output_attentions", "output_hidden_states")
# The cache is among these, under whichever name this release of transformers gives it.
DECODER_OPTIONS = {
    *inspect.signature(BartDecoder.forward).parameters,
    *TransformersKwargs.__annotations__,
    "past_key_values",
}


class BackboneEncoder(BartEncoder):
    """The backbone's encoder, which encodes reviews as token states and history texts as vectors."""

    config: HHRRSConfig
    layer_norm: nn.Module

    def __init__(self, config: HHRRSConfig) -> None:
        super().__init__(config)
        _adapt_stack(self, BartEncoderLayer)

    def encode_reviews(
        self,
        input_ids: Tensor | None,
        *,
        inputs_embeds: Tensor | None,
        token_mask: Tensor,  # (batch, tokens), False for padding
        pair_mask: Tensor,  # (batch, queries or 1, keys), set where a token attends to another
        **record_options: bool | None,
    ) -> BaseModelOutput:
        """Computes the states (batch, tokens, hidden) of `input_ids` or `inputs_embeds`, arbitrary at padding."""
        with exclude_cudnn_attention(token_mask.device, self.layers):
            if input_ids is not None and not any(record_options.values()):
                states = self._encode_packed(input_ids, token_mask, pair_mask)
                return BaseModelOutput(last_hidden_state=self.layer_norm(states))
            outputs = BartEncoder.forward(
                self,
                input_ids=input_ids,
                attention_mask=create_attention_bias(pair_mask, self.layernorm_embedding.weight.dtype),
                inputs_embeds=inputs_embeds,
                return_dict=True,
                **record_options,
            )
        _normalize_last_state(self, outputs)
        return outputs

    def _encode_packed(self, token_ids: Tensor, token_mask: Tensor, pair_mask: Tensor) -> Tensor:
        def encode_group(rows: Tensor, width: int) -> Tensor:
            layout = create_layout(token_mask[rows, :width])
            group_pair_mask = pair_mask[rows, :width, :width]
            states = self._run_layers(token_ids[rows, :width], layout, group_pair_mask, _sample_layers(self))
            return nn.functional.pad(states, (0, 0, 0, token_ids.shape[1] - width))

        with use_fast_linear_kernels(token_ids):
            if can_read_values(token_ids):
                return map_length_groups(encode_group, token_mask)
            return self._run_layers(token_ids, create_layout(token_mask), pair_mask, _sample_layers(self))

    def encode_texts(self, token_ids: Tensor, sources: Tensor | None = None, capacity: int | None = None) -> Tensor:
        """Computes a vector (..., hidden) for each text (..., tokens). Equal texts pass through the layers once.

        Args:
            sources, capacity: The `history_sources` and `history_capacity` of `plan_packing`.
        """
        texts = token_ids.flatten(0, -2)
        mask = build_text_mask(self.config, texts)
        with (
            torch.set_grad_enabled(torch.is_grad_enabled() and self.config.history_gradients),
            use_fast_linear_kernels(texts),
            exclude_cudnn_attention(texts.device, self.layers),
        ):
            if sources is not None:
                is_first_copy = sources.flatten() == torch.arange(len(texts), device=texts.device)
                layout = create_layout(mask & is_first_copy[:, None], capacity)
                vectors = self._pool_texts(texts, mask, layout).index_select(0, sources.flatten())
            elif self.config.history_encoder_layers and can_read_values(texts):
                vectors = self._pool_distinct_texts(texts, mask)
            else:
                vectors = self._pool_texts(texts, mask, TokenLayout(*texts.shape))
        return vectors.unflatten(0, token_ids.shape[:-1])

    def _pool_distinct_texts(self, texts: Tensor, mask: Tensor) -> Tensor:
        """Calls `_pool_texts` with shapes that depend on the values of `texts`."""
        distinct_rows, inverse = find_first_copies(texts).unique(return_inverse=True)

        def encode_group(indices: Tensor, width: int) -> Tensor:
            rows = distinct_rows[indices]
            group_mask = mask[rows, :width]
            return self._pool_texts(texts[rows, :width], group_mask, create_layout(group_mask))

        return map_length_groups(encode_group, mask[distinct_rows]).index_select(0, inverse)

    def _pool_texts(self, texts: Tensor, mask: Tensor, layout: TokenLayout) -> Tensor:
        """Computes the vectors (texts, hidden) after `history_encoder_layers` layers, or all where that is -1."""
        depth = self.config.history_encoder_layers
        layers = list(self.layers)[: None if depth < 0 else depth]
        # Reentrant activation checkpointing cannot pass a gradient to a keyword argument.
        if self.config.mean_pooling or not layers or layers[-1].gradient_checkpointing:
            states = self._run_layers(texts, layout, mask[:, None], layers)
        else:  # only the first token is read, so the last layer computes no other
            states = self._run_layers(texts, layout, mask[:, None], layers[:-1])
            dtype, keys = get_compute_dtype(states), layout.pack(states)
            if self.config.backbone_type == "mbart":
                keys = cast(BartEncoderLayer, layers[-1]).self_attn_layer_norm(keys)
            plan = PackedPlan(TokenLayout(len(texts), 1), layout, create_attention_bias(mask[:, None], dtype))
            states = layers[-1](states[:, 0], plan, key_value_states=keys.to(dtype))[:, None]
        if len(layers) == len(self.layers):
            states = self.layer_norm(states)
        return pool_states(self.config, states, mask)

    def _run_layers(self, token_ids: Tensor, layout: TokenLayout, pair_mask: Tensor, layers: list[nn.Module]) -> Tensor:
        """Computes the states (rows, width, hidden) after `layers`, for the tokens in `layout`."""
        states = _embed_tokens(self, layout.pack(token_ids), layout.get_coordinates(token_ids.device)[1])
        plan = PackedPlan(layout, layout, create_attention_bias(pair_mask, get_compute_dtype(states)))
        for layer in layers:
            states = layer(states, plan)
        return layout.unpack(states)


class DecodedTokens(NamedTuple):
    """The result of `BackboneDecoder.decode`."""

    states: Tensor  # (tokens, hidden)
    input_ids: Tensor | None  # (tokens,), or None for `decoder_inputs_embeds`
    layout: TokenLayout  # a row for each review, and a column for each step
    records: Mapping[str, Any]  # the cache, hidden states and attentions, as fields of `Seq2SeqLMOutput`


class SearchCache(NamedTuple):
    """The keys and values that a search's steps attend to. Each tensor has the batch as its first dimension."""

    memory: KeysAndValues
    memory_bias: Tensor  # (batch, 1, 1, memory tokens)
    entries: KeysAndValues  # those of the decoder's own tokens


class BackboneDecoder(BartDecoder):
    """The backbone's decoder, which decodes whole summaries, or a search's next tokens."""

    config: HHRRSConfig
    layer_norm: nn.Module

    def __init__(self, config: HHRRSConfig) -> None:
        super().__init__(config)
        _adapt_stack(self, BartDecoderLayer)

    def decode(
        self,
        input_ids: Tensor | None,
        *,
        memory: Tensor,  # (batch, memory tokens, hidden)
        memory_mask: Tensor,  # (batch, memory tokens)
        labels: Tensor | None,
        skips_padding: bool,
        target_capacity: int | None = None,
        **options: Any,
    ) -> DecodedTokens:
        """Computes the states of `input_ids` (batch, steps).

        Args:
            labels: (batch, steps). With them, no cache is used.
            skips_padding: Whether to leave out the steps after each row's last label.
            target_capacity: That of `plan_packing`.
            options: Those of `DECODER_OPTIONS`.
        """
        caches = [value for value in options.values() if isinstance(value, Cache)]
        if labels is not None and any(cache.get_seq_length() for cache in caches):
            raise UserInputError(f"labels cannot follow a filled cache. {PROMPT_LEARNING_MESSAGE}")
        needs_stock_pass = (
            caches
            or any(options.get(name, getattr(self.config, name)) for name in RECORD_OPTIONS)
            or any(options.get(name) is not None for name in ("attention_mask", "inputs_embeds"))
        )
        memory_bias = create_attention_bias(memory_mask[:, None], memory.dtype)
        with exclude_cudnn_attention(memory.device, self.layers):
            if labels is not None and input_ids is not None and not needs_stock_pass:
                layout = TokenLayout(*labels.shape)
                if skips_padding:
                    layout = create_layout(get_target_mask(labels), target_capacity)
                return self._decode_packed(input_ids, layout, memory, create_layout(memory_mask), memory_bias)
            if labels is not None:
                options["use_cache"] = False
            outputs: BaseModelOutputWithPastAndCrossAttentions = self(
                input_ids, encoder_hidden_states=memory, encoder_attention_mask=memory_bias, return_dict=True, **options
            )
        states = _normalize_last_state(self, outputs)
        layout = TokenLayout(*states.shape[:2])
        records = {
            "decoder_hidden_states": outputs.hidden_states,
            "decoder_attentions": outputs.attentions,
            "cross_attentions": outputs.cross_attentions,
            **{name: value for name, value in outputs.items() if isinstance(value, Cache)},
        }
        return DecodedTokens(
            layout.pack(states), None if input_ids is None else layout.pack(input_ids), layout, records
        )

    def _decode_packed(
        self, input_ids: Tensor, layout: TokenLayout, memory: Tensor, memory_layout: TokenLayout, memory_bias: Tensor
    ) -> DecodedTokens:
        packed_ids = layout.pack(input_ids)
        states = _embed_tokens(self, packed_ids, layout.get_coordinates(input_ids.device)[1])
        memory = memory_layout.pack(memory).to(get_compute_dtype(states))
        self_plan, memory_plan = PackedPlan(layout, layout, None), PackedPlan(layout, memory_layout, memory_bias)
        for layer in _sample_layers(self):
            states = layer(states, self_plan, memory, encoder_attention_mask=memory_plan)
        return DecodedTokens(self.layer_norm(states), packed_ids, layout, records={})

    def create_search_cache(self, memory: Tensor, memory_mask: Tensor, entry_count: int) -> SearchCache:
        """Projects `memory` (batch, tokens, hidden) for each layer, and allocates `entry_count` empty entries."""
        layout, dtype = create_layout(memory_mask), get_compute_dtype(memory)
        packed_memory = layout.pack(memory).to(dtype)
        attentions = [cast(BartDecoderLayer, layer).encoder_attn for layer in self.layers]
        projections = [project_keys_and_values(attention, packed_memory, layout) for attention in attentions]
        keys, _ = projections[0]
        shape = (len(memory), keys.shape[1], entry_count, keys.shape[3])
        entries = [(keys.new_zeros(shape), keys.new_zeros(shape)) for _ in self.layers]
        return SearchCache(projections, create_attention_bias(memory_mask[:, None], dtype), entries)

    def decode_step(
        self,
        token_ids: Tensor,  # (batch, queries)
        cache: SearchCache,
        *,
        positions: Tensor,  # (queries or 1,)
        write_indices: Tensor,  # (queries,), the cache entry of each query's own keys and values
        cache_mask: Tensor,  # (batch or 1, queries, entries), set where a query attends to an entry
    ) -> Tensor:
        """Computes the states (batch, queries, hidden) of `token_ids`, and adds their entries to `cache`."""
        layout = TokenLayout(*token_ids.shape)
        states = _embed_tokens(self, token_ids.flatten(), positions.expand_as(token_ids).flatten())
        bias = create_attention_bias(cache_mask, cache.memory_bias.dtype)
        self_plan = CachedPlan(layout, cache.entries, bias, write_indices)
        memory_plan = CachedPlan(layout, cache.memory, cache.memory_bias)
        for layer in self.layers:
            # The third argument only switches cross-attention on: the memory's keys and values are in the plan.
            states = layer(states, self_plan, states, encoder_attention_mask=memory_plan)
        return layout.unpack(self.layer_norm(states))


_Stack = BackboneEncoder | BackboneDecoder


def _adapt_stack(stack: _Stack, mbart_layer_class: type[BartEncoderLayer | BartDecoderLayer]) -> None:
    """Gives a new `stack` its backbone's layers and final normalisation, and the attention that follows plans."""
    stack.layer_norm = nn.Identity()
    if stack.config.backbone_type == "mbart":
        stack.layers = nn.ModuleList(mbart_layer_class(stack.config, index) for index in range(len(stack.layers)))
        stack.layer_norm = nn.LayerNorm(stack.config.d_model)
    install_planned_attention(stack.layers)


def _normalize_last_state(stack: _Stack, outputs: ModelOutput) -> Tensor:
    """Applies the final normalisation, which BART's own pass lacks, to `outputs` in place. Returns the new states."""
    outputs["last_hidden_state"] = states = stack.layer_norm(outputs["last_hidden_state"])
    if "hidden_states" in outputs:
        outputs["hidden_states"] = (*outputs["hidden_states"][:-1], states)
    return states


def _embed_tokens(stack: _Stack, token_ids: Tensor, positions: Tensor) -> Tensor:
    """Computes the first layer's input (tokens, hidden), from `token_ids` and their `positions`, both (tokens,)."""
    states = stack.embed_tokens(token_ids) + stack.embed_positions(token_ids, position_ids=positions)[0]
    return nn.functional.dropout(stack.layernorm_embedding(states), cast(float, stack.dropout), stack.training)


def _sample_layers(stack: _Stack) -> list[nn.Module]:
    """Returns the layers that LayerDrop keeps for one pass."""
    if not (stack.training and stack.layerdrop):
        return list(stack.layers)
    return [layer for layer in stack.layers if torch.rand([]) >= stack.layerdrop]
