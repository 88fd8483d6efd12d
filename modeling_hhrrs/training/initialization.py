"""The model and processor that a run starts from."""

from dataclasses import fields
from os import PathLike, fspath
from typing import cast

from transformers import AutoTokenizer, MBart50Tokenizer, PreTrainedTokenizerBase
from transformers.models.mbart50.tokenization_mbart50 import FAIRSEQ_LANGUAGE_CODES

from ..checkpoint import create_generation_config
from ..configuration_hhrrs import SETTINGS, HHRRSConfig
from ..data.scales import check_scale
from ..modeling_hhrrs import HHRRSForConditionalGeneration
from ..processing_hhrrs import HHRRSProcessor
from ..review_tokens import adapt_tokenizer
from ..reviews import UserInputError
from ..runtime.loading import get_processor, load_weights, read_config, resolve_model_class
from .flags import load_recipe
from .settings import CONFIG_SETTINGS, PROCESSOR_SETTINGS

_SPECIAL_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


def initialize_model(
    model_name_or_path: str | PathLike[str],
    recipe: str | PathLike[str] | None = None,
    *,
    rating_scale: int | None = None,
    model_class: type[HHRRSForConditionalGeneration] = HHRRSForConditionalGeneration,
    inner_dropout: bool | None = None,
    language: str | None = None,
    trust_remote_code: bool = False,
    **settings: object,
) -> HHRRSForConditionalGeneration:
    """Builds a model to train, in fp32, with its processor as `model.processor`.

    Args:
        model_name_or_path: A BART or an mBART, which gets the new modules, or a trained HHRRS to fine-tune.
        recipe: The name of a recipe, or a YAML file. Only its settings of the model and the processor apply.
        rating_scale: The highest rating. By default 5 or, for a trained model, its own.
        model_class: `HHRRSForConditionalGeneration` or a subclass.
        inner_dropout: Keeps a BART's attention and activation dropout. By default off, unless the recipe sets it.
        language: The reviews' ISO 639 code, such as "de", which an mBART-50 needs.
        trust_remote_code: Runs the checkpoint's code, so that a subclass's checkpoint gives that subclass.
        settings: Fields of the config and the processor, such as `history_size=6`. They override the recipe.
    """
    name = fspath(model_name_or_path)
    model_class = resolve_model_class(model_class, name, trust_remote_code)
    config, is_trained = read_config(name, cast(type[HHRRSConfig], model_class.config_class))
    subclass_fields = {field.name for field in fields(config)} - {field.name for field in fields(HHRRSConfig)}
    config_names = CONFIG_SETTINGS.keys() | subclass_fields
    if unknown_names := settings.keys() - config_names - PROCESSOR_SETTINGS.keys():
        raise UserInputError(f"{min(unknown_names)} is not a setting of the model or the processor.")
    flags = load_recipe(recipe) if recipe else {}
    flags.update(settings)
    rating_scale = rating_scale or flags.get("rating_scale")
    language = language or flags.get("language")
    if inner_dropout is None:
        inner_dropout = flags.get("inner_dropout", False)
    if not 0 <= flags.get("dropout", 0) < 1:
        raise UserInputError(f"dropout must be >= 0 and < 1, got {flags['dropout']}.")
    config_settings = {key: value for key, value in flags.items() if key in config_names}
    processor_settings = {key: value for key, value in flags.items() if key in PROCESSOR_SETTINGS}

    if is_trained:
        check_scale(rating_scale, config.rating_scale)
        for key in sorted(config_settings.keys() & SETTINGS.keys()):
            if not SETTINGS[key].is_changeable and config_settings[key] != getattr(config, key):
                raise UserInputError(
                    f"{name} was trained with {key}={getattr(config, key)}, "
                    f"so {key} cannot change to {config_settings[key]}."
                )
        model = load_weights(model_class, name, trust_remote_code, **config_settings, dtype="float32")
        trained_processor = get_processor(model)
        tokenizer = trained_processor.tokenizer
        if isinstance(tokenizer, MBart50Tokenizer) and language and _get_language_token(language) != tokenizer.src_lang:
            raise UserInputError(
                f"{name} was trained in {tokenizer.src_lang}, so language cannot change to {language}."
            )
        processor_settings = {key: getattr(trained_processor, key) for key in PROCESSOR_SETTINGS} | processor_settings
    else:
        if rating_scale is not None:
            config_settings["rating_scale"] = rating_scale
        if not inner_dropout:
            config_settings |= {"attention_dropout": 0.0, "activation_dropout": 0.0}
        tokenizer = _load_backbone_tokenizer(name, language, trust_remote_code)
        tokenizer.model_max_length = min(tokenizer.model_max_length, config.max_position_embeddings)
        config.update(config_settings | {name: getattr(tokenizer, name) for name in _SPECIAL_TOKEN_IDS})
        model = load_weights(model_class, name, config=config, dtype="float32")

    processor_settings |= _get_ablated_inputs(model.config)
    model.processor = HHRRSProcessor(
        tokenizer, model.config.rating_scale, separate_summaries=model.config.memory_network, **processor_settings
    )
    if not is_trained or "max_summary_length" in flags:
        model.generation_config = create_generation_config(model.config, model.processor.max_summary_length)
    return model


def _load_backbone_tokenizer(name: str, language: str | None, trust_remote_code: bool) -> PreTrainedTokenizerBase:
    """Loads the tokenizer of the backbone `name`. A multilingual one is set to `language`."""
    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    if isinstance(tokenizer, MBart50Tokenizer):
        token = _get_language_token(language)
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False, src_lang=token, tgt_lang=token)
    adapt_tokenizer(tokenizer)
    return tokenizer


def _get_language_token(language: str | None) -> str:
    """Returns mBART-50's token for the first code in `language`."""
    tokens = {token.partition("_")[0]: token for token in FAIRSEQ_LANGUAGE_CODES}
    if (token := tokens.get((language or "").partition(",")[0])) is None:
        raise UserInputError(
            f"mBART-50 needs language (--language), one of {', '.join(sorted(tokens))}, got {language!r}."
        )
    return token


def _get_ablated_inputs(config: HHRRSConfig) -> dict[str, int]:
    """Returns the processor's settings that must be 0, so that no history without a graph reaches the model."""
    has_history = config.customer_graph or config.product_graph
    is_used = {
        "customer_summaries": config.customer_graph,
        "history_size": has_history,
        "long_history_size": has_history and (config.phrase_bias or config.rating_bias),
    }
    return {name: 0 for name in is_used if not is_used[name]}
