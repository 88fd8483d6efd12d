"""HHRRS: "Towards Personalized Review Summarization by Modeling Historical Reviews from Customer and Product
Separately" (arXiv 2301.11682). docs/model.md gives the equations."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Self, cast

import torch
from torch import Tensor, nn
from transformers import BartForConditionalGeneration, GenerationMixin
from transformers.modeling_outputs import Seq2SeqLMOutput
from transformers.utils import can_return_tuple

from .backbone import DECODER_OPTIONS, RECORD_OPTIONS, BackboneDecoder, DecodedTokens
from .backbone_cpu_kernels import Int8Linear, check_int8_support, quantize_linears
from .backbone_cuda_graphs import GraphCache
from .backbone_packing import PACKING_INPUTS, TokenLayout
from .checkpoint_subclasses import keep_constructor_values
from .configuration_hhrrs import HHRRSConfig
from .encoder import ENCODER_INPUTS, HHRRSEncoder, create_text_inputs
from .encoder_output import HHRRSEncoderOutput
from .fusion import Fusion, PhraseBias
from .generation import PredictionMixin
from .history_graph import EdgeFunction, ReviewGraphs, get_builtin_edge_types
from .history_memory import MemoryNetwork
from .history_readers import HistoryReader
from .history_selection import HistorySelector, RecentSelector
from .layers import IGNORE_INDEX, NewLayer
from .losses import (
    COPY_TERM,
    LossInputs,
    LossTerm,
    compute_generation_loss,
    compute_loss_sums,
    count_label_tokens,
    get_contrastive_term,
    get_rating_term,
    get_summary_rating_term,
)
from .pipeline_hhrrs import HHRRSPipeline  # noqa: F401  (only imported files are saved with a checkpoint)
from .processing_hhrrs import HHRRSProcessor
from .rating_head_dual_view import SummaryViewHead, get_dual_view_terms
from .rating_head_joint import JointRatingHead
from .rating_heads import RatingHead, SentimentClassifier, SummaryStates, apply_rating_head
from .rating_prompt import drop_rating_labels
from .reviews import UserInputError
from .scoring import SummaryScorer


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


class HHRRSForConditionalGeneration(PredictionMixin, BartForConditionalGeneration, GenerationMixin):
    """Generates a review's summary in its customer's style, and predicts its rating.

    A subclass replaces a part by overriding one method: `create_history_selector`, `create_history_reader`,
    `get_edge_types`, `create_rating_head`, `get_scorer` or `get_loss_terms`. docs/extending.md has an example of each.
    """

    config: HHRRSConfig
    # Tells the stock Trainer that `loss` is a mean, which it must divide under gradient accumulation.
    accepts_loss_kwargs = False
    _keys_to_ignore_on_load_unexpected = [r"^summary_statistics\."]  # format versions 4 to 7 store them
    _supports_flash_attn = False
    _supports_flex_attn = False
    _can_compile_fullgraph = False
    # Set by `HHRRSTrainer`, which records the training reviews and fits the state that depends on them.
    is_training_recorded = False
    # Whether `config.has_unrecorded_training` is set only because an adapter was added, which may have been trained.
    is_recorded_before_adapter = False

    if TYPE_CHECKING:
        # The hook of `nn.Module` would make a type checker accept any misspelt attribute.
        __getattr__ = object.__getattribute__

        def __call__(self, *args: object, **kwargs: object) -> HHRRSOutput: ...

    def __init__(self, config: HHRRSConfig) -> None:
        config.validate_ranges()
        super().__init__(config)
        history_reader = self.create_history_reader() if config.entity_types else None
        rating_head = self.create_rating_head() if config.rating_task else None
        reads_summary = rating_head is not None and rating_head.reads_summary
        if reads_summary and config.rating_bias and config.entity_types:
            raise UserInputError(f"{type(rating_head).__name__} reads the summary, so it needs rating_bias=False.")
        keep_constructor_values(history_reader, rating_head)
        self.model.encoder = HHRRSEncoder(config, history_reader, None if reads_summary else rating_head)
        self.model.decoder = BackboneDecoder(config)
        self.fusion = Fusion(config) if config.entity_types or config.sentiment_gate else None
        self.phrases = PhraseBias(config) if config.entity_types and config.phrase_bias else None
        self.summary_view = SummaryViewHead(config) if config.dual_view else None
        self.joint_head = rating_head if reads_summary else None
        self.graph_cache = GraphCache()
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, NewLayer):
            module.reset_parameters()
        else:
            super()._init_weights(module)

    # The parts that a subclass can replace

    def create_history_selector(self) -> HistorySelector:
        """Creates the selector that the model's processor chooses each history with."""
        return RecentSelector()

    def create_history_reader(self) -> HistoryReader:
        """Creates the module that reads the histories. `__init__` calls it if the model reads any."""
        if self.config.memory_network:
            return MemoryNetwork(self.config)
        return ReviewGraphs(self.config, self.get_edge_types())

    def get_edge_types(self) -> dict[str, EdgeFunction]:
        """Returns the graphs' edge types by name. To add one, extend the result of `super()`.

        Each RGCN layer gets a weight matrix for each edge type, in this order. The functions are stored in the graphs,
        so for the model to be picklable they must be defined at module level.
        """
        return get_builtin_edge_types(self.config)

    def create_rating_head(self) -> RatingHead:
        """Creates the module that predicts the rating. `__init__` calls it under `rating_task`."""
        return JointRatingHead(self.config) if self.config.joint_rating_head else SentimentClassifier(self.config)

    def get_scorer(self) -> SummaryScorer:
        """Returns the scorer that checks the candidates for a summary, and chooses among them, under `consensus`."""
        return SummaryScorer()

    def get_loss_terms(self) -> dict[str, LossTerm]:
        """Returns the terms of the loss by name. To add one, extend the result of `super()`.

        The terms are the columns of `loss_sums` and `loss_counts`, in this order. The first three are "generation",
        "rating" and "contrastive", with a count of 0 where one is switched off.
        """
        ordinal_weight = self.config.ordinal_weight if self.training else 0
        generation_loss = partial(compute_generation_loss, is_weighted=self.training)
        terms = {
            "generation": LossTerm(1.0, generation_loss, count_label_tokens),
            "rating": get_rating_term(self.config, ordinal_weight),
            "contrastive": get_contrastive_term(self.config, self.training),
        }
        if self._trains_summary_rating:
            terms["summary_rating"] = get_summary_rating_term(self.config, ordinal_weight)
        if self.config.copy_head:
            terms["copy"] = COPY_TERM
        if self.config.dual_view:
            terms |= get_dual_view_terms(self.config.rating_weight, ordinal_weight)
        return terms

    @property
    def _trains_summary_rating(self) -> bool:
        return self.config.summary_rating and self.get_encoder().predicts_rating

    # The forward pass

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
        missing_history: Tensor | None = None,
        labels: Tensor | None = None,
        rating_labels: Tensor | None = None,
        copy_mask: Tensor | None = None,
        summary_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
        decoder_attention_mask: Tensor | None = None,
        decoder_inputs_embeds: Tensor | None = None,
        encoder_outputs: HHRRSEncoderOutput | None = None,
        smoothing: float = 0.0,  # the Trainer would take "label_smoothing" for a label
        return_logits: bool = True,
        **options: Any,
    ) -> HHRRSOutput:
        """Takes the output of `HHRRSProcessor`, or the tokenizer's. docs/api.md describes each input and output."""
        batch = _select_tensors(locals())
        self._validate_inputs(batch, options)

        encoded = encoder_outputs or self._run_encoder(batch, options)  # the review and its histories
        decoded = self._run_decoder(batch, encoded, options, skips_padding=not return_logits)
        logits, history_attention = self.compute_logits(decoded.states, decoded.input_ids, decoded.layout, encoded)
        is_generation_step = labels is None and encoder_outputs is not None
        rating_logits = self._predict_rating_logits(batch, encoded, decoded, is_generation_step)
        losses = (
            {} if labels is None else self._compute_losses(batch, encoded, decoded, logits, rating_logits, smoothing)
        )
        return HHRRSOutput(
            logits=decoded.layout.unpack(logits) if return_logits else None,
            rating_logits=rating_logits,
            history_attention=history_attention,
            encoder_outputs=encoded,
            encoder_last_hidden_state=encoded.last_hidden_state,
            encoder_hidden_states=encoded.hidden_states,
            encoder_attentions=encoded.attentions,
            **decoded.records,
            **losses,
        )

    def _validate_inputs(self, batch: Mapping[str, Tensor], options: Mapping[str, object]) -> None:
        # transformers' `generate` passes on the tokenizer that `stop_strings` needs.
        if unknown_names := options.keys() - {*DECODER_OPTIONS, *PACKING_INPUTS, "tokenizer"}:
            raise TypeError(f"HHRRS has no input named {', '.join(sorted(unknown_names))}.")
        if "rating_labels" in batch and "labels" not in batch:
            raise UserInputError(
                "HHRRS got rating_labels without labels. The stock Trainer removes labels under label_smoothing_factor "
                "or compute_loss_func, and would then drop the rating and contrastive losses: use HHRRSTrainer, which "
                "supports both arguments. For the rating loss alone, pass labels filled with -100."
            )
        if "summary_mask" in batch and self.joint_head is None:
            raise UserInputError("summary_mask needs joint_rating_head=True, or another head that reads the summary.")
        if self.training:
            self._check_training_batch(batch)

    def _run_encoder(self, batch: Mapping[str, Tensor], options: Mapping[str, object]) -> HHRRSEncoderOutput:
        inputs = {name: value for name, value in {**batch, **options}.items() if name in ENCODER_INPUTS}
        record_options = {name: options.get(name, getattr(self.config, name)) for name in RECORD_OPTIONS}
        encoder = self.get_encoder()
        encoded = encoder(**inputs, **record_options)
        if self.training and encoder.rating_prompt is not None and "rating_labels" in batch:
            rating_labels = drop_rating_labels(batch["rating_labels"], encoded, self.config.rating_prompt_dropout)
            encoded = encoder.apply_ratings(encoded, rating_labels)
        return encoded

    def _run_decoder(
        self, batch: Mapping[str, Tensor], encoded: HHRRSEncoderOutput, options: Mapping[str, Any], skips_padding: bool
    ) -> DecodedTokens:
        """Runs the decoder. With neither labels nor decoder inputs in `batch`, it takes its first step only."""
        input_ids, labels = batch.get("decoder_input_ids"), batch.get("labels")
        if input_ids is None and "decoder_inputs_embeds" not in batch:
            first_step = encoded.memory_mask.new_zeros(len(encoded.memory_mask), 1, dtype=torch.long)
            input_ids = self.prepare_decoder_input_ids_from_labels(first_step if labels is None else labels)
        return self.get_decoder().decode(
            input_ids,
            memory=encoded.memory,
            memory_mask=encoded.memory_mask,
            labels=labels,
            skips_padding=skips_padding,
            attention_mask=batch.get("decoder_attention_mask"),
            inputs_embeds=batch.get("decoder_inputs_embeds"),
            **{name: value for name, value in options.items() if name in DECODER_OPTIONS or name == "target_capacity"},
        )

    def compute_logits(
        self, states: Tensor, previous_ids: Tensor | None, layout: TokenLayout, context: Mapping[str, Tensor]
    ) -> tuple[Tensor, Tensor | None]:
        """Computes the logits (tokens, vocabulary), and the graph attention (rows, columns, graphs, nodes).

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

    def _predict_rating_logits(
        self, batch: Mapping[str, Tensor], encoded: HHRRSEncoderOutput, decoded: DecodedTokens, is_generation_step: bool
    ) -> Tensor | None:
        """Returns the rating logits. A head that reads the summary reads the reference in training alone."""
        summary_mask = batch.get("summary_mask")
        if self.joint_head is None:
            return encoded.rating_logits
        if summary_mask is None and "labels" in batch and self.training:
            summary_mask = batch["labels"] != IGNORE_INDEX
        if summary_mask is not None:
            summary = SummaryStates(decoded.layout.unpack(decoded.states), summary_mask.bool())
            return apply_rating_head(self.config, self.joint_head, encoded, summary)
        return None if is_generation_step else self.compute_rating_logits(encoded)

    def compute_rating_logits(self, encoded: HHRRSEncoderOutput) -> Tensor | None:
        """Predicts the rating logits (batch, rating scale) from `encoded`, or returns None without the rating task.

        A head that reads the summary gets the model's own greedy one, so that no prediction depends on the reference.
        """
        if self.joint_head is None:
            return encoded.rating_logits
        tokens = self.generate(
            encoder_outputs=encoded,
            consensus=False,
            num_beams=1,
            num_return_sequences=1,
            do_sample=False,
            return_dict_in_generate=False,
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

    def _compute_losses(
        self,
        batch: Mapping[str, Tensor],
        encoded: HHRRSEncoderOutput,
        decoded: DecodedTokens,
        logits: Tensor,
        rating_logits: Tensor | None,
        smoothing: float,
    ) -> dict[str, Any]:
        """Computes `loss`, `loss_sums` and `loss_counts`, the fields of `HHRRSOutput`."""
        summary_view_logits = None
        if self.summary_view is not None:
            summary = SummaryStates(decoded.layout.unpack(decoded.states), batch["labels"] != IGNORE_INDEX)
            summary_view_logits = self.summary_view(encoded, summary)
        summary_rating_logits = None
        if self._trains_summary_rating and "rating_labels" in batch:
            summary_ids = batch["labels"].masked_fill(batch["labels"] == IGNORE_INDEX, self.config.pad_token_id)
            summary_rating_logits = self.get_encoder()(**create_text_inputs(self.config, summary_ids)).rating_logits
        inputs = LossInputs(
            batch,
            encoder_outputs=encoded,
            logits=logits,
            layout=decoded.layout,
            smoothing=smoothing,
            rating_logits=rating_logits,
            summary_view_logits=summary_view_logits,
            summary_rating_logits=summary_rating_logits,
        )
        counts = self.count_loss_terms(batch)
        sums = compute_loss_sums(self.get_loss_terms(), inputs) * (counts > 0)
        loss = self.combine_losses(sums.sum(0) / counts.sum(0).clamp(min=1))
        if loss.requires_grad and not (self.training or self.is_training_recorded or torch.compiler.is_compiling()):
            loss.register_hook(self._mark_unrecorded_training)  # a loop that never calls `train()`
        return {"loss": loss, "loss_sums": sums, "loss_counts": counts}

    def count_loss_terms(self, batch: Mapping[str, Tensor]) -> Tensor:
        """Counts each review's targets for each loss term (batch, terms), in a `batch` that has `labels`."""
        return torch.stack([term.count_targets(batch).long() for term in self.get_loss_terms().values()], dim=1)

    def combine_losses(self, means: Tensor) -> Tensor:
        """Computes the total loss from the `means` (terms,) of the terms."""
        terms = self.get_loss_terms().values()
        first, *others = [term.weight * mean for term, mean in zip(terms, means.unbind(), strict=True)]
        return sum(others, first)

    # The state that depends on the weights

    def _check_training_batch(self, batch: Mapping[str, Tensor]) -> None:
        """Refuses a `batch` whose histories are missing by mistake, and notes a pass that can change the weights."""
        if "missing_history" in batch and self.config.entity_types and batch["missing_history"].any():
            raise UserInputError(
                "These training reviews have ids but no histories: processor.history was None when it read them. Set "
                "processor.history to the training reviews, as a list or a Dataset, before any Dataset.map. To train "
                "without histories, set it to []."
            )
        if self.is_training_recorded or not torch.is_grad_enabled():
            return
        is_tokenizer_batch = "input_ids" in batch and "review_mask" not in batch and "rating_labels" not in batch
        if is_tokenizer_batch and self.new_modules and not torch.compiler.is_compiling():
            warnings.warn(
                "These batches come from the tokenizer, so they train neither the history graphs nor the rating head. "
                "To train those too, pass the reviews to the trainer with data_collator=model.processor. "
                "Otherwise, an evaluation needs label_names=['labels'].",
                stacklevel=1,
            )
        self._mark_unrecorded_training()

    def __setattr__(self, name: str, value: Tensor | nn.Module | object) -> None:
        if name == "peft_config":  # PEFT sets it when it adds an adapter, which may later be merged without a trace
            if self.unsaved_methods:
                raise UserInputError(
                    f"An adapter would load with the class of its base checkpoint, which lacks this subclass's "
                    f"{self.unsaved_methods[0]}. Save the model first, and add the adapter to that checkpoint."
                )
            was_recorded = not self.config.has_unrecorded_training
            self._mark_unrecorded_training()
            self.is_recorded_before_adapter = was_recorded
        elif name == "processor" and value is not None:
            cast(HHRRSProcessor, value).attach_selector(self.create_history_selector())
        super().__setattr__(name, cast(Tensor, value))

    def _mark_unrecorded_training(self, *hook_arguments: object) -> None:
        """Deletes the rating prior, which other weights would not fit."""
        self.config.has_unrecorded_training, self.is_recorded_before_adapter = True, False
        self.config.rating_prior = None
        self.config.is_rating_only = False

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
        encoder_names = [f"encoder.{name}" for name in self.get_encoder().new_modules]
        own_names = ("fusion", "phrases", "summary_view", "joint_head")
        return encoder_names + [name for name in own_names if getattr(self, name) is not None]


def _select_tensors(values: Mapping[str, object]) -> dict[str, Tensor]:
    return {name: value for name, value in values.items() if isinstance(value, Tensor)}


HHRRSForConditionalGeneration.register_for_auto_class("AutoModel")
