"""A beam search with static shapes. Without `consensus`, it gives the tokens of transformers' own.

`prefill` and `decode_one_token` read no tensor value on the host, so each can be a CUDA graph. The cache is never
reordered: each step appends one entry for each beam, and a mask says which entries are a beam's own.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Protocol, TypeVar, cast

import torch
from torch import Tensor, nn

from .backbone import BackboneDecoder, SearchCache
from .backbone_cpu_kernels import use_fast_linear_kernels
from .backbone_cuda_graphs import GraphCache, Replay
from .backbone_packing import ModelInputs, TokenLayout, can_read_values

Nested = TypeVar("Nested")

# The encoder's outputs that the decoder attends to. Each step gets the search's other inputs as its context.
MEMORY_FIELDS = ("last_hidden_state", "memory_mask")
# Outside a graph, the cache grows by this many steps at a time, so that a large `max_length` costs nothing unused.
_GROWTH_STEPS = 8
# A summary of probability zero still ranks above an empty slot.
_MIN_SCORE = -1e9
# Under `consensus`, the search continues until it has this many summaries for each beam.
_SLOTS_PER_BEAM = 1.25
# It then drops a summary whose end token is less probable than this, since such a summary is usually cut short.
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
        """Returns the number of cache entries for `step_count` steps, aligned as the attention kernels need."""
        return -(-(len(self.prompt) + min(step_count, self.step_count) * self.num_beams) // 16) * 16


class SearchModel(Protocol):
    """What the search needs of a model."""

    is_int8: bool

    def get_decoder(self) -> BackboneDecoder: ...

    def compute_logits(
        self, states: Tensor, previous_ids: Tensor | None, layout: TokenLayout, context: Mapping[str, Tensor]
    ) -> tuple[Tensor, Tensor | None]: ...


@dataclass
class SearchState:
    """The steps update these tensors in place. All but `length` have the batch as their first dimension."""

    length: Tensor  # (1,): the number of tokens in each active beam
    context: dict[str, Tensor]
    cache: SearchCache
    cache_mask: Tensor  # (batch, beams, cache entries)
    tokens: Tensor  # (batch, beams, max_length)
    scores: Tensor  # (batch, beams)
    finished_tokens: Tensor  # (batch, slots, max_length), best first
    finished_scores: Tensor  # (batch, slots), -inf in an empty slot
    is_done: Tensor  # (batch,)

    def get_results(self) -> dict[str, Tensor]:
        return {"token_ids": self.finished_tokens, "scores": self.finished_scores}


def prefill(model: SearchModel, settings: SearchSettings, inputs: Mapping[str, Tensor], cache_size: int) -> SearchState:
    """Projects the memory in `inputs`, reads the prompt once for all beams, and chooses their first tokens."""
    memory, beam_count, prompt_length = inputs["last_hidden_state"], settings.num_beams, len(settings.prompt)
    batch_size, device, decoder = len(memory), memory.device, model.get_decoder()
    tokens = torch.full((batch_size, beam_count, settings.max_length), settings.pad_token_id, device=device)
    for index, token_id in enumerate(settings.prompt):
        tokens[..., index].fill_(token_id)
    slot_count = math.ceil(_SLOTS_PER_BEAM * beam_count) if settings.consensus else beam_count
    entries = torch.arange(cache_size, device=device)
    state = SearchState(
        length=torch.full((1,), prompt_length, device=device),
        context={name: tensor for name, tensor in inputs.items() if name not in MEMORY_FIELDS},
        cache=decoder.create_search_cache(memory, inputs["memory_mask"], cache_size),
        cache_mask=(entries < prompt_length).repeat(batch_size, beam_count, 1),
        tokens=tokens,
        # The beams are equal, so only the first has a score.
        scores=torch.where(entries[:beam_count] == 0, 0.0, -torch.inf).repeat(batch_size, 1),
        finished_tokens=tokens.new_full((batch_size, slot_count, settings.max_length), settings.pad_token_id),
        finished_scores=torch.full((batch_size, slot_count), -torch.inf, device=device),
        is_done=torch.zeros(batch_size, dtype=torch.bool, device=device),
    )
    positions, prompt = entries[:prompt_length], tokens[:, 0, :prompt_length]
    causal_mask = (entries <= positions[:, None])[None]
    states = decoder.decode_step(
        prompt, state.cache, positions=positions, write_indices=positions, cache_mask=causal_mask
    )
    _advance_beams(state, _compute_log_probs(model, state, states[:, -1:], prompt[:, -1:]), settings)
    return state


def decode_one_token(model: SearchModel, settings: SearchSettings, state: SearchState) -> None:
    """Extends each beam of `state` by one token. The beams of a finished review go on, but change no result."""
    beam_count, prompt_length, position = settings.num_beams, len(settings.prompt), state.length - 1
    beams = torch.arange(beam_count, device=position.device)
    write_indices = prompt_length + (position - prompt_length) * beam_count + beams
    state.cache_mask |= torch.arange(state.cache_mask.shape[-1], device=position.device) == write_indices[:, None]
    last_tokens = state.tokens.index_select(2, position)[..., 0]
    states = model.get_decoder().decode_step(
        last_tokens, state.cache, positions=position, write_indices=write_indices, cache_mask=state.cache_mask
    )
    _advance_beams(state, _compute_log_probs(model, state, states, last_tokens), settings)


def _compute_log_probs(model: SearchModel, state: SearchState, states: Tensor, token_ids: Tensor) -> Tensor:
    """Computes the log probabilities (batch, beams or 1, vocabulary) that follow `token_ids`, from their `states`.

    They include any `token_bias` (batch, vocabulary) among the search's inputs.
    """
    layout = TokenLayout(*token_ids.shape)
    logits, _ = model.compute_logits(layout.pack(states), layout.pack(token_ids), layout, state.context)
    log_probs = layout.unpack(logits.log_softmax(-1, dtype=torch.float32))
    return log_probs.add_(state.context["token_bias"][:, None]) if "token_bias" in state.context else log_probs


def find_top_k(values: Tensor, count: int, block_size: int = 64) -> tuple[Tensor, Tensor]:
    """Computes `values.topk(count)` from the blocks with the largest maxima, which is faster on a large vocabulary."""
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
    """Returns each beam's most probable tokens that the settings allow, and their log probabilities.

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


