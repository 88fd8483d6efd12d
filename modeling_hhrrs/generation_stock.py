"""Conversions between the results of transformers' own generation loop and those of the static search."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin
from transformers.generation.utils import GenerateBeamEncoderDecoderOutput

from .backbone import RECORD_OPTIONS
from .beam_search import SearchSettings
from .encoder_output import HHRRSEncoderOutput
from .generation_options import EXECUTION_OPTIONS, Options
from .scoring import Candidates, weigh_step_tokens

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


def create_beam_output(
    model: GenerationMixin,
    summaries: Tensor,
    encoded: HHRRSEncoderOutput,
    settings: SearchSettings,
    options: Options,
) -> GenerateBeamEncoderDecoderOutput:
    """Creates the result of `return_dict_in_generate` for the static search's `summaries` (rows, tokens).

    transformers' loop decodes each of them again, so a step's values have one row for each returned summary.
    """
    token_ids = summaries.tolist()
    repeated: Options = {
        name: value.repeat_interleave(settings.num_return_sequences, dim=0) if isinstance(value, Tensor) else value
        for name, value in encoded.items()
    }
    replay_options = {name: options[name] for name in (*RECORD_OPTIONS, *EXECUTION_OPTIONS) if name in options}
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


def convert_to_candidates(output: GenerateBeamEncoderDecoderOutput, options: Options) -> Candidates:
    """Converts the `output` of transformers' beam search, which has returned all its beams with their scores."""
    assert output.scores is not None and output.sequences_scores is not None and output.beam_indices is not None
    beam_count = options["num_beams"]
    sequences = output.sequences.unflatten(0, (-1, beam_count))
    prompt_length = sequences.shape[-1] - output.beam_indices.shape[-1]
    forced_count = int(prompt_length == 1 and "forced_bos_token_id" in options and len(output.scores) > 1)
    end_ids = torch.as_tensor(options.get("eos_token_id", []), dtype=torch.long).view(-1).to(sequences.device)

    # The search does not return its beams' scores at each step, but they follow from the tokens' scores.
    beam_scores = output.scores[0].new_full(sequences.shape[:2], -torch.inf)
    beam_scores[:, 0] = 0
    step_token_ids, step_probs = [], []
    for step_scores in output.scores[forced_count:]:
        log_probs, token_ids = step_scores.unflatten(0, (-1, beam_count)).topk(2 * beam_count)
        step_token_ids.append(token_ids.flatten(1))
        step_probs.append(weigh_step_tokens(beam_scores, log_probs))
        active_log_probs = log_probs.masked_fill(torch.isin(token_ids, end_ids), -torch.inf)
        beam_scores = (beam_scores[..., None] + active_log_probs).flatten(1).topk(beam_count).values
    return Candidates(
        token_ids=sequences,
        log_probs=output.sequences_scores.view_as(beam_scores),
        prompt_length=prompt_length + forced_count,
        step_token_ids=torch.stack(step_token_ids, dim=1),
        step_probs=torch.stack(step_probs, dim=1),
    )


def select_beams(
    output: GenerateBeamEncoderDecoderOutput, summaries: Tensor, order: Tensor, options: Options
) -> GenerateBeamEncoderDecoderOutput:
    """Reduces `output` to the chosen `summaries` (rows, tokens), which are its beams `order` (batch, returned)."""
    assert output.sequences_scores is not None and output.beam_indices is not None
    rows = (order + options["num_beams"] * torch.arange(len(order), device=order.device)[:, None]).flatten()
    padding = output.sequences.shape[1] - summaries.shape[1]
    has_scores = options.get("output_scores")
    changes: Options = {
        "sequences": summaries,
        "beam_indices": output.beam_indices[rows, : output.beam_indices.shape[1] - padding],
        "scores": output.scores if has_scores else None,
        "sequences_scores": output.sequences_scores[rows] if has_scores else None,
    }
    return replace(output, **changes)
