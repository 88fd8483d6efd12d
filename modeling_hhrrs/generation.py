"""Prediction: `generate`, which searches for candidates and lets a scorer choose among them, and the rating."""

import inspect
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Self, cast

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin
from transformers.generation.utils import GenerateOutput
from transformers.integrations import is_deepspeed_zero3_enabled

from .backbone import PROMPT_LEARNING_MESSAGE, RECORD_OPTIONS, BackboneDecoder
from .backbone_cuda_attention import exclude_cudnn_attention
from .backbone_cuda_graphs import GraphCache, is_split_across_devices
from .beam_search import MEMORY_FIELDS, SearchModel, SearchSettings, record_search, run_search
from .candidates import create_pool
from .checkpoint import CheckpointMixin
from .encoder import ENCODER_INPUTS, HHRRSEncoder, create_text_inputs
from .encoder_output import HHRRSEncoderOutput
from .generation_options import SCORER_OPTIONS, Options, exclude_quotes, get_search_settings, is_scored, resolve_options
from .generation_stock import create_beam_output
from .history_selection import HistorySelector
from .processing_hhrrs import HHRRSProcessor
from .rating_heads import balance_logits
from .review_context import create_review_contexts
from .reviews import UserInputError
from .scoring import SummaryScorer
from .scoring_inputs import Candidate
from .summary_selection import Selection, pad_token_ids, select_summaries
from .token_bias import compute_token_bias

_STOCK_ARGUMENT_NAMES = list(inspect.signature(GenerationMixin.generate).parameters)[3:]
# The encoder's outputs that each step of the search reads.
_SEARCH_FIELDS = (*MEMORY_FIELDS, "node_memory", "node_mask", "summaries", "sentiment")
# What a batch of the processor holds for the loss alone.
_LOSS_INPUTS = ("labels", "copy_mask", "target_capacity", "missing_history")
# What transformers' loop takes where the generation config has no `max_length`.
_STOCK_MAX_LENGTH = 21
# A graph attends to its whole cache at each step, which pays only for short summaries.
_MAX_GRAPH_CACHE_SIZE = 1024


class GeneratedSummaries(NamedTuple):
    """The result of `generate` under `return_confidence`. The last two fields are (batch, num_return_sequences)."""

    output: Tensor | GenerateOutput  # what `generate` returns otherwise
    scores: Tensor | None = None  # without the scorer, those of the static search
    confidences: Tensor | None = None


