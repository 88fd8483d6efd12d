"""`generate`: a beam search with static shapes, and transformers' own loop for the options that it lacks.

`prefill`, `decode_one_token` and `select_summaries` read no tensor value on the host, so each can be a CUDA graph. The
cache is never reordered: each step appends one entry for each beam, and a mask says which entries are a beam's own.
Without `consensus`, the search gives the tokens of transformers' own.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin
from transformers.generation.utils import GenerateBeamEncoderDecoderOutput, GenerateOutput
from transformers.integrations import is_deepspeed_zero3_enabled

from .backbone_cuda_graphs import is_split_across_devices
from .backbone_packing import ModelInputs, pad_to_buckets, round_to_bucket
from .beam_search import SEARCH_INPUTS, SearchSettings, _create_context, _rerank, record_search, run_search
from .encoder import PROMPT_LEARNING_MESSAGE, HHRRSEncoder, HHRRSEncoderOutput
from .generation_options import _EXECUTION_OPTIONS, RECORD_OPTIONS, Options, get_search_settings, resolve_options
from .reviews import UserInputError
from .scoring_consensus import SearchResult, compute_rating_targets, weigh_candidates

if TYPE_CHECKING:
    from .modeling_hhrrs import HHRRSForConditionalGeneration

# A graph attends to its whole cache at each step, which pays only for short summaries.
_MAX_GRAPH_CACHE_SIZE = 1024
ENCODER_INPUTS = inspect.signature(HHRRSEncoder.forward).parameters.keys() - {"self", "return_dict", *RECORD_OPTIONS}
# What a batch of the processor holds for the loss alone.
_LOSS_INPUTS = ("labels", "rating_labels", "target_capacity", "missing_history")
# Greedy decoding that only `prefix_allowed_tokens_fn` constrains, and only `max_length` stops.
_REPLAY_OPTIONS = {
    **dict.fromkeys(("eos_token_id", "forced_bos_token_id", "forced_eos_token_id", "early_stopping", "length_penalty")),
    **dict.fromkeys(("min_length", "min_new_tokens", "max_new_tokens", "no_repeat_ngram_size", "output_scores")),
    "num_beams": 1,
    "num_return_sequences": 1,
    "do_sample": False,
    "return_dict_in_generate": True,
    "output_logits": True,
}


def encode_reviews(model: "HHRRSForConditionalGeneration", inputs: Mapping[str, Tensor | int]) -> HHRRSEncoderOutput:
    """The encoder's output for prediction. On a GPU it comes from a graph, and has more padding than `inputs`."""
    encoder = model.get_encoder()
    # In float16, BART's layers read their output on the host to check for overflow.
    if "input_ids" not in inputs or model.dtype == torch.float16 or not _can_use_graphs(model):
        return encoder(**inputs)
    outputs = _run_in_buckets(model, "encoder", lambda padded: dict(encoder(**padded)), inputs)
    return HHRRSEncoderOutput(**cast(Options, outputs))


class GeneratedSummaries(NamedTuple):
    """The result of `generate_summaries`."""

    output: Tensor | GenerateOutput  # what `generate` returns
    features: Tensor | None = None  # (batch, features): the `SummaryFeatures` of each review's first summary


def can_use_rating(model: "HHRRSForConditionalGeneration", options: Options) -> bool:
    """Whether a review's rating can choose its summary under the resolved `options`."""
    return model.summary_statistics is not None and _is_reranked(options)


def check_use_rating(model: "HHRRSForConditionalGeneration", options: Options) -> None:
    if model.summary_statistics is None:
        raise UserInputError(
            "use_rating=True needs a model with summary statistics, but this one has none. Training or fine-tuning "
            "with hhrrs train or HHRRSTrainer fits them where summary_statistics is true."
        )
    if not _is_reranked(options):
        raise UserInputError(
            f"use_rating=True needs beam search with consensus, got consensus={options['consensus']}, "
            f"num_beams={options.get('num_beams', 1)} and do_sample={options.get('do_sample', False)}."
        )


def check_adapter_type(model: object) -> None:
    """Refuses a PEFT model that adds virtual tokens, which the search and the review's masks would ignore."""
    adapter_config = getattr(model, "active_peft_config", None)
    if adapter_config is not None and adapter_config.is_prompt_learning:
        raise UserInputError(f"The adapter has peft_type={adapter_config.peft_type.value}. {PROMPT_LEARNING_MESSAGE}")


