"""HHRRS: "Towards Personalized Review Summarization by Modeling Historical Reviews from Customer and Product
Separately" (arXiv 2301.11682). docs/model.md gives the equations."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self, cast

import torch
from torch import Tensor, nn
from transformers import BartForConditionalGeneration, Cache, GenerationConfig, GenerationMixin
from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions, Seq2SeqLMOutput
from transformers.models.bart.modeling_bart import BartDecoder
from transformers.utils import TransformersKwargs, can_return_tuple

from .backbone_attention import (
    PackedPlan,
    create_attention_bias,
    embed_tokens,
    get_compute_dtype,
    install_planned_attention,
    sample_layers,
)
from .backbone_cpu_kernels import Int8Linear, check_int8_support, quantize_linears
from .backbone_cuda_attention import exclude_cudnn_attention
from .backbone_cuda_graphs import GraphCache
from .backbone_packing import TokenLayout, create_layout, get_target_mask
from .checkpoint import CheckpointMixin
from .configuration_hhrrs import HHRRSConfig
from .encoder import PROMPT_LEARNING_MESSAGE, HHRRSEncoder, HHRRSEncoderOutput
from .fusion import Fusion, PhraseBias
from .generation import check_adapter_type, generate_summaries
from .generation_options import RECORD_OPTIONS
from .history_graph import EdgeFunction, get_builtin_edge_types
from .layers import IGNORE_INDEX, NewLayer, masked_mean
from .losses import (
    _DISABLED_TERM,
    LossInputs,
    LossTerm,
    _compute_zero_loss,
    _count_nothing,
    _count_rated_summaries,
    _count_summaries,
    compute_contrastive_loss,
    compute_inconsistency_loss,
    compute_ordinal_loss,
    count_label_tokens,
    count_rating_labels,
)
from .pipeline_hhrrs import HHRRSPipeline  # noqa: F401  (only imported files are saved with a checkpoint)
from .rating_heads import JointRatingHead, SummaryViewHead
from .reviews import UserInputError
from .scoring_statistics import SummaryStatistics

# The cache is among these, under whichever name this release of transformers gives it.
_DECODER_ARGUMENTS = {
    *inspect.signature(BartDecoder.forward).parameters,
    *TransformersKwargs.__annotations__,
    "past_key_values",
}
_STOCK_GENERATE_SIGNATURE = inspect.signature(GenerationMixin.generate)


def balance_logits(logits: Tensor, prior: list[float]) -> Tensor:
    """The rating logits under a uniform prior. A rating that the training data lack gets -inf."""
    fractions = logits.new_tensor(prior)
    return (logits - fractions.log()).masked_fill(fractions == 0, -torch.inf)


@dataclass
class HHRRSOutput(Seq2SeqLMOutput):
    """BART's output, where `loss` is the weighted total of all terms.

    Args:
        rating_logits: (batch, rating scale). Class 0 is rating 1.
        loss_sums: (batch, terms), each review's sum of each term of `get_loss_terms`.
        loss_counts: (batch, terms), each review's number of targets for each term.
        history_attention: (batch, steps, graphs, nodes), the graph attention weights, averaged over the heads.
        encoder_outputs: `generate` takes this, so that nothing is encoded twice.
    """

    rating_logits: Tensor | None = None
    loss_sums: Tensor | None = None
    loss_counts: Tensor | None = None
    history_attention: Tensor | None = None
    encoder_outputs: HHRRSEncoderOutput | None = None


class HHRRSForConditionalGeneration(CheckpointMixin, BartForConditionalGeneration, GenerationMixin):
    """Generates a review's summary in its customer's style, and predicts its rating.

    A subclass adds a loss term by overriding `get_loss_terms`, and an edge type by overriding `get_edge_types`.
    """

    config: HHRRSConfig
    # Tells the stock Trainer that `loss` is a mean, which it must divide under gradient accumulation.
    accepts_loss_kwargs = False
    _supports_flash_attn = False
    _supports_flex_attn = False
    _can_compile_fullgraph = False
    # Whether prediction on a GPU replays CUDA graphs.
    use_cuda_graphs = False
    # Set by `HHRRSTrainer`, which records the training reviews and fits the state that depends on them.
    is_training_recorded = False
    # Whether `config.has_unrecorded_training` is set only because an adapter was added, which may have been trained.
    is_recorded_before_adapter = False
    summary_statistics: SummaryStatistics | None

    if TYPE_CHECKING:
        # The hook of `nn.Module` would make a type checker accept any misspelt attribute.
        __getattr__ = object.__getattribute__

        def __call__(self, *args: object, **kwargs: object) -> HHRRSOutput: ...

        def get_encoder(self, modality: str | None = None) -> HHRRSEncoder: ...

        def get_decoder(self) -> BartDecoder: ...

    def __init__(self, config: HHRRSConfig) -> None:
        config.validate_ranges()
        super().__init__(config)
        self.model.encoder = HHRRSEncoder(config, self.get_edge_types())
        install_planned_attention(self.model.decoder)
        self.graph_cache = GraphCache()
        self.fusion = Fusion(config) if config.entity_types or config.sentiment_gate else None
        self.phrases = PhraseBias(config) if config.entity_types and config.phrase_bias else None
        self.summary_view = SummaryViewHead(config) if config.dual_view else None
        self.joint_head = JointRatingHead(config) if config.joint_rating_head else None
        self.summary_statistics = SummaryStatistics(config) if config.has_summary_statistics else None
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, NewLayer):
            module.reset_parameters()
        else:
            super()._init_weights(module)

    def __setattr__(self, name: str, value: Tensor | nn.Module | object) -> None:
        if name == "peft_config":  # PEFT sets it when it adds an adapter, which may later be merged without a trace
            was_recorded = not self.config.has_unrecorded_training
            self._mark_unrecorded_training()
            self.is_recorded_before_adapter = was_recorded
        super().__setattr__(name, cast(Tensor, value))

    def train(self, mode: bool = True) -> Self:
        if not self.config.has_summary_statistics:  # a DataParallel replica, which shares the config, discarded them
            self.summary_statistics = None
        super().train(mode)
        return self

    def set_summary_statistics(self, statistics: SummaryStatistics | None) -> None:
        self.summary_statistics = statistics
        self.config.has_summary_statistics = statistics is not None

    def _mark_unrecorded_training(self, *hook_arguments: object) -> None:
        """Deletes the summary statistics, the confidence and the rating prior, which other weights would not fit."""
        self.config.has_unrecorded_training, self.is_recorded_before_adapter = True, False
        self.set_summary_statistics(None)
        self.config.confidence_weights = self.config.confidence_coverage = self.config.rating_prior = None
        self.config.is_rating_only = False

    def get_edge_types(self) -> dict[str, EdgeFunction]:
        """The graphs' edge types, by name. To add one, override this method and extend the result of `super()`.

        `__init__` calls it once, and each RGCN layer gets a weight matrix for each edge type, in this order. The
        functions are stored in the encoder, so for the model to be picklable they must be defined at module level.
        """
        return get_builtin_edge_types(self.config)

    @can_return_tuple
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
        labels: Tensor | None = None,
        rating_labels: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
        decoder_attention_mask: Tensor | None = None,
        encoder_outputs: HHRRSEncoderOutput | None = None,
        inputs_embeds: Tensor | None = None,
        decoder_inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        smoothing: float = 0.0,
        return_logits: bool = True,
        history_sources: Tensor | None = None,
        history_capacity: int | None = None,
        target_capacity: int | None = None,
        missing_history: Tensor | None = None,
        summary_mask: Tensor | None = None,
        **kwargs: object,
    ) -> HHRRSOutput:
        """Takes the output of `HHRRSProcessor`, or of the plain tokenizer for reviews with no history.

        With neither `labels` nor decoder inputs, the decoder takes its first step only. A dimension of size 2 holds
        the customer's value, then the product's. The arguments that are not listed are BART's.

        Args:
            input_ids: (batch, tokens), the review followed by the customer's earlier ratings and summaries.
            review_mask: (batch, tokens), set for the review's own tokens.
            history_input_ids: (batch, 2, history, tokens), the text of each graph node.
            history_ratings: (batch, 2, history), 0 where unrated.
            history_order: (batch, 2, history), each node's rank in time among both histories.
            id_digests: (batch, 2), 0 where there is no id.
            history_summary_ids: (batch, 2, tokens), each long history's summaries, concatenated.
            history_rating_counts: (batch, 2, rating scale), each rating's count in each long history.
            node_summary_ids: (batch, 2, history, tokens), the summary of each node, for the memory network.
            labels: (batch, steps), -100 where there is no target.
            rating_labels: (batch,), the rating minus 1, or -100 where unrated. It needs `labels`.
            smoothing: The label smoothing factor of the generation loss. (The Trainer would take a parameter with
                "label" in its name for a label.)
            return_logits: If False, the decoder skips the padding of `labels`, and `logits` is None.
            history_sources, history_capacity, target_capacity: Added by `plan_packing`, for static shapes.
            missing_history: Added by the processor where it had ids, but no table to look them up in.
            summary_mask: (batch, steps), the decoder's steps that the joint rating head reads. By default, it reads
                those of `labels` in training, and otherwise its own greedy summary.
        """
        kwargs.pop("tokenizer", None)  # transformers' `generate` passes on the one that `stop_strings` needs
        if unknown_names := kwargs.keys() - _DECODER_ARGUMENTS:
            raise TypeError(f"HHRRS has no input named {', '.join(sorted(unknown_names))}.")
        if labels is None and rating_labels is not None:
            raise UserInputError(
                "HHRRS got rating_labels without labels. The stock Trainer removes labels under label_smoothing_factor "
                "or compute_loss_func, and would then drop the rating and contrastive losses: use HHRRSTrainer, which "
                "supports both arguments. For the rating loss alone, pass labels filled with -100."
            )
        if summary_mask is not None and self.joint_head is None:
            raise UserInputError("summary_mask needs joint_rating_head=True, but it is false.")
        if missing_history is not None and self.training and self.config.entity_types:
            raise UserInputError(
                "These training reviews have ids but no histories, and processor.history is None. Set "
                "processor.history = ReviewTable(training_reviews), or use HHRRSTrainer, which does so. To train "
                "without histories, set processor.history = ReviewTable()."
            )
        if labels is not None and any(isinstance(value, Cache) and value.get_seq_length() for value in kwargs.values()):
            raise UserInputError(f"labels cannot follow a filled cache. {PROMPT_LEARNING_MESSAGE}")
        if self.training and torch.is_grad_enabled() and not self.is_training_recorded:
            self._mark_unrecorded_training()
        encoder_inputs = {
            "input_ids": input_ids,
            "attention_mask": attention_mask,
            "review_mask": review_mask,
            "history_input_ids": history_input_ids,
            "history_ratings": history_ratings,
            "history_order": history_order,
            "id_digests": id_digests,
            "history_summary_ids": history_summary_ids,
            "history_rating_counts": history_rating_counts,
            "node_summary_ids": node_summary_ids,
            "inputs_embeds": inputs_embeds,
        }
        record_options = {name: kwargs.get(name, getattr(self.config, name)) for name in RECORD_OPTIONS}
        encoded: HHRRSEncoderOutput = encoder_outputs or self.model.encoder(
            **encoder_inputs, **record_options, history_sources=history_sources, history_capacity=history_capacity
        )
        memory = encoded.last_hidden_state
        if decoder_input_ids is None and decoder_inputs_embeds is None:
            targets = memory.new_zeros((len(memory), 1), dtype=torch.long) if labels is None else labels
            decoder_input_ids = self.prepare_decoder_input_ids_from_labels(targets)

        needs_stock_decoder = (
            any(record_options.values())
            or any(isinstance(value, Cache) for value in kwargs.values())
            or decoder_attention_mask is not None
            or decoder_inputs_embeds is not None
        )
        with exclude_cudnn_attention(memory.device, self.model.decoder.layers):
            if labels is not None and decoder_input_ids is not None and not needs_stock_decoder:
                layout = TokenLayout(*labels.shape)
                if not return_logits:
                    layout = create_layout(get_target_mask(labels), target_capacity)
                states = self._decode_packed(decoder_input_ids, layout, encoded)
                decoded = BaseModelOutputWithPastAndCrossAttentions(last_hidden_state=states)
            else:
                decoded = self.model.decoder(
                    input_ids=decoder_input_ids,
                    attention_mask=decoder_attention_mask,
                    encoder_hidden_states=memory,
                    encoder_attention_mask=create_attention_bias(encoded.memory_mask[:, None], memory.dtype),
                    inputs_embeds=decoder_inputs_embeds,
                    use_cache=use_cache if labels is None else False,
                    return_dict=True,
                    **kwargs,
                )
                layout = TokenLayout(*decoded["last_hidden_state"].shape[:2])
                states = layout.pack(decoded["last_hidden_state"])
        previous_ids = None if decoder_input_ids is None else layout.pack(decoder_input_ids)
        logits, attention = self.compute_logits(states, previous_ids, layout, encoded)

        rating_logits = encoded.rating_logits
        if summary_mask is None and labels is not None and self.training:
            summary_mask = labels != IGNORE_INDEX
        if self.joint_head is not None and summary_mask is not None:
            rating_logits = self.joint_head(
                layout.unpack(states), summary_mask.bool(), memory=memory, memory_mask=encoded.memory_mask
            )
        elif labels is not None or encoder_outputs is None:  # any other call may be a step of `generate`
            rating_logits = self.compute_rating_logits(encoded)

        loss = sums = counts = summary_view_logits = None
        if labels is not None:
            if self.summary_view is not None:
                summary_view_logits = self.summary_view(layout.unpack(states), labels != IGNORE_INDEX)
            tensors = {**encoder_inputs, "labels": labels, "rating_labels": rating_labels}
            batch = {name: tensor for name, tensor in tensors.items() if tensor is not None}
            loss_inputs = LossInputs(
                batch,
                encoder_outputs=encoded,
                logits=logits,
                layout=layout,
                smoothing=smoothing,
                rating_logits=rating_logits,
                summary_view_logits=summary_view_logits,
            )
            counts = self.count_loss_terms(batch)
            sums = self._compute_loss_sums(loss_inputs) * (counts > 0)
            loss = self.combine_losses(sums.sum(0) / counts.sum(0).clamp(min=1))
            if loss.requires_grad and not (self.training or self.is_training_recorded or torch.compiler.is_compiling()):
                loss.register_hook(self._mark_unrecorded_training)  # a loop that never calls `train()`
        cache_field: dict[str, Any] = {name: value for name, value in decoded.items() if isinstance(value, Cache)}
        return HHRRSOutput(
            loss=loss,
            logits=layout.unpack(logits) if return_logits else None,
            rating_logits=rating_logits,
            loss_sums=sums,
            loss_counts=counts,
            history_attention=attention,
            decoder_hidden_states=decoded.hidden_states,
            decoder_attentions=decoded.attentions,
            cross_attentions=decoded.cross_attentions,
            encoder_outputs=encoded,
            encoder_last_hidden_state=memory,
            encoder_hidden_states=encoded.hidden_states,
            encoder_attentions=encoded.attentions,
            **cache_field,
        )

    def _decode_packed(self, token_ids: Tensor, layout: TokenLayout, encoded: HHRRSEncoderOutput) -> Tensor:
        """The decoder's states (tokens, hidden) under teacher forcing, for the tokens in `layout`."""
        decoder, memory_layout = self.model.decoder, create_layout(encoded.memory_mask)
        states = embed_tokens(decoder, layout.pack(token_ids), layout.get_coordinates(token_ids.device)[1])
        memory = memory_layout.pack(encoded.last_hidden_state).to(get_compute_dtype(states))
        self_plan = PackedPlan(layout, layout, None)
        memory_plan = PackedPlan(
            layout, memory_layout, create_attention_bias(encoded.memory_mask[:, None], memory.dtype)
        )
        for layer in sample_layers(decoder):
            states = layer(states, self_plan, memory, encoder_attention_mask=memory_plan)
        return states

    def compute_logits(
        self, states: Tensor, previous_ids: Tensor | None, layout: TokenLayout, context: Mapping[str, Tensor]
    ) -> tuple[Tensor, Tensor | None]:
        """The logits (tokens, vocabulary), and the graph attention (rows, columns, graphs, nodes).

        Args:
            states: The decoder's output (tokens, hidden).
            previous_ids: The decoder's input (tokens,).
            layout: The tokens' layout, with a row for each review.
            context: The encoder's output.
        """
        attention = None
        if self.fusion is not None:
            states, attention = self.fusion(
                states,
                layout,
                node_memory=context.get("node_memory"),
                node_mask=context.get("node_mask"),
                sentiment=context.get("sentiment"),
            )
        logits = self.lm_head(states).add_(self.final_logits_bias)
        if self.phrases is not None and "summaries" in context:
            if previous_ids is None:
                raise UserInputError(
                    "With earlier summaries, the decoder needs decoder_input_ids, not decoder_inputs_embeds."
                )
            rows, _ = layout.get_coordinates(states.device)
            logits = self.phrases(logits, previous_ids=previous_ids, row_indices=rows, summary_ids=context["summaries"])
        return logits, attention

    def compute_rating_logits(self, encoded: HHRRSEncoderOutput) -> Tensor | None:
        """The predicted rating logits (batch, rating scale), or None without the rating task.

        The joint head reads the model's own greedy summary, so that no prediction depends on the reference.
        """
        if self.joint_head is None:
            return encoded.rating_logits
        tokens = self.generate(
            encoder_outputs=encoded, num_beams=1, num_return_sequences=1, do_sample=False, return_dict_in_generate=False
        )
        # Through `forward`, since sharded weights are gathered only around it.
        return self(
            encoder_outputs=encoded,
            decoder_input_ids=tokens[:, :-1],
            summary_mask=tokens[:, 1:] != self.config.pad_token_id,
            use_cache=False,
            return_logits=False,
            return_dict=True,
        ).rating_logits

    def get_loss_terms(self) -> dict[str, LossTerm]:
        """The terms of the loss, by name. To add one, override this method and extend the result of `super()`.

        The terms are the columns of `loss_sums` and `loss_counts`, in this order. The first three are "generation",
        "rating" and "contrastive", with a count of 0 where one is switched off. A trainer takes:

        - the names, and each term's `weight` and `is_batch_dependent`, from this method;
        - the counts of an optimiser step from `count_loss_terms(batch)`, summed over its micro-batches and ranks;
        - a micro-batch's loss from `combine_losses(outputs.loss_sums.sum(0) / step_counts.clamp(min=1))`.
        """
        config = self.config
        rating = LossTerm(config.rating_weight, self._compute_rating_loss, count_rating_labels)
        contrastive = LossTerm(
            config.contrastive_weight, self._compute_contrastive_loss, self._count_histories, is_batch_dependent=True
        )
        terms = {
            "generation": LossTerm(1.0, self._compute_generation_loss, count_label_tokens),
            "rating": rating if config.rating_task else _DISABLED_TERM,
            "contrastive": contrastive if config.has_contrastive_loss else _DISABLED_TERM,
        }
        if config.dual_view:
            terms["summary_view"] = LossTerm(
                config.rating_weight, self._compute_summary_view_loss, _count_rated_summaries
            )
            terms["inconsistency"] = LossTerm(config.rating_weight, compute_inconsistency_loss, _count_summaries)
        return terms

    def count_loss_terms(self, batch: Mapping[str, Tensor]) -> Tensor:
        """Each review's number of targets for each loss term (batch, terms), for a `batch` that has `labels`."""
        return torch.stack([term.count_targets(batch).long() for term in self.get_loss_terms().values()], dim=1)

    def combine_losses(self, means: Tensor) -> Tensor:
        """The total loss, from the mean of each term (terms,)."""
        terms = self.get_loss_terms().values()
        first, *others = [term.weight * mean for term, mean in zip(terms, means.unbind(), strict=True)]
        return sum(others, first)

    def _compute_loss_sums(self, inputs: LossInputs) -> Tensor:
        """Each review's sum of each loss term: (batch, terms)."""
        columns = []
        for name, term in self.get_loss_terms().items():
            sums = term.compute_sums(inputs)
            if sums.shape != (inputs.layout.row_count,):
                raise ValueError(
                    f"compute_sums of the loss term {name!r} must return a value for each review, of shape "
                    f"({inputs.layout.row_count},), got {tuple(sums.shape)}."
                )
            columns.append(sums.float())
        return torch.stack(columns, dim=1)

    def _compute_generation_loss(self, inputs: LossInputs) -> Tensor:
        labels = inputs.layout.pack(inputs.batch["labels"])
        token_losses = nn.functional.cross_entropy(
            inputs.logits.float(), labels, reduction="none", label_smoothing=inputs.smoothing
        )
        return inputs.layout.unpack(token_losses).sum(-1)

    def _compute_rating_loss(self, inputs: LossInputs) -> Tensor:
        return self._compute_classifier_loss(inputs.rating_logits, inputs)

    def _compute_summary_view_loss(self, inputs: LossInputs) -> Tensor:
        return self._compute_classifier_loss(inputs.summary_view_logits, inputs)

    def _compute_classifier_loss(self, logits: Tensor | None, inputs: LossInputs) -> Tensor:
        labels = inputs.batch.get("rating_labels")
        if logits is None or labels is None:
            return _compute_zero_loss(inputs)
        losses = nn.functional.cross_entropy(logits.float(), labels, reduction="none")
        if self.training and self.config.ordinal_weight:
            losses = losses + self.config.ordinal_weight * compute_ordinal_loss(logits, labels)
        return losses

    def _compute_contrastive_loss(self, inputs: LossInputs) -> Tensor:
        nodes, node_mask = inputs.encoder_outputs.nodes, inputs.encoder_outputs.node_mask
        assert nodes is not None and node_mask is not None
        graphs = masked_mean(nodes, node_mask)
        views = nn.functional.dropout(graphs, self.config.contrastive_dropout, self.training)
        temperature = self.config.contrastive_temperature or self.config.d_model / 4
        return compute_contrastive_loss(graphs, views, node_mask.any(-1), temperature)

    def _count_histories(self, batch: Mapping[str, Tensor]) -> Tensor:
        """Each review's number of non-empty histories."""
        if "history_input_ids" not in batch:
            return _count_nothing(batch)
        return (batch["history_input_ids"][..., 0] != self.config.pad_token_id).any(-1).sum(-1)

    @torch.no_grad()
    def generate(
        self,
        inputs: Tensor | None = None,
        generation_config: GenerationConfig | None = None,
        *args: object,
        return_features: bool = False,
        **kwargs: object,
    ) -> Any:
        """As in transformers, and the finished beams are reranked under `consensus`.

        Args:
            use_rating: Whether a summary agrees with its review's entry in `rating_labels`, where it has one, in place
                of the predicted rating. By default false, which is the paper's protocol.
            consensus: Whether to rerank the beams. By default `config.consensus`.
            return_features: Returns `GeneratedSummaries`, which adds the features that a confidence is computed from.
        """
        if inputs is not None and kwargs.setdefault("input_ids", inputs) is not inputs:
            raise UserInputError("Pass either inputs or input_ids to generate, not both.")
        # For the duration of its own `generate`, a PEFT model puts its method here.
        check_adapter_type(getattr(self.prepare_inputs_for_generation, "__self__", self))
        kwargs |= zip(list(_STOCK_GENERATE_SIGNATURE.parameters)[3:], args, strict=False)
        with exclude_cudnn_attention(self.final_logits_bias.device):  # a DataParallel replica has no `device`
            result = generate_summaries(self, generation_config, kwargs)
        return result if return_features else result.output

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> nn.Embedding:
        embeddings = super().resize_token_embeddings(*args, **kwargs)
        if self.summary_statistics is not None:
            self.summary_statistics.resize_vocabulary(embeddings.num_embeddings)
        return embeddings

    def predict_ratings(self, rating_logits: Tensor, balance_ratings: bool = False) -> Tensor:
        """The most probable ratings or, with `balance_ratings`, the most probable after dividing by the prior."""
        scores = rating_logits.float()
        if balance_ratings:
            if self.config.rating_prior is None:
                raise UserInputError(
                    "balance_ratings=True needs config.rating_prior, but it is None. "
                    "hhrrs train and HHRRSTrainer fit it."
                )
            scores = balance_logits(scores, self.config.rating_prior)
        return scores.argmax(-1) + 1

    def to_int8(self) -> Self:
        """Makes the large layers compute in int8, on a CPU. The model can then predict, but not train or be saved."""
        check_int8_support(self.device)
        if not self.is_int8:
            for module in self.model.encoder.layers, self.model.decoder.layers, self.fusion:
                if module is not None:
                    quantize_linears(module)
            self.set_output_embeddings(Int8Linear(self.lm_head))
            self.is_int8 = True
        return self.requires_grad_(False).eval()

    @property
    def new_modules(self) -> list[str]:
        """The names of the modules that BART lacks, as PEFT's `modules_to_save` takes them."""
        encoder = self.model.encoder
        modules = {
            "encoder.graphs": encoder.graphs,
            "encoder.memory_network": encoder.memory_network,
            "encoder.sentiment": encoder.sentiment,
            "fusion": self.fusion,
            "phrases": self.phrases,
            "summary_view": self.summary_view,
            "joint_head": self.joint_head,
        }
        return [name for name, module in modules.items() if module is not None]


HHRRSForConditionalGeneration.register_for_auto_class("AutoModel")
