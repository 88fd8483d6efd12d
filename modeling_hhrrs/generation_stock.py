"""The result of `return_dict_in_generate` for summaries that transformers' own generation loop did not choose."""

from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin
from transformers.generation.utils import GenerateBeamEncoderDecoderOutput

from .backbone import RECORD_OPTIONS
from .encoder_output import HHRRSEncoderOutput
from .generation_options import EXECUTION_OPTIONS, Options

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
    options: Options,
) -> GenerateBeamEncoderDecoderOutput:
    """Creates the result of `return_dict_in_generate` for the chosen `summaries` (rows, tokens).

    transformers' loop decodes each of them again, so a step's values have one row for each returned summary.
    """
    token_ids = summaries.tolist()
    repeated: Options = {
        name: value.repeat_interleave(len(summaries) // len(encoded.memory_mask), dim=0)
        if isinstance(value, Tensor)
        else value
        for name, value in encoded.items()
    }
    replay_options = {name: options[name] for name in (*RECORD_OPTIONS, *EXECUTION_OPTIONS) if name in options}
    replay = GenerationMixin.generate(
        model,
        encoder_outputs=HHRRSEncoderOutput(**repeated),
        prefix_allowed_tokens_fn=lambda row, prefix: [token_ids[row][len(prefix)]],
        **replay_options | _REPLAY_OPTIONS,
        max_length=summaries.shape[1],
        decoder_start_token_id=options["decoder_start_token_id"],
    )
    log_probs = torch.stack(replay.logits, dim=1).log_softmax(-1)
    token_mask = summaries[:, 1:] != options["pad_token_id"]
    token_log_probs = log_probs.gather(-1, summaries[:, 1:, None])[..., 0].masked_fill(~token_mask, 0)
    fields: dict[str, Any] = dict(replay) | {
        "sequences": summaries,
        "beam_indices": torch.where(token_mask, torch.arange(len(summaries), device=summaries.device)[:, None], -1),
        "logits": replay.logits if options.get("output_logits") else None,
    }
    if options.get("output_scores"):
        fields["scores"] = log_probs.unbind(1)
        fields["sequences_scores"] = token_log_probs.sum(1) / token_mask.sum(1) ** options.get("length_penalty", 1.0)
    return GenerateBeamEncoderDecoderOutput(**fields)
