"""`generate`: a beam search with static shapes, and transformers' own loop for the options that it lacks.

`prefill`, `decode_one_token` and `select_summaries` read no tensor value on the host, so each can be a CUDA graph. The
cache is never reordered: each step appends one entry for each beam, and a mask says which entries are a beam's own.
Without `consensus`, the search gives the tokens of transformers' own.
"""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, GenerationMixin
from transformers.generation.utils import GenerateBeamEncoderDecoderOutput, GenerateOutput
from transformers.integrations import is_deepspeed_zero3_enabled

from .configuration_hhrrs import HHRRSConfig
from .device_kernels import GraphCache, Replay, is_split_across_devices, use_fast_linear_kernels
from .encoder import PROMPT_LEARNING_MESSAGE, HHRRSEncoder, HHRRSEncoderOutput
from .layers import (
    CachedPlan,
    ModelInputs,
    TokenLayout,
    can_read_values,
    create_attention_bias,
    create_layout,
    embed_tokens,
    get_compute_dtype,
    pad_to_buckets,
    project_keys_and_values,
    round_to_bucket,
)
from .reranking import (
    DUPLICATE_PENALTY,
    SearchResult,
    SummaryStatistics,
    compute_features,
    compute_penalties,
    compute_rating_targets,
    find_borrowed_names,
    find_duplicates,
    rank_summaries,
    weigh_candidates,
)
from .reviews import UserInputError

if TYPE_CHECKING:
    from .modeling_hhrrs import HHRRSForConditionalGeneration

Nested = TypeVar("Nested")
KeyValueCache = list[tuple[Tensor, Tensor]]
# The arguments of `generate`, which transformers does not type.
Options = Mapping[str, Any]

# What a decoding step reads, apart from the memory and its mask.
_CONTEXT_FIELDS = ("review_ids", "node_memory", "node_mask", "summaries", "sentiment", "rating_targets")
SEARCH_INPUTS = ("last_hidden_state", "memory_mask", *_CONTEXT_FIELDS)
# Outside a graph, the cache grows by this many steps at a time, so that a large `max_length` costs nothing unused.
_GROWTH_STEPS = 8
# A summary of probability zero still ranks above an empty slot.
_MIN_SCORE = -1e9
# With summary statistics, the search continues until it has this many distinct summaries for each beam.
_SLOTS_PER_BEAM = 1.5
# And at each step it computes the penalties of this many candidates for each beam.
_GUIDED_CANDIDATES_PER_BEAM = 8
# It drops a summary whose end token is less probable than this, since such a summary is usually cut short.
_MIN_END_PROBABILITY = 0.05


