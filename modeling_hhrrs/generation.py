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
from .checkpoint import CheckpointMixin
from .encoder import ENCODER_INPUTS, HHRRSEncoder
from .encoder_output import HHRRSEncoderOutput
from .generation_options import Options, get_search_settings, is_reranked, resolve_options
from .generation_stock import convert_to_candidates, create_beam_output, select_beams
from .history_selection import HistorySelector
from .rating_heads import balance_logits
from .reviews import UserInputError
from .scoring import Candidates, SummaryScorer, rank_candidates, score_candidates

_STOCK_ARGUMENT_NAMES = list(inspect.signature(GenerationMixin.generate).parameters)[3:]
# The encoder's outputs that each step of the search reads.
_SEARCH_FIELDS = (*MEMORY_FIELDS, "review_ids", "node_memory", "node_mask", "summaries", "sentiment")
# What a batch of the processor holds for the loss alone.
_LOSS_INPUTS = ("labels", "target_capacity", "missing_history")
# A graph attends to its whole cache at each step, which pays only for short summaries.
_MAX_GRAPH_CACHE_SIZE = 1024


class GeneratedSummaries(NamedTuple):
    """The result of `generate` under `return_features`."""

    output: Tensor | GenerateOutput  # what `generate` returns otherwise
    features: Tensor | None = None  # (batch, features): the scorer's, of each review's first summary
    scores: Tensor | None = None  # (batch, num_return_sequences): the scorer's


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
        """Returns `use_rating`, or for None whether it can apply under the resolved `options`."""
        can_use_rating = self.get_scorer().can_use_rating
        if use_rating and not can_use_rating:
            raise UserInputError(
                "use_rating=True needs a model with summary statistics, or its own scorer with can_use_rating. "
                "Training or fine-tuning with hhrrs train or HHRRSTrainer fits them where summary_statistics is true."
            )
        if use_rating and not is_reranked(options):
            raise UserInputError(
                f"use_rating=True needs beam search with consensus, got consensus={options['consensus']}, "
                f"num_beams={options.get('num_beams', 1)} and do_sample={options.get('do_sample', False)}."
            )
        return can_use_rating and is_reranked(options) if use_rating is None else bool(use_rating)

    @torch.no_grad()
    def generate(
        self,
        inputs: Tensor | None = None,
        generation_config: GenerationConfig | None = None,
        *args: object,
        use_rating: bool | None = False,
        rating_labels: Tensor | None = None,
        return_features: bool = False,
        **kwargs: Any,
    ) -> Any:
        """Generates as in transformers. Under `consensus`, the model's scorer chooses among the finished beams.

        Args:
            use_rating: Whether a summary agrees with its review's entry in `rating_labels`, where it has one, in place
                of the predicted rating. By default false, which is the paper's protocol.
            consensus: Whether to rerank the beams. By default `config.consensus`.
            return_features: Returns `GeneratedSummaries`, which adds the scorer's results.
        """
        if inputs is not None and kwargs.setdefault("input_ids", inputs) is not inputs:
            raise UserInputError("Pass either inputs or input_ids to generate, not both.")
        # For the duration of its own `generate`, a PEFT model puts its method here.
        check_adapter_type(getattr(self.prepare_inputs_for_generation, "__self__", self))
        kwargs |= zip(_STOCK_ARGUMENT_NAMES, args, strict=False)
        encoded = kwargs.pop("encoder_outputs", None)
        encoder_inputs = {name: value for name, value in kwargs.items() if name in ENCODER_INPUTS and value is not None}
        arguments = {name: value for name, value in kwargs.items() if name not in (*ENCODER_INPUTS, *_LOSS_INPUTS)}
        options = resolve_options(self, generation_config, arguments)
        arguments.pop("consensus", None)
        if not self.resolve_use_rating(bool(use_rating), options):
            rating_labels = None
        if "stop_strings" in options and self.processor is not None:
            arguments.setdefault("tokenizer", self.processor.tokenizer)
        stock_generate = partial(GenerationMixin.generate, self, generation_config=generation_config, **arguments)
        device = self.get_buffer("final_logits_bias").device  # a DataParallel replica has no `device`
        with exclude_cudnn_attention(device):
            result = self._generate_summaries(encoder_inputs, encoded, rating_labels, options, stock_generate)
        return result if return_features else result.output

    def _generate_summaries(
        self,
        inputs: dict[str, Tensor],
        encoded: HHRRSEncoderOutput | None,
        rating_labels: Tensor | None,
        options: Options,
        stock_generate: partial[Any],
    ) -> GeneratedSummaries:
        """Runs the static search or, for `options` that it lacks, transformers' loop `stock_generate`."""
        scorer = self.get_scorer() if is_reranked(options) else SummaryScorer()
        returns_dict = options.get("return_dict_in_generate")
        # Unless the scorer guides the search, transformers' loop finds the same summaries, and makes its own output.
        needs_stock_loop = _is_sharded(self) or (returns_dict and not scorer.is_guiding)
        settings = None if needs_stock_loop else get_search_settings(options)
        is_unscored = settings is None and not is_reranked(options)
        if encoded is None and (is_unscored or not inputs):
            return GeneratedSummaries(stock_generate(**inputs))
        if encoded is None:
            records = {name: options[name] for name in RECORD_OPTIONS if options.get(name)}
            is_graph_suitable = settings is not None and not records
            encoded = self.encode_reviews(inputs) if is_graph_suitable else self.get_encoder()(**inputs, **records)
        # transformers repeats the rows of `encoder_outputs` for the beams in place, so it gets a copy.
        stock_generate = partial(stock_generate, encoder_outputs=HHRRSEncoderOutput(**encoded))
        if is_unscored:
            return GeneratedSummaries(stock_generate())

        scorer_context = scorer.create_context(encoded, rating_labels)
        if settings is None:
            output = stock_generate(
                num_return_sequences=options["num_beams"], return_dict_in_generate=True, output_scores=True
            )
            candidates = convert_to_candidates(output, options)
        else:
            search_inputs = {name: encoded[name] for name in _SEARCH_FIELDS if name in encoded}
            candidates = self._search(scorer, settings, search_inputs | scorer_context)

        scores, features = score_candidates(scorer, candidates, {**encoded, **scorer_context})
        order = rank_candidates(scorer, candidates, scores)[:, : options.get("num_return_sequences", 1)]
        summaries = candidates.token_ids.take_along_dim(order[..., None], dim=1).flatten(0, 1)
        summaries = _remove_padding_columns(summaries, options["pad_token_id"])
        result: Tensor | GenerateOutput = summaries
        if returns_dict and settings is None:
            result = select_beams(output, summaries, order, options)
        elif returns_dict and settings is not None:
            result = create_beam_output(self, summaries, encoded, settings, options)
        if features is not None:
            features = features.take_along_dim(order[:, :1, None], dim=1)[:, 0]
        return GeneratedSummaries(result, features, scores.gather(1, order))

    def _search(self, scorer: SummaryScorer, settings: SearchSettings, inputs: dict[str, Tensor]) -> Candidates:
        """Runs the static search on `inputs`, as CUDA graphs where it can."""
        model = cast(SearchModel, self)
        search = partial(run_search, model, scorer, settings)
        if settings.get_cache_size(settings.step_count) <= _MAX_GRAPH_CACHE_SIZE and self._can_use_graphs():
            record = partial(record_search, model, scorer, settings, self.graph_cache)
            results = self.graph_cache.run_in_buckets(settings, search, inputs, self.config, record)
        else:
            results = search(inputs)
        return Candidates(**results, prompt_length=len(settings.prompt))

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