class PredictionMixin(CheckpointMixin, GenerationMixin):
    """The methods by which the model predicts. The model implements those that raise `NotImplementedError`."""

    # Whether prediction on a GPU replays CUDA graphs.
    use_cuda_graphs = False
    graph_cache: GraphCache

    if TYPE_CHECKING:

        def get_encoder(self, modality: str | None = None) -> HHRRSEncoder: ...

        def get_decoder(self) -> BackboneDecoder: ...

    def create_history_selector(self) -> HistorySelector:
        raise NotImplementedError

    def get_scorer(self) -> SummaryScorer:
        raise NotImplementedError

    def compute_rating_logits(self, encoded: HHRRSEncoderOutput) -> Tensor | None:
        raise NotImplementedError

    def to_int8(self) -> Self:
        raise NotImplementedError

    def predict_ratings(self, rating_logits: Tensor, balance_ratings: bool = False) -> Tensor:
        """Returns the most probable ratings or, with `balance_ratings`, the most probable under a uniform prior."""
        scores = rating_logits.float()
        if balance_ratings:
            if self.config.rating_prior is None:
                raise UserInputError(
                    "balance_ratings=True needs config.rating_prior, but it is None. "
                    "hhrrs train and HHRRSTrainer fit it."
                )
            scores = balance_logits(scores, self.config.rating_prior)
        return scores.argmax(-1) + 1

    def encode_reviews(self, inputs: Mapping[str, Tensor | int]) -> HHRRSEncoderOutput:
        """Encodes `inputs` for prediction. On a GPU the result can come from a graph, and then has more padding."""
        encoder = self.get_encoder()
        # In float16, BART's layers read their output on the host to check for overflow.
        if "input_ids" not in inputs or self.dtype == torch.float16 or not self._can_use_graphs():
            return encoder(**inputs)
        outputs = self.graph_cache.run_in_buckets(
            "encoder", lambda padded: dict(encoder(**padded)), inputs, self.config
        )
        return HHRRSEncoderOutput(**cast(Options, outputs))

    def resolve_use_rating(self, use_rating: bool | None, options: Options) -> bool:
        """Returns `use_rating`, or for None whether a rating can change a result under the resolved `options`."""
        encoder = self.get_encoder()
        can_use_rating = encoder.rating_prompt is not None or (encoder.predicts_rating and is_scored(options))
        if use_rating and not encoder.predicts_rating:
            raise UserInputError("use_rating=True needs a model with rating_task=True and joint_rating_head=False.")
        if use_rating and not can_use_rating:
            raise UserInputError(
                "use_rating=True needs a model with rating_prompt=True, or else consensus=True and do_sample=False, "
                f"got consensus={options['consensus']} and do_sample={options.get('do_sample', False)}."
            )
        return can_use_rating if use_rating is None else bool(use_rating)

    @torch.no_grad()
    def generate(
        self,
        inputs: Tensor | None = None,
        generation_config: GenerationConfig | None = None,
        *args: object,
        use_rating: bool | None = False,
        rating_labels: Tensor | None = None,
        return_confidence: bool = False,
        **kwargs: Any,
    ) -> Any:
        """Generates as in transformers. Under `consensus`, the model's scorer chooses among the beams and the quotes.

        Args:
            use_rating: Whether a summary agrees with its review's entry in `rating_labels`, where it has one, in place
                of the predicted rating. By default false, which is the paper's protocol.
            consensus: Whether to use the scorer. By default `config.consensus`.
            summary_style: "quote" or "generate" for only that kind of candidate, or by default "auto" for both.
            min_confidence: A candidate with a lower confidence ranks below all that reach this one.
            return_confidence: Returns `GeneratedSummaries`, which adds the scorer's results.
        """
        if inputs is not None and kwargs.setdefault("input_ids", inputs) is not inputs:
            raise UserInputError("Pass either inputs or input_ids to generate, not both.")
        # For the duration of its own `generate`, a PEFT model puts its method here.
        check_adapter_type(getattr(self.prepare_inputs_for_generation, "__self__", self))
        kwargs |= zip(_STOCK_ARGUMENT_NAMES, args, strict=False)
        encoded = kwargs.pop("encoder_outputs", None)
        encoder_inputs = {name: value for name, value in kwargs.items() if name in ENCODER_INPUTS and value is not None}
        arguments = {name: value for name, value in kwargs.items() if name not in (*ENCODER_INPUTS, *_LOSS_INPUTS)}
        if self.processor is None:  # the scorer reads text
            arguments = self._disable_scorer(arguments)
        options = resolve_options(self, generation_config, arguments)
        arguments = {name: value for name, value in arguments.items() if name not in SCORER_OPTIONS}
        if not self.resolve_use_rating(bool(use_rating), options):
            rating_labels = None
        if "stop_strings" in options and self.processor is not None:
            arguments.setdefault("tokenizer", self.processor.tokenizer)
        stock_generate = partial(GenerationMixin.generate, self, generation_config=generation_config, **arguments)
        device = self.get_buffer("final_logits_bias").device  # a DataParallel replica has no `device`
        with exclude_cudnn_attention(device):
            if encoded is None and not encoder_inputs:
                result = GeneratedSummaries(stock_generate())
            else:
                encoded = encoded or self._encode_for_generation(encoder_inputs, options)
                result = self._generate_summaries(encoded, rating_labels, options, stock_generate, encoder_inputs)
        return result if return_confidence else result.output

    @staticmethod
    def _disable_scorer(arguments: Options) -> dict[str, Any]:
        if arguments.get("consensus"):
            raise UserInputError("consensus=True needs model.processor, but it is None. Set it to an HHRRSProcessor.")
        return {**arguments, "consensus": False}

    def _encode_for_generation(self, inputs: Mapping[str, Tensor], options: Options) -> HHRRSEncoderOutput:
        records = {name: options[name] for name in RECORD_OPTIONS if options.get(name)}
        if records or get_search_settings(options) is None:
            return self.get_encoder()(**inputs, **records)
        return self.encode_reviews(inputs)

    def _generate_summaries(
        self,
        encoded: HHRRSEncoderOutput,
        rating_labels: Tensor | None,
        options: Options,
        stock_generate: partial[Any],
        inputs: Mapping[str, Tensor],
    ) -> GeneratedSummaries:
        """Runs the static search or, for `options` that it lacks, transformers' `stock_generate`, then the scorer."""
        if rating_labels is not None:
            encoded = self.get_encoder().apply_ratings(encoded, rating_labels)
        # transformers repeats the rows of `encoder_outputs` for the beams in place, so it gets a copy. Some of its
        # logits processors read `input_ids`.
        input_ids = inputs.get("input_ids")
        stock_generate = partial(stock_generate, input_ids, encoder_outputs=HHRRSEncoderOutput(**encoded))
        settings, returns_dict = get_search_settings(options), options.get("return_dict_in_generate")
        if _is_sharded(self):
            settings = None

        if not is_scored(options):
            if settings is None or returns_dict:
                return GeneratedSummaries(stock_generate())
            results = self._search(settings, encoded)
            token_ids, scores = (results[name][:, : settings.num_return_sequences] for name in ("token_ids", "scores"))
            return GeneratedSummaries(_remove_padding_columns(token_ids.flatten(0, 1), settings.pad_token_id), scores)

        token_options = {name: getattr(self.config, name) for name in ("decoder_start_token_id", "pad_token_id")}
        options = {"max_length": _STOCK_MAX_LENGTH, **token_options, **exclude_quotes(options)}
        selection = self._select_summaries(encoded, rating_labels, options, settings, stock_generate)
        token_ids = selection.token_ids.to(encoded.memory_mask.device)
        output = create_beam_output(self, token_ids, encoded, options) if returns_dict else token_ids
        return GeneratedSummaries(output, selection.scores, selection.confidences)

    def _select_summaries(
        self,
        encoded: HHRRSEncoderOutput,
        rating_labels: Tensor | None,
        options: Options,
        settings: SearchSettings | None,
        stock_generate: partial[Any],
    ) -> Selection:
        """Collects and scores the candidates. Without `settings`, `stock_generate` replaces the static search."""
        processor, device = cast(HHRRSProcessor, self.processor), encoded.memory_mask.device
        reviews = create_review_contexts(processor, encoded, rating_labels, self.config.customer_graph)
        beams: list[list[list[int]]]
        if options["summary_style"] == "quote":
            beams = [[] for _ in reviews]
        elif settings is None:
            sequences = stock_generate(num_return_sequences=options.get("num_beams", 1), return_dict_in_generate=False)
            beams = sequences.unflatten(0, (len(reviews), -1)).tolist()
        else:
            token_bias = compute_token_bias(processor.tokenizer, reviews, self.config.vocab_size, device)
            beams = self._search(settings, encoded, token_bias)["token_ids"].tolist()
        pools = [create_pool(processor, *pair, options) for pair in zip(reviews, beams, strict=True)]
        return select_summaries(self.get_scorer(), reviews, pools, partial(self._rate_candidates, device), options)

    def _rate_candidates(self, device: torch.device, candidates: list[Candidate]) -> None:
        """Sets each candidate's `rating_probabilities`, by reading it as a review."""
        is_sharded = _is_sharded(self)  # its weights are gathered around `forward`, which all ranks must then call
        if not self.get_encoder().predicts_rating or not (candidates or is_sharded):
            return
        rows = [candidate.token_ids[1:] for candidate in candidates] or [[self.config.bos_token_id]]  # no start token
        inputs = create_text_inputs(self.config, pad_token_ids(rows, self.config.pad_token_id).to(device))
        outputs = self(**inputs, return_logits=False, return_dict=True) if is_sharded else self.get_encoder()(**inputs)
        for candidate, values in zip(candidates, outputs["rating_logits"].float().softmax(-1).tolist(), strict=False):
            candidate.rating_probabilities = values

    def _search(
        self, settings: SearchSettings, encoded: HHRRSEncoderOutput, token_bias: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Runs the static search, as CUDA graphs where it can, and returns `SearchState.get_results`."""
        model = cast(SearchModel, self)
        inputs = {name: encoded[name] for name in _SEARCH_FIELDS if name in encoded}
        inputs["last_hidden_state"] = encoded.memory
        if token_bias is not None:
            inputs["token_bias"] = token_bias
        search = partial(run_search, model, settings)
        if settings.get_cache_size(settings.step_count) <= _MAX_GRAPH_CACHE_SIZE and self._can_use_graphs():
            record = partial(record_search, model, settings, self.graph_cache)
            return self.graph_cache.run_in_buckets(settings, search, inputs, self.config, record)
        return search(inputs)

    def _can_use_graphs(self) -> bool:
        is_predicting = not (self.training or torch.is_grad_enabled())
        return self.use_cuda_graphs and is_predicting and self.graph_cache.validate(self)


def check_adapter_type(model: object) -> None:
    """Refuses a PEFT model that adds virtual tokens, which the search and the review's masks would ignore."""
    adapter_config = getattr(model, "active_peft_config", None)
    if adapter_config is not None and adapter_config.is_prompt_learning:
        raise UserInputError(f"The adapter has peft_type={adapter_config.peft_type.value}. {PROMPT_LEARNING_MESSAGE}")


def _is_sharded(model: PredictionMixin) -> bool:
    """Returns whether weights are gathered or moved around `forward`, which the static search does not call."""
    if is_split_across_devices(model):
        return True
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return False
    from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

    is_fsdp = any(isinstance(module, FSDPModule | FullyShardedDataParallel) for module in model.modules())
    return is_fsdp or is_deepspeed_zero3_enabled()


def _remove_padding_columns(sequences: Tensor, pad_token_id: int) -> Tensor:
    padding_count = int((sequences == pad_token_id).all(0).flip(0).cumprod(0).sum())
    return sequences[:, : sequences.shape[1] - padding_count]