@dataclass(frozen=True)
class SearchSettings:
    """The fields of `GenerationConfig` that the search follows, with transformers' defaults, and `consensus`."""

    max_length: int
    decoder_start_token_id: int
    eos_token_id: int
    pad_token_id: int
    bos_token_id: int | None = None
    forced_bos_token_id: int | None = None
    forced_eos_token_id: int | None = None
    min_length: int = 0
    num_beams: int = 1
    num_return_sequences: int = 1
    no_repeat_ngram_size: int = 0
    length_penalty: float = 1.0
    early_stopping: bool | str = False
    consensus: bool = False

    @property
    def prompt(self) -> list[int]:
        forced = [] if self.forced_bos_token_id is None else [self.forced_bos_token_id]
        return [self.decoder_start_token_id, *forced]

    @property
    def step_count(self) -> int:
        """The most calls of `decode_one_token`."""
        return self.max_length - len(self.prompt) - 1

    def get_cache_size(self, step_count: int) -> int:
        """The cache entries for `step_count` steps, aligned as the attention kernels need."""
        return -(-(len(self.prompt) + min(step_count, self.step_count) * self.num_beams) // 16) * 16


@dataclass
class SearchState:
    """The steps update these tensors in place. All but `length` have the batch as their first dimension."""

    length: Tensor  # (1,): the number of tokens in each active beam
    context: dict[str, Tensor]
    memory_cache: KeyValueCache
    memory_bias: Tensor  # (batch, 1, 1, memory tokens)
    cache: KeyValueCache
    cache_mask: Tensor  # (batch, beams, cache entries)
    tokens: Tensor  # (batch, beams, max_length)
    scores: Tensor  # (batch, beams)
    finished_tokens: Tensor  # (batch, slots, max_length), best first
    finished_scores: Tensor  # (batch, slots), -inf in an empty slot
    is_done: Tensor  # (batch,)
    candidate_ids: Tensor  # (batch, steps, beams * 2 * beams), for the consensus
    candidate_probs: Tensor


def prefill(
    model: "HHRRSForConditionalGeneration", encoded: Mapping[str, Tensor], settings: SearchSettings, cache_size: int
) -> SearchState:
    """Projects the memory, reads the prompt once for all beams, and chooses their first tokens."""
    memory, beam_count, prompt_length = encoded["last_hidden_state"], settings.num_beams, len(settings.prompt)
    batch_size, device, dtype = len(memory), memory.device, get_compute_dtype(memory)
    layers, layout = model.model.decoder.layers, create_layout(encoded["memory_mask"])
    packed_memory = layout.pack(memory).to(dtype)
    memory_cache = []
    for layer in layers:
        keys, values = project_keys_and_values(layer.encoder_attn, packed_memory, layout)
        memory_cache.append((keys, values))
    cache_shape = (batch_size, keys.shape[1], cache_size, keys.shape[3])
    tokens = torch.full((batch_size, beam_count, settings.max_length), settings.pad_token_id, device=device)
    statistics = _get_statistics(model, settings)
    slot_count = beam_count if statistics is None else math.ceil(_SLOTS_PER_BEAM * beam_count)
    finished_tokens = tokens.new_full((batch_size, slot_count, settings.max_length), settings.pad_token_id)
    for index, token_id in enumerate(settings.prompt):
        tokens[..., index].fill_(token_id)
    entries = torch.arange(cache_size, device=device)
    candidate_shape = (batch_size, settings.step_count + 1, 2 * beam_count**2 if settings.consensus else 0)
    state = SearchState(
        length=torch.full((1,), prompt_length, device=device),
        context=_create_context(encoded, statistics),
        memory_cache=memory_cache,
        memory_bias=create_attention_bias(encoded["memory_mask"][:, None], dtype),
        cache=[(keys.new_zeros(cache_shape), keys.new_zeros(cache_shape)) for _ in layers],
        cache_mask=(entries < prompt_length).repeat(batch_size, beam_count, 1),
        tokens=tokens,
        # The beams are equal, so only the first has a score.
        scores=torch.where(entries[:beam_count] == 0, 0.0, -torch.inf).repeat(batch_size, 1),
        finished_tokens=finished_tokens,
        finished_scores=torch.full((batch_size, slot_count), -torch.inf, device=device),
        is_done=torch.zeros(batch_size, dtype=torch.bool, device=device),
        candidate_ids=torch.zeros(candidate_shape, dtype=torch.long, device=device),
        candidate_probs=torch.zeros(candidate_shape, device=device),
    )
    positions = entries[:prompt_length]
    prompt, causal_mask = tokens[:, 0, :prompt_length], (entries <= positions[:, None])[None]
    states = _run_decoder(model, state, prompt, positions, positions, causal_mask)
    _advance_beams(state, _compute_log_probs(model, state, states[:, -1:], prompt[:, -1:]), settings, statistics)
    return state


def decode_one_token(model: "HHRRSForConditionalGeneration", state: SearchState, settings: SearchSettings) -> None:
    """Extends each beam by one token. The beams of a finished review go on, but change no result."""
    beam_count, prompt_length, position = settings.num_beams, len(settings.prompt), state.length - 1
    beams = torch.arange(beam_count, device=position.device)
    write_indices = prompt_length + (position - prompt_length) * beam_count + beams
    state.cache_mask |= torch.arange(state.cache_mask.shape[-1], device=position.device) == write_indices[:, None]
    last_tokens = state.tokens.index_select(2, position)[..., 0]
    states = _run_decoder(model, state, last_tokens, position, write_indices, state.cache_mask)
    log_probs = _compute_log_probs(model, state, states, last_tokens)
    _advance_beams(state, log_probs, settings, _get_statistics(model, settings))


def select_summaries(
    model: "HHRRSForConditionalGeneration", state: SearchState, settings: SearchSettings
) -> dict[str, Tensor]:
    """Each review's best `summaries` (batch, num_return_sequences, max_length), with the reranker's `features`."""
    if not settings.consensus:
        return {"summaries": state.finished_tokens[:, : settings.num_return_sequences].clone()}
    result = SearchResult(
        summaries=state.finished_tokens,
        pad_token_id=settings.pad_token_id,
        prompt_length=len(settings.prompt),
        scores=state.finished_scores,
        candidate_ids=state.candidate_ids,
        candidate_probs=state.candidate_probs,
    )
    special_token_ids = [
        token_id for token_id in (settings.bos_token_id, settings.eos_token_id) if token_id is not None
    ]
    order, features = _rerank(model, state.context, result, special_token_ids, settings.num_return_sequences)
    return {"summaries": state.finished_tokens.take_along_dim(order[..., None], dim=1), "features": features}


def _rerank(
    model: "HHRRSForConditionalGeneration",
    context: Mapping[str, Tensor],
    result: SearchResult,
    special_token_ids: list[int],
    return_count: int,
) -> tuple[Tensor, Tensor]:
    """The indices (batch, return_count) of the best summaries, and the features (batch, features) of the first."""
    features = compute_features(model.config, model.summary_statistics, context, result, special_token_ids)
    order = rank_summaries(model.summary_statistics, result.summaries, features)
    return order[:, :return_count], torch.stack(features, dim=-1).take_along_dim(order[:, :1, None], dim=1)[:, 0]


def _get_statistics(model: "HHRRSForConditionalGeneration", settings: SearchSettings) -> SummaryStatistics | None:
    return model.summary_statistics if settings.consensus else None


def _create_context(encoded: Mapping[str, Tensor], statistics: SummaryStatistics | None) -> dict[str, Tensor]:
    context = {name: encoded[name] for name in _CONTEXT_FIELDS if name in encoded}
    if statistics is not None:
        context["borrowed_names"] = find_borrowed_names(statistics, context)
    return context


def _run_decoder(
    model: "HHRRSForConditionalGeneration",
    state: SearchState,
    token_ids: Tensor,
    positions: Tensor,
    write_indices: Tensor,
    cache_mask: Tensor,
) -> Tensor:
    """The decoder's states (batch, queries, hidden) for `token_ids` (batch, queries)."""
    decoder, layout = model.model.decoder, TokenLayout(*token_ids.shape)
    states = embed_tokens(decoder, token_ids.flatten(), positions.expand_as(token_ids).flatten())
    self_plan = CachedPlan(
        layout, state.cache, create_attention_bias(cache_mask, state.memory_bias.dtype), write_indices
    )
    memory_plan = CachedPlan(layout, state.memory_cache, state.memory_bias)
    for layer in decoder.layers:
        # The third argument only switches cross-attention on: the memory's keys and values are in the plan.
        states = layer(states, self_plan, states, encoder_attention_mask=memory_plan)
    return layout.unpack(states)


def _compute_log_probs(
    model: "HHRRSForConditionalGeneration", state: SearchState, states: Tensor, token_ids: Tensor
) -> Tensor:
    """(batch, beams or 1, vocabulary)."""
    layout = TokenLayout(*token_ids.shape)
    logits, _ = model.compute_logits(layout.pack(states), layout.pack(token_ids), layout, state.context)
    return layout.unpack(logits.log_softmax(-1, dtype=torch.float32))


def find_top_k(values: Tensor, count: int, block_size: int = 64) -> tuple[Tensor, Tensor]:
    """`values.topk(count)`, faster on a large vocabulary: they lie in the blocks with the largest maxima."""
    size = values.shape[-1]
    if size < 2 * count * block_size:
        return values.topk(count)
    blocks = values.unfold(-1, block_size, block_size).amax(-1).topk(count).indices
    indices = (blocks[..., None] * block_size + torch.arange(block_size, device=values.device)).flatten(-2)
    remainder = torch.arange(size - size % block_size, size, device=values.device)
    indices = torch.cat([indices, remainder.expand(*indices.shape[:-1], -1)], dim=-1)
    top_values, order = values.gather(-1, indices).topk(count)
    return top_values, indices.gather(-1, order)


def _find_candidates(state: SearchState, log_probs: Tensor, settings: SearchSettings) -> tuple[Tensor, Tensor]:
    """Each beam's most probable tokens that the settings allow, and their log probabilities.

    There are twice as many as beams, so that enough remain active even if each beam's best token ends it.
    """
    tokens, size = state.tokens[:, : log_probs.shape[1]], settings.no_repeat_ngram_size
    if 0 < size <= settings.max_length:
        ngrams = tokens.unfold(-1, size, 1)
        offsets = torch.arange(settings.max_length, device=tokens.device)
        prefix = tokens.index_select(2, (state.length - size + 1 + offsets[: size - 1]).clamp(min=0))
        is_banned = (ngrams[..., :-1] == prefix[:, :, None]).all(-1) & (offsets[size - 1 :] < state.length)
        log_probs.scatter_add_(2, ngrams[..., -1], torch.where(is_banned, -torch.inf, 0.0))
    log_probs[..., settings.eos_token_id].masked_fill_(state.length < settings.min_length, -torch.inf)
    top_log_probs, top_ids = find_top_k(log_probs, 2 * settings.num_beams)
    if settings.forced_eos_token_id is not None:
        is_last = state.length == settings.max_length - 1
        forced = torch.where(torch.arange(top_ids.shape[-1], device=tokens.device) == 0, 0.0, -torch.inf)
        top_log_probs = torch.where(is_last, forced, top_log_probs)
        top_ids = top_ids.masked_fill(is_last, settings.forced_eos_token_id)
    return top_ids.expand(-1, settings.num_beams, -1), top_log_probs.expand(-1, settings.num_beams, -1)


def _select_continuations(
    state: SearchState, tokens: Tensor, scores: Tensor, settings: SearchSettings, statistics: SummaryStatistics
) -> Tensor:
    """The indices (batch, 2 * beams) of the best candidates by their `scores` minus the reranker's penalties.

    A candidate yields to a better one with the same words.

    Args:
        tokens: (batch, candidates, tokens), each beam with one of its next tokens.
        scores: (batch, candidates).
    """
    tokens = tokens[..., : int(state.length) + 1] if can_read_values(tokens) else tokens
    priorities, order = (scores - compute_penalties(statistics, state.context, tokens)).sort(descending=True)
    hashes = statistics.compute_text_hashes(tokens)
    keys = torch.where((tokens[..., 1:] == settings.eos_token_id).any(-1), -1 - hashes, hashes).gather(1, order)
    priorities = priorities - DUPLICATE_PENALTY * find_duplicates(keys)
    return order.gather(1, priorities.topk(2 * settings.num_beams).indices)


def _store_finished(
    state: SearchState, tokens: Tensor, scores: Tensor, settings: SearchSettings, statistics: SummaryStatistics | None
) -> None:
    """Merges summaries (batch, any, max_length) into the finished ones. A score of -inf marks one that continues."""
    scores = scores.masked_fill(state.is_done[:, None], -torch.inf)
    if statistics is None:  # transformers takes only those that would have been beams
        tokens, scores = tokens[:, : settings.num_beams], scores[:, : settings.num_beams]
    scores, order = torch.cat([state.finished_scores, scores], dim=1).sort(descending=True, stable=True)
    tokens = torch.cat([state.finished_tokens, tokens], dim=1)
    if statistics is not None:
        is_duplicate = find_duplicates(statistics.compute_text_hashes(tokens).gather(1, order))
        scores, distinct_order = (scores - DUPLICATE_PENALTY * is_duplicate).sort(descending=True, stable=True)
        order = order.gather(1, distinct_order)
    slot_count = state.finished_scores.shape[1]
    state.finished_tokens.copy_(tokens.take_along_dim(order[:, :slot_count, None], dim=1))
    state.finished_scores.copy_(scores[:, :slot_count])


def _advance_beams(
    state: SearchState, log_probs: Tensor, settings: SearchSettings, statistics: SummaryStatistics | None
) -> None:
    beam_count = settings.num_beams
    top_ids, top_log_probs = _find_candidates(state, log_probs, settings)
    if settings.consensus:
        step = state.length - len(settings.prompt)
        state.candidate_ids.index_copy_(1, step, top_ids.flatten(1)[:, None])
        state.candidate_probs.index_copy_(1, step, weigh_candidates(state.scores, top_log_probs)[:, None])

    candidate_count = beam_count * (2 if statistics is None else min(2 * beam_count, _GUIDED_CANDIDATES_PER_BEAM))
    scores, indices = (state.scores[..., None] + top_log_probs).flatten(1).topk(candidate_count)
    parents, next_ids = indices // (2 * beam_count), top_ids.flatten(1).gather(1, indices)
    tokens = state.tokens.take_along_dim(parents[..., None], dim=1).index_copy_(2, state.length, next_ids[..., None])
    if statistics is not None:
        indices = _select_continuations(state, tokens, scores, settings, statistics)
        scores, parents, next_ids = (values.gather(1, indices) for values in (scores, parents, next_ids))
        tokens = tokens.take_along_dim(indices[..., None], dim=1)
    is_last = state.length == settings.max_length - 1
    has_ended = (next_ids == settings.eos_token_id) | is_last

    # The start token does not count towards the length, and the new token does.
    length_factor = state.length.float() ** settings.length_penalty
    is_finished = has_ended
    if statistics is not None:
        is_finished = has_ended & ((scores - state.scores.gather(1, parents)).exp() >= _MIN_END_PROBABILITY) | is_last
    final_scores = torch.where(is_finished, (scores / length_factor).clamp(min=_MIN_SCORE), -torch.inf)
    _store_finished(state, tokens, final_scores, settings, statistics)

    active_indices = has_ended.to(torch.uint8).argsort(dim=1, stable=True)[:, :beam_count]
    state.tokens.copy_(tokens.take_along_dim(active_indices[..., None], dim=1))
    state.scores.copy_(scores.gather(1, active_indices))
    state.cache_mask.copy_(state.cache_mask.take_along_dim(parents.gather(1, active_indices)[..., None], dim=1))

    worst_score = state.finished_scores[:, -1]
    is_complete = worst_score > (-torch.inf if statistics is None else -DUPLICATE_PENALTY)
    if settings.early_stopping is not True:
        can_grow = settings.early_stopping == "never" and settings.length_penalty > 0
        best_factor = (settings.max_length - 1) ** settings.length_penalty if can_grow else length_factor
        is_complete &= state.scores.amax(1) / best_factor <= worst_score
    state.is_done |= is_complete | is_last
    state.length += 1


def run_search(
    model: "HHRRSForConditionalGeneration", settings: SearchSettings, encoded: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """The search without graphs, on `SEARCH_INPUTS`. On a CPU, finished reviews leave the batch."""
    memory = encoded["last_hidden_state"]
    outputs: dict[str, Tensor] = {}

    def store_outputs(state: SearchState, rows: Tensor) -> None:
        for name, value in select_summaries(model, state, settings).items():
            outputs.setdefault(name, value.new_empty(len(memory), *value.shape[1:]))[rows] = value

    # Inference mode makes each of a step's many small calls cheaper.
    with torch.inference_mode(), use_fast_linear_kernels(memory, few_rows=not model.is_int8):
        state = prefill(model, encoded, settings, settings.get_cache_size(_GROWTH_STEPS))
        state.context = _map_tensors(torch.clone, state.context)  # `_remove_finished` writes to them
        rows = torch.arange(len(memory), device=memory.device)
        step = 0
        while not state.is_done.all():
            if can_read_values(rows) and state.is_done.any():
                store_outputs(state, rows)
                rows = _remove_finished(state, rows)
            if step % _GROWTH_STEPS == 0:
                _grow_cache(state, settings.get_cache_size(step + _GROWTH_STEPS))
            decode_one_token(model, state, settings)
            step += 1
        store_outputs(state, rows)
    return _map_tensors(torch.clone, outputs)  # ordinary tensors, which autograd accepts


def record_search(
    model: "HHRRSForConditionalGeneration", settings: SearchSettings, graphs: GraphCache, inputs: ModelInputs
) -> Replay:
    """Captures the search as three graphs. The replay reads one value on the host for each step."""
    cache_size = settings.get_cache_size(settings.step_count)
    first, state = graphs.capture(lambda: prefill(model, cast(dict[str, Tensor], inputs), settings, cache_size))
    step, _ = graphs.capture(lambda: decode_one_token(model, state, settings))
    last, outputs = graphs.capture(lambda: select_summaries(model, state, settings))
    # The rest of the state returns to the pool for other shapes to use: `first` writes all of it anew.
    is_done = state.is_done

    def replay() -> dict[str, Tensor]:
        first.replay()
        for _ in range(settings.step_count):
            if all(is_done.tolist()):
                break
            step.replay()
        last.replay()
        return outputs

    return replay


def _grow_cache(state: SearchState, cache_size: int) -> None:
    if extra := cache_size - state.cache_mask.shape[-1]:
        state.cache = _map_tensors(lambda tensor: nn.functional.pad(tensor, (0, 0, 0, extra)), state.cache)
        state.cache_mask = nn.functional.pad(state.cache_mask, (0, extra))


def _remove_finished(state: SearchState, rows: Tensor) -> Tensor:
    """Shrinks the batch, and returns the remaining `rows`. The caches are large, so only the last rows move."""
    count = int((~state.is_done).sum())
    targets, sources = state.is_done[:count].nonzero()[:, 0], count + (~state.is_done[count:]).nonzero()[:, 0]

    def compact(tensor: Tensor) -> Tensor:
        return tensor.index_copy_(0, targets, tensor.index_select(0, sources))[:count]

    for field in fields(state):
        if field.name != "length":
            setattr(state, field.name, _map_tensors(compact, getattr(state, field.name)))
    return compact(rows)


def _map_tensors(function: Callable[[Tensor], Tensor], value: Nested) -> Nested:
    """`value`, a tensor or nested containers of tensors, with `function` applied to each tensor."""
    if isinstance(value, Tensor):
        return cast(Nested, function(value))
    if isinstance(value, dict):
        return cast(Nested, {name: function(tensor) for name, tensor in value.items()})
    assert isinstance(value, list | tuple)
    return cast(Nested, type(value)(_map_tensors(function, item) for item in value))


MAX_BEAM_COUNT = 128
MAX_LENGTH_PENALTY = 10
# A graph attends to its whole cache at each step, which pays only for short summaries.
_MAX_GRAPH_CACHE_SIZE = 1024

RECORD_OPTIONS = ("output_attentions", "output_hidden_states")
ENCODER_INPUTS = inspect.signature(HHRRSEncoder.forward).parameters.keys() - {"self", "return_dict", *RECORD_OPTIONS}
# What a batch of the processor holds for the loss alone.
_LOSS_INPUTS = ("labels", "rating_labels", "target_capacity", "missing_history")
# Options that change what is returned, and not the summaries.
_OUTPUT_OPTIONS = (*RECORD_OPTIONS, "output_scores", "output_logits", "return_dict_in_generate")
# Options that change only how transformers' loop computes, or that apply only to sampling.
_EXECUTION_OPTIONS = ("use_cache", "cache_implementation", "cache_config", "compile_config", "disable_compile")
_SAMPLING_OPTIONS = ("temperature", "top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff")
# Options that ask for nothing at these values, which are transformers' defaults.
_NEUTRAL_VALUES = {
    **dict.fromkeys(("do_sample", "synced_gpus", "renormalize_logits", "remove_invalid_values", "low_memory"), False),
    **dict.fromkeys(("repetition_penalty", "encoder_repetition_penalty", "guidance_scale", "num_beam_groups"), 1),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "diversity_penalty"), 0),
    "logits_processor": [],
    "stopping_criteria": [],
}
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
# A stored generation config also holds whatever else was passed to `from_pretrained`.
_CONFIG_OPTIONS = [name for name in vars(GenerationConfig()) if name[0] != "_" and name != "transformers_version"]
_SEARCH_OPTIONS = {field.name: field.default for field in fields(SearchSettings)}


