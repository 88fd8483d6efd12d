"""Resolves a run's flags to the settings that identify it, defaults included."""

import inspect
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from transformers import Seq2SeqTrainingArguments

from ..checkpoint_files import EXTENSION_PREFIX, compute_weights_digest
from ..configuration_hhrrs import HHRRSConfig, get_earlier_settings
from ..processing_hhrrs import HHRRSProcessor
from ..reviews import compute_digest
from ..runtime.loading import read_config
from ..training.arguments import HHRRSTrainingArguments
from ..training.flags import JobOptions
from ..training.settings import CONFIG_SETTINGS, PROCESSOR_SETTINGS

Settings = dict[str, object]

# The settings that the first keys lacked, each with the value at which the code before it behaved. A key omits a
# setting at that value, so stored results keep their keys. A new processor or training setting needs an entry here.
ADDED_SETTINGS: Settings = get_earlier_settings(4) | {"starter_corpus": False}

_WITHOUT_EFFECT_ON_RESULTS = {"hub_token", "cuda_graphs", "logging_nan_inf_filter", "language", "trust_remote_code"}
_LEARNING_RATES = ("learning_rate", "new_module_learning_rate", "bias_learning_rate")


def resolve_settings(flags: Mapping[str, object], is_reference: bool) -> Settings:
    """Returns the settings that a run's key hashes, which are equal for any spelling of it, on any hardware.

    Settings at transformers' own defaults are omitted, since its releases add and remove arguments.

    Args:
        flags: Typed flags of `hhrrs train`.
        is_reference: Whether the run is one of `BASELINES`, to which the HHRRS model's defaults do not apply.
    """
    defaults = {option.name: option.default for option in (*fields(JobOptions), *fields(HHRRSTrainingArguments))}
    if is_reference:
        del defaults["inner_dropout"]
    stock_defaults = {option.name: option.default for option in fields(Seq2SeqTrainingArguments)}
    values = {**defaults, **flags}
    settings: Settings = {name: value for name, value in values.items() if value != stock_defaults.get(name)}
    if not is_reference:
        settings = _get_model_defaults(str(values["model_name_or_path"])) | settings | _resolve_learning_rates(values)
        if not settings["customer_graph"]:  # it then has no effect
            del settings["customer_embedding"]
    return {name: _normalize_number(value) for name, value in settings.items() if _is_in_key(name, value)}


def _is_in_key(name: str, value: object) -> bool:
    return name not in _WITHOUT_EFFECT_ON_RESULTS and (name, value) not in ADDED_SETTINGS.items()


def _normalize_number(value: object) -> object:
    """Converts a `value` of 1.0 to 1: JSON distinguishes them, and a field of type `float | int` holds either."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _resolve_learning_rates(values: Mapping[str, object]) -> Settings:
    """Returns the learning rates of `values`, each default being derived from the rate before it."""
    learning_rates: dict[str, Any] = {name: values[name] for name in _LEARNING_RATES}
    arguments = HHRRSTrainingArguments(bf16=False, **learning_rates)
    return {name: getattr(arguments, name) for name in _LEARNING_RATES}


def _get_model_defaults(model_name: str) -> Settings:
    if (config := _find_trained_config(model_name)) is not None:
        # Fine-tuning inherits the checkpoint's settings, and its processor's, instead of this release's defaults.
        return {name: getattr(config, name) for name in CONFIG_SETTINGS} | _identify_subclass(Path(model_name))
    # The default of `dropout` is the backbone's, which `model_name` identifies.
    config_defaults = {name: getattr(HHRRSConfig, name) for name in CONFIG_SETTINGS if name != "dropout"}
    parameters = inspect.signature(HHRRSProcessor.__init__).parameters
    return config_defaults | {name: parameters[name].default for name in PROCESSOR_SETTINGS}


def _identify_subclass(directory: Path) -> Settings:
    """Returns the digests of a subclass's checkpoint in `directory`, whose code is edited between runs of a study."""
    sources = [path.read_text(encoding="utf-8") for path in sorted(directory.glob(f"{EXTENSION_PREFIX}*.py"))]
    return {"code": compute_digest("".join(sources)), "weights": compute_weights_digest(directory)} if sources else {}


def _find_trained_config(model_name: str) -> HHRRSConfig | None:
    if model_name.startswith("facebook/bart-"):  # needs no request, so that a finished study opens offline
        return None
    try:
        config, is_trained = read_config(model_name)
    except OSError:  # a finished run does not need its backbone, and an unfinished one reports this when it starts
        return None
    return config if is_trained else None
