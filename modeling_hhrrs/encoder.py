"""Everything that is computed once per review: its token states, both graphs, and its rating."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput
from transformers.models.bart.modeling_bart import BartEncoder

from .backbone_attention import (
    PackedPlan,
    create_attention_bias,
    embed_tokens,
    get_compute_dtype,
    install_planned_attention,
    sample_layers,
)
from .backbone_cpu_kernels import use_fast_linear_kernels
from .backbone_cuda_attention import exclude_cudnn_attention
from .backbone_packing import TokenLayout, can_read_values, create_layout, find_first_copies, map_length_groups
from .configuration_hhrrs import HHRRSConfig
from .history_graph import EdgeFunction, EncodedHistories, ReviewGraphs, get_builtin_edge_types
from .history_memory import MemoryNetwork
from .layers import (
    Dense,
    NewLayer,
    ZeroDense,
    create_rating_classifier,
    masked_mean,
    masked_softmax,
    select_entity_types,
)
from .reviews import ENTITY_TYPES, UserInputError

PROMPT_LEARNING_MESSAGE = "HHRRS does not support PEFT's prompt tuning, prefix tuning or p-tuning. Use LoRA."
# Added to a history's length in `RatingBias`, which shrinks the statistics of a short history towards zero.
_RATING_PSEUDOCOUNT = 3


@dataclass
class HHRRSEncoderOutput(BaseModelOutput):
    """The encoder's output. An optional field is None where its module is switched off or its input is absent.

    Args:
        last_hidden_state: (batch, tokens, hidden), the decoder's memory.
        memory_mask: (batch, tokens), the tokens that the decoder attends to.
        review_ids: (batch, tokens), `input_ids` with padding in place of the earlier summaries.
        nodes: (batch, graphs, nodes, hidden), the RGCN's output, or the memory network's.
        node_mask: (batch, graphs, nodes).
        node_memory: (batch, graphs, nodes, 2 * hidden), the graph attention's keys and values.
        read_weights: (batch, entity types, history), the memory network's attention in its last hop.
        summaries: (batch, entity types, tokens), the token ids that the phrase bias counts.
        sentiment: (batch, hidden), the paper's z.
        rating_logits: (batch, rating scale). Under `joint_rating_head`, the model's `compute_rating_logits` gives them.
    """

    # These two are always set, but `ModelOutput` requires a default of None.
    last_hidden_state: Tensor = None  # type: ignore[assignment]
    memory_mask: Tensor = None  # type: ignore[assignment]
    review_ids: Tensor | None = None
    nodes: Tensor | None = None
    node_mask: Tensor | None = None
    node_memory: Tensor | None = None
    read_weights: Tensor | None = None
    summaries: Tensor | None = None
    sentiment: Tensor | None = None
    rating_logits: Tensor | None = None


class _GraphInputs(NamedTuple):
    """The inputs from which the graphs are built, for the entity types that the model reads."""

    token_ids: Tensor  # (batch, entity types, history, tokens)
    ratings: Tensor  # (batch, entity types, history)
    order: Tensor  # (batch, entity types, history)
    id_digests: Tensor  # (batch, entity types)
    summary_ids: Tensor | None  # (batch, entity types, history, tokens)


class RatingBias(nn.Module):
    """A shift of each rating's logit, from that rating's count and the mean rating in each history."""

    def __init__(self, config: HHRRSConfig) -> None:
        super().__init__()
        self.output = ZeroDense(3 * len(config.entity_types), 1)

    def forward(self, counts: Tensor) -> Tensor:
        """(batch, entity types, rating scale) to (batch, rating scale)."""
        levels = torch.linspace(-2, 2, counts.shape[-1], device=counts.device)
        fractions = counts / (counts.sum(-1, keepdim=True) + _RATING_PSEUDOCOUNT)
        mean_levels = (fractions * levels).sum(-1, keepdim=True)
        # This feature lets the layer learn an offset for the mean.
        total_fractions = fractions.sum(-1, keepdim=True)
        features = torch.cat([counts.log1p(), mean_levels * levels, total_fractions * levels], dim=1).mT
        return self.output(features.to(self.output.weight.dtype))[..., 0]


class SentimentHead(nn.Module):
    """Attentive pooling of the review vector and each graph's mean into z, and the rating classifier on z."""

    def __init__(self, config: HHRRSConfig) -> None:
        super().__init__()
        hidden_size, source_count = config.d_model, 1 + config.num_graphs
        has_rating_bias = config.rating_task and config.rating_bias and config.entity_types
        self.review_norm = nn.LayerNorm(hidden_size)
        self.scores = Dense(source_count * hidden_size, source_count) if source_count > 1 else None
        self.from_counts = RatingBias(config) if has_rating_bias else None
        self.classifier = create_rating_classifier(config) if config.has_encoder_rating_head else None

    def forward(
        self,
        review_vectors: Tensor,  # (batch, hidden)
        *,
        nodes: Tensor | None,
        node_mask: Tensor | None,
        rating_counts: Tensor | None,
    ) -> tuple[Tensor, Tensor | None]:
        """z (batch, hidden), and the rating logits (batch, rating scale)."""
        sentiment = self.review_norm(review_vectors)
        if self.scores is not None and nodes is not None and node_mask is not None:
            # (batch, 1 + graphs, hidden)
            sources = torch.cat([sentiment[:, None], masked_mean(nodes, node_mask)], dim=1)
            source_mask = nn.functional.pad(node_mask.any(-1), (1, 0), value=True)
            # Unscaled, a few optimiser steps would saturate the softmax on one source.
            weights = masked_softmax(self.scores(sources.flatten(1)) * sentiment.shape[-1] ** -0.5, source_mask)
            sentiment = (weights[..., None] * sources).sum(1)
        if self.classifier is None:
            return sentiment, None
        logits = self.classifier(sentiment)
        if self.from_counts is not None and rating_counts is not None:
            logits = logits + self.from_counts(rating_counts)
        return sentiment, logits