def generate_summaries(
    model: "HHRRSForConditionalGeneration", generation_config: GenerationConfig | None, arguments: Options
) -> GeneratedSummaries:
    """Runs `generate` with its keyword `arguments`. With `use_rating`, each summary agrees with `rating_labels`."""
    use_rating, rating_labels = arguments.get("use_rating"), arguments.get("rating_labels")
    arguments = {name: value for name, value in arguments.items() if name not in (*_LOSS_INPUTS, "use_rating")}
    encoded = arguments.pop("encoder_outputs", None)
    inputs = {name: arguments.pop(name) for name in ENCODER_INPUTS & arguments.keys()}
    inputs = {name: value for name, value in inputs.items() if value is not None}
    options = resolve_options(model, generation_config, arguments)
    arguments.pop("consensus", None)
    if use_rating:
        check_use_rating(model, options)
    if "stop_strings" in options and model.processor is not None:
        arguments.setdefault("tokenizer", model.processor.tokenizer)
    stock_generate = partial(GenerationMixin.generate, model, generation_config=generation_config, **arguments)
    is_guided, returns_dict = can_use_rating(model, options), options.get("return_dict_in_generate")
    # Unless the statistics guide the search, transformers' loop finds the same summaries, and makes its own output.
    settings = None if _is_sharded(model) or (returns_dict and not is_guided) else get_search_settings(options)
    if encoded is None and (not inputs or (settings is None and not _is_reranked(options))):
        return GeneratedSummaries(stock_generate(**inputs))

    if encoded is None:
        records = {name: options[name] for name in RECORD_OPTIONS if options.get(name)}
        is_graph_suitable = settings is not None and not records
        encoded = encode_reviews(model, inputs) if is_graph_suitable else model.get_encoder()(**inputs, **records)
    search_inputs = {name: encoded[name] for name in SEARCH_INPUTS if name in encoded}
    if is_guided:
        search_inputs["rating_targets"] = compute_rating_targets(
            model.config, encoded, rating_labels if use_rating else None
        )
    if settings is not None:
        summaries, features = _search(model, settings, search_inputs)
        output = _create_beam_output(model, summaries, encoded, settings, options) if returns_dict else summaries
        return GeneratedSummaries(output, features)
    # transformers repeats the rows of `encoder_outputs` for the beams in place, so it gets a copy.
    stock_generate = partial(stock_generate, encoder_outputs=type(encoded)(**encoded))
    if not _is_reranked(options):
        return GeneratedSummaries(stock_generate())
    return _rerank_stock_search(model, stock_generate, options, search_inputs)


def _create_beam_output(
    model: "HHRRSForConditionalGeneration",
    summaries: Tensor,
    encoded: HHRRSEncoderOutput,
    settings: SearchSettings,
    options: Options,
) -> GenerateBeamEncoderDecoderOutput:
    """The result of `return_dict_in_generate` for the static search's `summaries` (rows, tokens).

    transformers' loop decodes each of them again, so a step's values have one row for each returned summary.
    """
    token_ids = summaries.tolist()
    repeated: Options = {
        name: value.repeat_interleave(settings.num_return_sequences, dim=0) if isinstance(value, Tensor) else value
        for name, value in encoded.items()
    }
    replay_options = {name: options[name] for name in (*RECORD_OPTIONS, *_EXECUTION_OPTIONS) if name in options}
    replay = GenerationMixin.generate(
        model,
        encoder_outputs=HHRRSEncoderOutput(**repeated),
        prefix_allowed_tokens_fn=lambda row, prefix: [token_ids[row][len(prefix)]],
        **replay_options | _REPLAY_OPTIONS,
        max_length=summaries.shape[1],
        decoder_start_token_id=settings.decoder_start_token_id,
    )
    log_probs = torch.stack(replay.logits, dim=1).log_softmax(-1)
    token_mask = summaries[:, 1:] != settings.pad_token_id
    token_log_probs = log_probs.gather(-1, summaries[:, 1:, None])[..., 0].masked_fill(~token_mask, 0)
    fields: dict[str, Any] = dict(replay) | {
        "sequences": summaries,
        "beam_indices": torch.where(token_mask, torch.arange(len(summaries), device=summaries.device)[:, None], -1),
        "logits": replay.logits if options.get("output_logits") else None,
    }
    if options.get("output_scores"):
        fields["scores"] = log_probs.unbind(1)
        fields["sequences_scores"] = token_log_probs.sum(1) / token_mask.sum(1) ** settings.length_penalty
    return GenerateBeamEncoderDecoderOutput(**fields)


def _is_reranked(options: Options) -> bool:
    return options["consensus"] and options.get("num_beams", 1) > 1 and not options.get("do_sample")


def _is_sharded(model: "HHRRSForConditionalGeneration") -> bool:
    """Whether weights are gathered or moved around `forward`, which the static search does not call."""
    if is_split_across_devices(model):
        return True
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return False
    from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

    is_fsdp = any(isinstance(module, FSDPModule | FullyShardedDataParallel) for module in model.modules())
    return is_fsdp or is_deepspeed_zero3_enabled()


def _can_use_graphs(model: "HHRRSForConditionalGeneration") -> bool:
    return (
        model.use_cuda_graphs
        and not model.training
        and not torch.is_grad_enabled()
        and model.graph_cache.validate(model)
    )


