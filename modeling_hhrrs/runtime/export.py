"""Exports a model that reads no history as a stock BART or mBART checkpoint, which needs no remote code."""

import copy
import tempfile
from pathlib import Path

import torch
from transformers import (
    AutoConfig,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    BartConfig,
    BertTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
)

from ..configuration_hhrrs import HHRRSConfig
from ..modeling_hhrrs import HHRRSForConditionalGeneration
from ..processing_hhrrs import HHRRSProcessor
from ..reviews import UserInputError
from .loading import ADAPTER_MESSAGE, get_processor, load_trained_model, read_config

# Each of these adds a module between the decoder and the LM head.
_LOGIT_SETTINGS = ("customer_graph", "product_graph", "sentiment_gate")
# These config fields describe the source checkpoint, except for `use_cache`, which the Trainer sets to False.
_OMITTED_FIELDS = {"model_type", "architectures", "transformers_version", "_name_or_path", "use_cache"}


def export_model(name: str, output_directory: Path) -> list[str]:
    """Writes the backbone, the tokenizer and the generation config of a trained model as a stock checkpoint.

    Args:
        name: The directory or the Hub repository of the model.
        output_directory: A directory that is empty or does not exist.

    Returns:
        A description of each part of the model that the export leaves out.
    """
    if output_directory.exists() and (not output_directory.is_dir() or any(output_directory.iterdir())):
        raise UserInputError(f"{output_directory} exists and is not an empty directory. Choose another OUTPUT_DIR.")
    model = _load_exportable_model(name)
    output_directory.mkdir(parents=True, exist_ok=True)
    # A failure must leave no files behind, which would make the next attempt refuse the directory.
    with tempfile.TemporaryDirectory(dir=output_directory) as staging_directory:
        _save_tokenizer(get_processor(model), staging_directory)
        _check_tokenizer(get_processor(model), staging_directory)
        _create_stock_model(model).save_pretrained(staging_directory)
        for path in list(Path(staging_directory).iterdir()):
            path.rename(output_directory / path.name)
    return _list_omitted_parts(model)


def _load_exportable_model(name: str) -> HHRRSForConditionalGeneration:
    """Loads the model `name`, and refuses it if its backbone alone would give other token logits."""
    config, is_trained = read_config(name)
    if is_trained and config.architectures and config.architectures[0] != HHRRSForConditionalGeneration.__name__:
        raise UserInputError(
            f"{name} was saved by the subclass {config.architectures[0]}, whose code a stock BART would not run."
        )
    model = load_trained_model(name)
    if hasattr(model, "peft_config"):  # a Hub repository that has an adapter beside its base model
        raise UserInputError(ADAPTER_MESSAGE.format(name=name))
    if model.config.is_rating_only:
        raise UserInputError(f"{name} was trained without summaries, and a stock BART cannot predict ratings.")
    settings = {setting: getattr(model.config, setting) for setting in _LOGIT_SETTINGS}
    settings["rating_prompt"] = model.get_encoder().rating_prompt is not None
    if not model.config.customer_graph:  # a processor that was created by hand can append summaries without the graph
        settings["customer_summaries"] = get_processor(model).customer_summaries
    if enabled_settings := [f"{setting}={value}" for setting, value in settings.items() if value]:
        raise UserInputError(
            f"{name} has {', '.join(enabled_settings)}, so a stock BART would give other token logits. "
            "To export a model, train it with --recipe bart or --recipe bart-senti."
        )
    return model


def _create_stock_model(model: HHRRSForConditionalGeneration) -> PreTrainedModel:
    """Builds the transformers model of `model`'s backbone type, which shares `model`'s weights."""
    with torch.device("meta"):
        stock_model = AutoModelForSeq2SeqLM.from_config(_create_stock_config(model.config))
    # Without it, CTranslate2's converter takes an mBART for one whose decoder has no start token.
    stock_model.config.tokenizer_class = type(get_processor(model).tokenizer).__name__
    weights = model.state_dict()
    stock_model.load_state_dict({name: weights[name] for name in stock_model.state_dict()}, assign=True)
    # A stored generation config also holds whatever else was passed to `from_pretrained`.
    option_names = GenerationConfig().to_dict().keys()
    options = {name: value for name, value in model.generation_config.to_dict().items() if name in option_names}
    stock_model.generation_config = GenerationConfig(**options)
    return stock_model


def _create_stock_config(config: HHRRSConfig) -> PreTrainedConfig:
    """Copies the fields of `config` that it inherits from `BartConfig` to a config of its backbone type."""
    field_names = BartConfig().to_dict().keys() - _OMITTED_FIELDS
    values = {name: value for name, value in config.to_dict().items() if name in field_names}
    # CTranslate2's converter requires `normalize_before`, which transformers ignores and no longer writes.
    return AutoConfig.for_model(config.backbone_type, **values, normalize_before=config.backbone_type == "mbart")


def _save_tokenizer(processor: HHRRSProcessor, directory: str) -> None:
    """Saves the tokenizer of `processor` in `directory`, with the processor's way of encoding a text as its default."""
    tokenizer = copy.deepcopy(processor.tokenizer)
    tokenizer.model_max_length = min(tokenizer.model_max_length, processor.max_review_length)
    tokenizer.split_special_tokens = True  # a "<pad>" that a customer typed stays text
    tokenizer.init_kwargs["split_special_tokens"] = True
    # These name the processor's remote code.
    tokenizer._processor_class = None
    for name in "auto_map", "processor_class":
        tokenizer.init_kwargs.pop(name, None)
    tokenizer.save_pretrained(directory)


def _check_tokenizer(processor: HHRRSProcessor, directory: str) -> None:
    """Refuses the tokenizer in `directory` if it marks or truncates a text differently from `processor`."""
    tokenizer = AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
    text = " ".join(map(str, range(processor.max_review_length)))  # long enough to be truncated
    token_ids, expected_ids = tokenizer(text, truncation=True)["input_ids"], processor(text)["input_ids"][0].tolist()
    if token_ids != expected_ids:
        raise UserInputError(
            f"{type(tokenizer).__name__} alone adds other special tokens to a review than the model was trained with, "
            "or truncates it elsewhere, so the export would give other token logits."
        )


def _list_omitted_parts(model: HHRRSForConditionalGeneration) -> list[str]:
    """Describes what `model` does, and its export does not."""
    config, parts = model.config, []
    if config.rating_task:
        parts.append("the rating head: the export predicts no rating")
    if config.consensus:
        parts.append("the scorer, its quotes and its confidence: the export writes the summaries of consensus=False")
    if isinstance(get_processor(model).tokenizer, BertTokenizer):
        parts.append("the spacing of summaries: the tokenizer decodes with a space around each Chinese character")
    parts.append("text cleaning: pass plain text on one line, without HTML")
    return parts