def _store_finished(state: SearchState, tokens: Tensor, scores: Tensor, settings: SearchSettings) -> None:
    """Merges summaries (batch, any, max_length) into the finished ones. A score of -inf marks one that continues."""
    scores = scores.masked_fill(state.is_done[:, None], -torch.inf)
    if not settings.consensus:  # transformers takes only those that would have been beams
        tokens, scores = tokens[:, : settings.num_beams], scores[:, : settings.num_beams]
    scores, order = torch.cat([state.finished_scores, scores], dim=1).sort(descending=True, stable=True)
    tokens = torch.cat([state.finished_tokens, tokens], dim=1)
    slot_count = state.finished_scores.shape[1]
    state.finished_tokens.copy_(tokens.take_along_dim(order[:, :slot_count, None], dim=1))
    state.finished_scores.copy_(scores[:, :slot_count])


def _advance_beams(state: SearchState, log_probs: Tensor, settings: SearchSettings) -> None:
    beam_count = settings.num_beams
    top_ids, top_log_probs = _find_candidates(state, log_probs, settings)
    scores, indices = (state.scores[..., None] + top_log_probs).flatten(1).topk(2 * beam_count)
    parents, next_ids = indices // (2 * beam_count), top_ids.flatten(1).gather(1, indices)
    tokens = state.tokens.take_along_dim(parents[..., None], dim=1).index_copy_(2, state.length, next_ids[..., None])
    is_last = state.length == settings.max_length - 1
    has_ended = (next_ids == settings.eos_token_id) | is_last

    # The start token does not count towards the length, and the new token does.
    length_factor = state.length.float() ** settings.length_penalty
    is_finished = has_ended
    if settings.consensus:
        is_finished = has_ended & ((scores - state.scores.gather(1, parents)).exp() >= _MIN_END_PROBABILITY) | is_last
    final_scores = torch.where(is_finished, (scores / length_factor).clamp(min=_MIN_SCORE), -torch.inf)
    _store_finished(state, tokens, final_scores, settings)

    active_indices = has_ended.to(torch.uint8).argsort(dim=1, stable=True)[:, :beam_count]
    state.tokens.copy_(tokens.take_along_dim(active_indices[..., None], dim=1))
    state.scores.copy_(scores.gather(1, active_indices))
    state.cache_mask.copy_(state.cache_mask.take_along_dim(parents.gather(1, active_indices)[..., None], dim=1))

    worst_score = state.finished_scores[:, -1]
    is_complete = worst_score > -torch.inf
    if settings.early_stopping is not True:
        can_grow = settings.early_stopping == "never" and settings.length_penalty > 0
        best_factor = (settings.max_length - 1) ** settings.length_penalty if can_grow else length_factor
        is_complete &= state.scores.amax(1) / best_factor <= worst_score
    state.is_done |= is_complete | is_last
    state.length += 1