def get_repeated_token_mask(config: HHRRSConfig, token_ids: Tensor, summary_ids: Tensor) -> Tensor:
    """Which `token_ids` (batch, tokens) are <s> or </s>, or occur more than once in `summary_ids` (batch, any)."""
    counts = token_ids.new_zeros(len(token_ids), config.vocab_size)
    counts.scatter_add_(1, summary_ids, torch.ones_like(summary_ids))
    return (counts.gather(1, token_ids) > 1) | (token_ids == config.bos_token_id) | (token_ids == config.eos_token_id)


class HHRRSEncoder(BartEncoder):
    """BART's encoder, shared by the review and both histories, with the graphs and the rating head on top.

    Args:
        edge_types: The graphs' edge types. By default, those that `config` enables.
    """

    config: HHRRSConfig

    if TYPE_CHECKING:  # `nn.Module.__call__` is untyped

        def __call__(self, *args: object, **kwargs: object) -> HHRRSEncoderOutput: ...

    def __init__(self, config: HHRRSConfig, edge_types: Mapping[str, EdgeFunction] | None = None) -> None:
        super().__init__(config)
        install_planned_attention(self)
        if edge_types is None:
            edge_types = get_builtin_edge_types(config)
        self.graphs = ReviewGraphs(config, edge_types) if config.entity_types and not config.memory_network else None
        self.memory_network = MemoryNetwork(config) if config.memory_network else None
        self.sentiment = SentimentHead(config) if config.has_encoder_rating_head or config.sentiment_gate else None
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, NewLayer):
            module.reset_parameters()
        else:
            super()._init_weights(module)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        *,
        review_mask: Tensor | None = None,
        history_input_ids: Tensor | None = None,
        history_ratings: Tensor | None = None,
        history_order: Tensor | None = None,
        id_digests: Tensor | None = None,
        history_summary_ids: Tensor | None = None,
        history_rating_counts: Tensor | None = None,
        node_summary_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        history_sources: Tensor | None = None,
        history_capacity: int | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
    ) -> HHRRSEncoderOutput:
        """The arguments are those of `HHRRSForConditionalGeneration.forward`."""
        config = self.config
        token_mask = _get_token_mask(input_ids, inputs_embeds, attention_mask)
        if review_mask is not None and review_mask.shape != token_mask.shape:
            raise UserInputError(
                f"review_mask has the shape {tuple(review_mask.shape)}, but the input has {tuple(token_mask.shape)}. "
                + PROMPT_LEARNING_MESSAGE
            )
        has_summaries = review_mask is not None and config.customer_graph
        review_mask = token_mask if review_mask is None else review_mask.bool()
        if not has_summaries:  # a model without the customer's graph must not read that history as tokens
            token_mask = review_mask
        pair_mask = token_mask[:, None]  # (batch, queries or 1, keys)
        if has_summaries and config.isolated_review:  # the review attends to itself, and the summaries to all tokens
            pair_mask = torch.where(review_mask[..., None], review_mask[:, None], pair_mask)

        hidden_states = attentions = None
        with exclude_cudnn_attention(token_mask.device, self.layers):
            if input_ids is not None and not (output_attentions or output_hidden_states):
                memory = self._encode_reviews(input_ids, token_mask, pair_mask)
            else:
                outputs = super().forward(
                    input_ids=input_ids,
                    attention_mask=create_attention_bias(pair_mask, self.layernorm_embedding.weight.dtype),
                    inputs_embeds=inputs_embeds,
                    output_attentions=output_attentions,
                    output_hidden_states=output_hidden_states,
                    return_dict=True,
                )
                memory, hidden_states, attentions = outputs.last_hidden_state, outputs.hidden_states, outputs.attentions

        memory_mask = token_mask
        if has_summaries and config.habits_only:
            if input_ids is not None:
                memory_mask = token_mask & self._build_habit_mask(input_ids, review_mask, history_summary_ids)
            elif (token_mask & ~review_mask).any():
                raise UserInputError("With earlier summaries, the encoder needs input_ids, not inputs_embeds.")

        review_ids = None if input_ids is None else input_ids.masked_fill(~review_mask, config.pad_token_id)
        histories, summary_ids, rating_counts = EncodedHistories(), None, None
        if config.entity_types:
            history = self._select_graph_inputs(
                token_mask,
                token_ids=history_input_ids,
                ratings=history_ratings,
                order=history_order,
                ids=id_digests,
                summary_ids=node_summary_ids,
            )
            text_vectors = self._encode_histories(history.token_ids, sources=history_sources, capacity=history_capacity)
            if self.graphs is not None:
                histories = self.graphs(
                    text_vectors,
                    ratings=history.ratings,
                    order=history.order,
                    mask=history.token_ids[..., 0] != config.pad_token_id,
                    id_digests=history.id_digests,
                )
            else:
                histories = self._read_memory(review_ids, text_vectors, history)
            if history_summary_ids is not None:
                summary_ids = select_entity_types(config, history_summary_ids)
            if history_rating_counts is not None:
                rating_counts = select_entity_types(config, history_rating_counts)

        sentiment = rating_logits = None
        if self.sentiment is not None:
            sentiment, rating_logits = self.sentiment(
                self._pool_states(memory, review_mask),
                nodes=histories.nodes,
                node_mask=histories.node_mask,
                rating_counts=rating_counts,
            )
        return HHRRSEncoderOutput(
            last_hidden_state=memory,
            hidden_states=hidden_states,
            attentions=attentions,
            memory_mask=memory_mask,
            review_ids=review_ids,
            **histories._asdict(),
            summaries=summary_ids,
            sentiment=sentiment,
            rating_logits=rating_logits,
        )

    def _build_habit_mask(self, input_ids: Tensor, review_mask: Tensor, history_summary_ids: Tensor | None) -> Tensor:
        """The review's tokens, and those that the customer repeats in the appended summaries or in the long history."""
        appended_ids = input_ids.masked_fill(review_mask, self.config.pad_token_id)
        mask = review_mask | get_repeated_token_mask(self.config, input_ids, appended_ids)
        if history_summary_ids is None:
            return mask
        customer_summary_ids = history_summary_ids[:, ENTITY_TYPES.index("customer")]
        return mask | get_repeated_token_mask(self.config, input_ids, customer_summary_ids)

    def _select_graph_inputs(
        self,
        token_mask: Tensor,
        *,
        token_ids: Tensor | None,
        ratings: Tensor | None,
        order: Tensor | None,
        ids: Tensor | None,
        summary_ids: Tensor | None,
    ) -> _GraphInputs:
        """Without `token_ids`, each row of `token_mask` gets empty histories and unknown ids."""
        if token_ids is None:
            ratings = order = token_mask.new_zeros((len(token_mask), len(ENTITY_TYPES), 1), dtype=torch.long)
            token_ids, ids = ratings[..., None] + self.config.pad_token_id, ratings[..., 0]
            summary_ids = token_ids
        elif ratings is None or order is None or ids is None:
            raise UserInputError("history_input_ids must come with history_ratings, history_order and id_digests.")
        return _GraphInputs(
            token_ids=select_entity_types(self.config, token_ids),
            ratings=select_entity_types(self.config, ratings),
            order=select_entity_types(self.config, order),
            id_digests=select_entity_types(self.config, ids),
            summary_ids=None if summary_ids is None else select_entity_types(self.config, summary_ids),
        )

    def _read_memory(self, review_ids: Tensor | None, text_vectors: Tensor, history: _GraphInputs) -> EncodedHistories:
        """The review is encoded as the earlier reviews are, so that their similarity needs no training."""
        assert self.memory_network is not None
        if review_ids is None:
            raise UserInputError("With memory_network=True, the encoder needs input_ids, not inputs_embeds.")
        if history.summary_ids is None:
            raise UserInputError(
                "With memory_network=True, history_input_ids must come with node_summary_ids. "
                "Create the processor with separate_summaries=True."
            )
        return self.memory_network(
            self._encode_histories(review_ids),
            text_vectors=text_vectors,
            summary_vectors=self._encode_histories(history.summary_ids),
            mask=history.summary_ids[..., 0] != self.config.pad_token_id,
            id_digests=history.id_digests,
        )

    def _pool_states(self, states: Tensor, mask: Tensor) -> Tensor:
        return masked_mean(states, mask) if self.config.mean_pooling else states[:, 0]

    def _encode_reviews(self, token_ids: Tensor, mask: Tensor, pair_mask: Tensor) -> Tensor:
        """BART's states (batch, tokens, hidden). Those of padding are arbitrary."""

        def encode_group(rows: Tensor, width: int) -> Tensor:
            layout = create_layout(mask[rows, :width])
            group_pair_mask = pair_mask[rows, :width, :width]
            states = self._run_layers(token_ids[rows, :width], layout, group_pair_mask, sample_layers(self))
            return nn.functional.pad(states, (0, 0, 0, token_ids.shape[1] - width))

        with use_fast_linear_kernels(token_ids):
            if can_read_values(token_ids):
                return map_length_groups(encode_group, mask)
            return self._run_layers(token_ids, create_layout(mask), pair_mask, sample_layers(self))

    def _encode_histories(
        self, token_ids: Tensor, sources: Tensor | None = None, capacity: int | None = None
    ) -> Tensor:
        """A vector (..., hidden) for each history text (..., tokens). Equal texts pass through the layers once.

        Args:
            sources, capacity: The `history_sources` and `history_capacity` of `plan_packing`.
        """
        texts = token_ids.flatten(0, -2)
        mask = (texts != self.config.pad_token_id) | (torch.arange(texts.shape[1], device=texts.device) == 0)
        with (
            torch.set_grad_enabled(torch.is_grad_enabled() and self.config.history_gradients),
            use_fast_linear_kernels(texts),
            exclude_cudnn_attention(texts.device, self.layers),
        ):
            if sources is not None:
                is_first_copy = sources.flatten() == torch.arange(len(texts), device=texts.device)
                layout = create_layout(mask & is_first_copy[:, None], capacity)
                vectors = self._encode_history_texts(texts, mask, layout).index_select(0, sources.flatten())
            elif self.config.history_encoder_layers and can_read_values(texts):
                vectors = self._encode_distinct_texts(texts, mask)
            else:
                vectors = self._encode_history_texts(texts, mask, TokenLayout(*texts.shape))
        return vectors.unflatten(0, token_ids.shape[:-1])

    def _encode_distinct_texts(self, texts: Tensor, mask: Tensor) -> Tensor:
        """As `_encode_history_texts`, with shapes that depend on the values of `texts`."""
        distinct_rows, inverse = find_first_copies(texts).unique(return_inverse=True)

        def encode_group(indices: Tensor, width: int) -> Tensor:
            rows = distinct_rows[indices]
            group_mask = mask[rows, :width]
            return self._encode_history_texts(texts[rows, :width], group_mask, create_layout(group_mask))

        return map_length_groups(encode_group, mask[distinct_rows]).index_select(0, inverse)

    def _encode_history_texts(self, texts: Tensor, mask: Tensor, layout: TokenLayout) -> Tensor:
        """The vectors (texts, hidden) after the first `history_encoder_layers` layers, or all where that is -1."""
        depth = self.config.history_encoder_layers
        layers = list(self.layers)[: None if depth < 0 else depth]
        # Reentrant activation checkpointing cannot pass a gradient to a keyword argument.
        if self.config.mean_pooling or not layers or layers[-1].gradient_checkpointing:
            return self._pool_states(self._run_layers(texts, layout, mask[:, None], layers), mask)
        # Only the first token is read, so the last layer computes no other.
        states = self._run_layers(texts, layout, mask[:, None], layers[:-1])
        dtype = get_compute_dtype(states)
        plan = PackedPlan(TokenLayout(len(texts), 1), layout, create_attention_bias(mask[:, None], dtype))
        return layers[-1](states[:, 0], plan, key_value_states=layout.pack(states).to(dtype))

    def _run_layers(self, token_ids: Tensor, layout: TokenLayout, pair_mask: Tensor, layers: list[nn.Module]) -> Tensor:
        """The states (rows, width, hidden) after `layers`, computed for the tokens in `layout`."""
        states = embed_tokens(self, layout.pack(token_ids), layout.get_coordinates(token_ids.device)[1])
        plan = PackedPlan(layout, layout, create_attention_bias(pair_mask, get_compute_dtype(states)))
        for layer in layers:
            states = layer(states, plan)
        return layout.unpack(states)


def _get_token_mask(input_ids: Tensor | None, inputs_embeds: Tensor | None, attention_mask: Tensor | None) -> Tensor:
    """The boolean mask (batch, tokens) of the tokens that are not padding."""
    tokens = [tensor for tensor in (input_ids, inputs_embeds) if tensor is not None]
    if len(tokens) != 1:
        raise UserInputError(f"Pass either input_ids or inputs_embeds, got {'both' if tokens else 'neither'}.")
    if attention_mask is None:
        return tokens[0].new_ones(tokens[0].shape[:2], dtype=torch.bool)
    return attention_mask.bool()