def resolve_options(
    model: "HHRRSForConditionalGeneration", generation_config: GenerationConfig | None, overrides: Options
) -> dict[str, Any]:
    """The options that are set for a call of `generate`, with the lengths as `min_length` and `max_length`."""
    options: dict[str, Any] = {}
    for config in filter(None, (model.generation_config, generation_config)):
        options |= {name: value for name in _CONFIG_OPTIONS if (value := getattr(config, name, None)) is not None}
    options = {name: value for name, value in (options | dict(overrides)).items() if value is not None}
    options.setdefault("consensus", model.config.consensus)
    _validate_options(options, model.config)
    for bound in "min", "max":
        if f"{bound}_new_tokens" in options:
            options[f"{bound}_length"] = options.pop(f"{bound}_new_tokens") + 1
    return options


def _validate_options(options: Options, config: HHRRSConfig) -> None:
    """Refuses values that would overflow, or exhaust the memory or the position embeddings."""
    max_length, max_beam_count = config.max_position_embeddings, min(MAX_BEAM_COUNT, config.vocab_size // 2)
    limits = {
        "max_length": (2, max_length),
        "max_new_tokens": (1, max_length - 1),
        "num_beams": (1, max_beam_count),
        "num_return_sequences": (1, MAX_BEAM_COUNT),
        "length_penalty": (-MAX_LENGTH_PENALTY, MAX_LENGTH_PENALTY),
    }
    for name, (low, high) in limits.items():
        if name in options and not low <= options[name] <= high:
            raise UserInputError(f"{name} must be between {low} and {high}, got {options[name]}.")
    if not isinstance(options["consensus"], bool):
        raise UserInputError(f"consensus must be true or false, got {options['consensus']!r}.")
    beam_count, return_count = options.get("num_beams", 1), options.get("num_return_sequences", 1)
    if return_count > beam_count and (beam_count > 1 or not options.get("do_sample")):
        raise UserInputError(f"num_return_sequences must be <= num_beams ({beam_count}), got {return_count}.")


def get_search_settings(options: Options) -> SearchSettings | None:
    """The settings of the static search, or None where `options` ask for more than it does."""
    arguments = {
        name: value
        for name, value in options.items()
        if name not in (*_OUTPUT_OPTIONS, *_EXECUTION_OPTIONS, *_SAMPLING_OPTIONS)
        and not (name in _NEUTRAL_VALUES and value == _NEUTRAL_VALUES[name])
    }
    if arguments.keys() - _SEARCH_OPTIONS.keys():
        return None
    arguments = _SEARCH_OPTIONS | arguments
    for name in "eos_token_id", "forced_eos_token_id":  # some releases of the Trainer store one id as a list
        if isinstance(arguments[name], list) and len(arguments[name]) == 1:
            (arguments[name],) = arguments[name]
    early_stopping, length_penalty = arguments.pop("early_stopping"), arguments.pop("length_penalty")
    # Several token ids, a required option that is not set, or a value that transformers will refuse.
    if not all(value is None or isinstance(value, int) for value in arguments.values()):
        return None
    if early_stopping not in (True, False, "never"):
        return None
    is_greedy, consensus = arguments["num_beams"] == 1, arguments.pop("consensus")
    settings = SearchSettings(
        **arguments,
        length_penalty=float(length_penalty),
        early_stopping=is_greedy or early_stopping,
        consensus=consensus and not is_greedy,
    )
    return settings if settings.step_count >= 0 else None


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