def run_search(model: SearchModel, settings: SearchSettings, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Searches without graphs, and returns `SearchState.get_results`. On a CPU, finished reviews leave the batch."""
    memory = inputs["last_hidden_state"]
    outputs: dict[str, Tensor] = {}

    def store_outputs(state: SearchState, rows: Tensor) -> None:
        for name, value in state.get_results().items():
            outputs.setdefault(name, value.new_empty(len(memory), *value.shape[1:]))[rows] = value

    # Inference mode makes each of a step's many small calls cheaper.
    with torch.inference_mode(), use_fast_linear_kernels(memory, few_rows=not model.is_int8):
        state = prefill(model, settings, inputs, settings.get_cache_size(_GROWTH_STEPS))
        state.context = _map_tensors(torch.clone, state.context)  # `_remove_finished` writes to them
        rows = torch.arange(len(memory), device=memory.device)
        step = 0
        while not state.is_done.all():
            if can_read_values(rows) and state.is_done.any():
                store_outputs(state, rows)
                rows = _remove_finished(state, rows)
            if step % _GROWTH_STEPS == 0:
                _grow_cache(state, settings.get_cache_size(step + _GROWTH_STEPS))
            decode_one_token(model, settings, state)
            step += 1
        store_outputs(state, rows)
    return _map_tensors(torch.clone, outputs)  # ordinary tensors, which autograd accepts


def record_search(model: SearchModel, settings: SearchSettings, graphs: GraphCache, inputs: ModelInputs) -> Replay:
    """Captures `run_search` as two graphs. The replay reads one value on the host for each step."""
    cache_size, tensors = settings.get_cache_size(settings.step_count), cast(dict[str, Tensor], inputs)
    first, state = graphs.capture(lambda: prefill(model, settings, tensors, cache_size))
    step, _ = graphs.capture(lambda: decode_one_token(model, settings, state))
    # The rest of the state returns to the pool for other shapes to use: `first` writes all of it anew.
    is_done, outputs = state.is_done, state.get_results()

    def replay() -> dict[str, Tensor]:
        first.replay()
        for _ in range(settings.step_count):
            if all(is_done.tolist()):
                break
            step.replay()
        return outputs

    return replay


def _grow_cache(state: SearchState, cache_size: int) -> None:
    if extra := cache_size - state.cache_mask.shape[-1]:
        entries = _map_tensors(lambda tensor: nn.functional.pad(tensor, (0, 0, 0, extra)), state.cache.entries)
        state.cache = state.cache._replace(entries=entries)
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
    """Applies `function` to each tensor in `value`, which is a tensor or nested containers of tensors."""
    if isinstance(value, Tensor):
        return cast(Nested, function(value))
    if isinstance(value, dict):
        return cast(Nested, {name: function(tensor) for name, tensor in value.items()})
    if isinstance(value, SearchCache):
        return cast(Nested, SearchCache._make(_map_tensors(function, item) for item in value))
    assert isinstance(value, list | tuple)
    return cast(Nested, type(value)(_map_tensors(function, item) for item in value))