def _search(
    model: "HHRRSForConditionalGeneration", settings: SearchSettings, inputs: dict[str, Tensor]
) -> tuple[Tensor, Tensor | None]:
    """The summaries (batch * num_return_sequences, tokens), and the features of each review's first one."""
    search = partial(run_search, model, settings)
    if settings.get_cache_size(settings.step_count) <= _MAX_GRAPH_CACHE_SIZE and _can_use_graphs(model):
        outputs = _run_in_buckets(
            model, settings, search, inputs, partial(record_search, model, settings, model.graph_cache)
        )
    else:
        outputs = search(inputs)
    summaries = outputs["summaries"].flatten(0, 1)
    length = summaries.shape[1] - _count_padding_columns(summaries, settings.pad_token_id)
    return summaries[:, :length], outputs.get("features")


def _run_in_buckets(
    model: "HHRRSForConditionalGeneration",
    name: object,
    function: Callable[[ModelInputs], dict[str, Tensor]],
    inputs: Mapping[str, Tensor | int],
    record: Callable[..., Any] | None = None,
) -> dict[str, Tensor]:
    """Runs `function` as a graph, with tokens and rows padded to bucket sizes. The added rows repeat the last one."""
    padded = pad_to_buckets(inputs, model.config)
    example = next(value for value in padded.values() if isinstance(value, Tensor))
    row_count, bucket_size = len(example), round_to_bucket(len(example), 1, 2)
    if bucket_size > row_count:
        rows = torch.arange(bucket_size, device=example.device).clamp(max=row_count - 1)
        padded = {key: value[rows] if isinstance(value, Tensor) else value for key, value in padded.items()}
    return {key: value[:row_count] for key, value in model.graph_cache.run(name, function, padded, record).items()}


def _count_padding_columns(sequences: Tensor, pad_token_id: int) -> int:
    return int((sequences == pad_token_id).all(0).flip(0).cumprod(0).sum())


def _rerank_stock_search(
    model: "HHRRSForConditionalGeneration",
    generate: Callable[..., GenerateBeamEncoderDecoderOutput],
    options: Options,
    search_inputs: Mapping[str, Tensor],
) -> GeneratedSummaries:
    """The result of transformers' own beam search, in the reranker's order."""
    beam_count, return_count = options["num_beams"], options.get("num_return_sequences", 1)
    output = generate(num_return_sequences=beam_count, return_dict_in_generate=True, output_scores=True)
    assert output.scores is not None and output.sequences_scores is not None and output.beam_indices is not None
    sequences = output.sequences.unflatten(0, (-1, beam_count))
    prompt_length = sequences.shape[-1] - output.beam_indices.shape[-1]
    forced_count = int(prompt_length == 1 and "forced_bos_token_id" in options and len(output.scores) > 1)
    end_ids = torch.as_tensor(options.get("eos_token_id", []), dtype=torch.long).view(-1).to(sequences.device)

    # The search does not return its beams' scores at each step, but they follow from the tokens' scores.
    beam_scores = output.scores[0].new_full(sequences.shape[:2], -torch.inf)
    beam_scores[:, 0] = 0
    candidate_ids, candidate_probs = [], []
    for step_scores in output.scores[forced_count:]:
        log_probs, token_ids = step_scores.unflatten(0, (-1, beam_count)).topk(2 * beam_count)
        candidate_ids.append(token_ids.flatten(1))
        candidate_probs.append(weigh_candidates(beam_scores, log_probs))
        active_log_probs = log_probs.masked_fill(torch.isin(token_ids, end_ids), -torch.inf)
        beam_scores = (beam_scores[..., None] + active_log_probs).flatten(1).topk(beam_count).values
    result = SearchResult(
        summaries=sequences,
        pad_token_id=options["pad_token_id"],
        prompt_length=prompt_length + forced_count,
        scores=output.sequences_scores.view_as(beam_scores),
        candidate_ids=torch.stack(candidate_ids, dim=1),
        candidate_probs=torch.stack(candidate_probs, dim=1),
    )
    context = _create_context(search_inputs, model.summary_statistics)
    order, features = _rerank(
        model, context, result, [options.get("bos_token_id", -1), *end_ids.tolist()], return_count
    )
    rows = (order + beam_count * torch.arange(len(order), device=order.device)[:, None]).flatten()
    padding = _count_padding_columns(output.sequences[rows], options["pad_token_id"])
    best_sequences = output.sequences[rows, : output.sequences.shape[1] - padding]
    if not options.get("return_dict_in_generate"):
        return GeneratedSummaries(best_sequences, features)
    has_scores = options.get("output_scores")
    changes: Options = {
        "sequences": best_sequences,
        "beam_indices": output.beam_indices[rows, : output.beam_indices.shape[1] - padding],
        "scores": output.scores if has_scores else None,
        "sequences_scores": output.sequences_scores[rows] if has_scores else None,
    }
    return GeneratedSummaries(replace(output, **changes), features)
