"""The options of `generate`: their defaults, their limits, and which of them the static search follows."""

from collections.abc import Mapping
from dataclasses import fields
from numbers import Real
from typing import Any, Literal, get_args

from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from .backbone import RECORD_OPTIONS
from .beam_search import SearchSettings
from .reviews import UserInputError

# The arguments of `generate`, which transformers does not type.
Options = Mapping[str, Any]
SummaryStyle = Literal["auto", "quote", "generate"]

# The arguments of `generate` that transformers lacks. They apply under `consensus`.
SCORER_OPTIONS = ("consensus", "summary_style", "min_confidence")
# A summary with a lower confidence needs review, unless a call sets `min_confidence`.
DEFAULT_MIN_CONFIDENCE = 0.9

MAX_BEAM_COUNT = 128
MAX_LENGTH_PENALTY = 10

# Options that change what is returned, and not the summaries.
_OUTPUT_OPTIONS = (*RECORD_OPTIONS, "output_scores", "output_logits", "return_dict_in_generate")
# Options that change only how transformers' loop computes, or that apply only to sampling.
EXECUTION_OPTIONS = ("use_cache", "cache_implementation", "cache_config", "compile_config", "disable_compile")
_SAMPLING_OPTIONS = ("temperature", "top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff")
# Options that ask for nothing at these values, which are transformers' defaults.
_NEUTRAL_VALUES = {
    **dict.fromkeys(("do_sample", "synced_gpus", "renormalize_logits", "remove_invalid_values", "low_memory"), False),
    **dict.fromkeys(("repetition_penalty", "encoder_repetition_penalty", "guidance_scale", "num_beam_groups"), 1),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "diversity_penalty"), 0),
    "logits_processor": [],
    "stopping_criteria": [],
}
# A stored generation config also holds whatever else was passed to `from_pretrained`.
_CONFIG_OPTIONS = [name for name in vars(GenerationConfig()) if name[0] != "_" and name != "transformers_version"]
_SEARCH_OPTIONS = {field.name: field.default for field in fields(SearchSettings)}


def resolve_options(
    model: PreTrainedModel, generation_config: GenerationConfig | None, overrides: Options
) -> dict[str, Any]:
    """Returns the options that are set for a call of `generate`, with the lengths as `min_length` and `max_length`."""
    options: dict[str, Any] = {}
    for config in filter(None, (model.generation_config, generation_config)):
        options |= {name: value for name in _CONFIG_OPTIONS if (value := getattr(config, name, None)) is not None}
    options = {name: value for name, value in (options | dict(overrides)).items() if value is not None}
    options.setdefault("consensus", model.config.consensus)
    _validate_options(options, model.config)
    options.setdefault("summary_style", "auto")
    options.setdefault("min_confidence", DEFAULT_MIN_CONFIDENCE)
    for bound in "min", "max":
        if f"{bound}_new_tokens" in options:
            options[f"{bound}_length"] = options.pop(f"{bound}_new_tokens") + 1
    return options


def _validate_options(options: Options, config: PreTrainedConfig) -> None:
    """Refuses values that would overflow, or exhaust the memory or the position embeddings."""
    max_length, max_beam_count = config.max_position_embeddings, min(MAX_BEAM_COUNT, config.vocab_size // 2)
    limits = {
        "max_length": (2, max_length),
        "max_new_tokens": (1, max_length - 1),
        "num_beams": (1, max_beam_count),
        "num_return_sequences": (1, MAX_BEAM_COUNT),
        "length_penalty": (-MAX_LENGTH_PENALTY, MAX_LENGTH_PENALTY),
        "min_confidence": (0, 1),
    }
    for name, (low, high) in limits.items():
        if name in options and not (isinstance(options[name], Real) and low <= options[name] <= high):
            raise UserInputError(f"{name} must be between {low} and {high}, got {options[name]!r}.")
    if not isinstance(options["consensus"], bool):
        raise UserInputError(f"consensus must be true or false, got {options['consensus']!r}.")
    beam_count, return_count = options.get("num_beams", 1), options.get("num_return_sequences", 1)
    if return_count > beam_count and (beam_count > 1 or not options.get("do_sample")):
        raise UserInputError(f"num_return_sequences must be <= num_beams ({beam_count}), got {return_count}.")
    if (style := options.get("summary_style", "auto")) not in get_args(SummaryStyle):
        raise UserInputError(f"summary_style must be one of {', '.join(get_args(SummaryStyle))}, got {style!r}.")
    if not is_scored(options) and (style == "quote" or options.get("min_confidence")):
        name = "summary_style" if style == "quote" else "min_confidence"
        raise UserInputError(
            f"{name}={options[name]} needs the scorer, so consensus=True and do_sample=False, "
            f"got consensus={options['consensus']} and do_sample={options.get('do_sample', False)}."
        )


def _get_search_arguments(options: Options) -> dict[str, Any]:
    """Returns those of `options` that change which summaries a search finds."""
    ignored_names = (*_OUTPUT_OPTIONS, *EXECUTION_OPTIONS, *_SAMPLING_OPTIONS, "summary_style", "min_confidence")
    return {
        name: value
        for name, value in options.items()
        if name not in ignored_names and not (name in _NEUTRAL_VALUES and value == _NEUTRAL_VALUES[name])
    }


def exclude_quotes(options: Options) -> Options:
    """Returns `options` without quotes where one of them, such as `bad_words_ids`, only binds generated summaries."""
    constraint_names = _get_search_arguments(options).keys() - _SEARCH_OPTIONS.keys()
    if constraint_names and options["summary_style"] == "quote":
        raise UserInputError(f"summary_style=quote does not support {min(constraint_names)}, which needs a search.")
    return {**options, "summary_style": "generate"} if constraint_names else options


def get_search_settings(options: Options) -> SearchSettings | None:
    """Returns the settings of the static search, or None where `options` ask for more than it does."""
    arguments = _get_search_arguments(options)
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


def is_scored(options: Options) -> bool:
    """Returns whether the model's scorer chooses the summaries under the resolved `options`."""
    return options["consensus"] and not options.get("do_sample")
