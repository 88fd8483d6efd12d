"""The names and values of the settings that define a run."""

import inspect
from typing import Any

from transformers import TrainingArguments

from ..configuration_hhrrs import SETTINGS, HHRRSConfig
from ..processing_hhrrs import HHRRSProcessor

# Keyword arguments whose names, and so whose types, are known only at run time.
Keywords = dict[str, Any]

# Each name's type. These come from the two classes, so a new setting there is a new flag and a new recipe key.
CONFIG_SETTINGS: dict[str, object] = {name: inspect.get_annotations(HHRRSConfig)[name] for name in SETTINGS}
CONFIG_SETTINGS["dropout"] = float  # BART's own field
PROCESSOR_SETTINGS: dict[str, object] = {
    name: annotation
    for name, annotation in inspect.get_annotations(HHRRSProcessor.__init__).items()
    if name not in ("tokenizer", "rating_scale", "separate_summaries", "selector_name", "return")
}
MODEL_SETTINGS = CONFIG_SETTINGS | PROCESSOR_SETTINGS
_TRAINING_SETTINGS = (
    "num_train_epochs",
    "max_steps",
    "learning_rate",
    "new_module_learning_rate",
    "bias_learning_rate",
    "lr_scheduler_type",
    "warmup_steps",
    "optim",
    "weight_decay",
    "max_grad_norm",
    "label_smoothing_factor",
    "freeze_embeddings",
    "frozen_encoder_share",
    "train_sampling_strategy",
    "bf16",
    "fp16",
    "seed",
    "data_seed",
)


def get_model_settings(config: HHRRSConfig, processor: HHRRSProcessor) -> dict[str, object]:
    config_settings = {name: getattr(config, name) for name in (*CONFIG_SETTINGS, "rating_scale")}
    return config_settings | {name: getattr(processor, name) for name in PROCESSOR_SETTINGS}


def get_training_settings(args: TrainingArguments) -> dict[str, object]:
    """Returns the `args` that affect the weights, with the number of reviews in an optimizer step as `batch_size`."""
    values = args.to_dict()
    batch_size = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
    return {"batch_size": batch_size} | {name: values[name] for name in _TRAINING_SETTINGS if name in values}
