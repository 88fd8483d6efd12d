"""Loading a checkpoint with the installed code."""

from pathlib import Path
from typing import TypeVar

from safetensors import SafetensorError
from transformers import PreTrainedConfig
from transformers.utils import CONFIG_NAME, PROCESSOR_NAME
from transformers.utils import logging as transformers_logging

from ..checkpoint_files import ADAPTER_CONFIG_NAME, list_checkpoint_files
from ..checkpoint_source import CheckpointSource
from ..configuration_hhrrs import HHRRSConfig
from ..modeling_hhrrs import HHRRSForConditionalGeneration
from ..processing_hhrrs import HHRRSProcessor
from ..reviews import UserInputError
from .extension_import import import_extension

ADAPTER_MESSAGE = "{name} is an unmerged adapter. Merge it with PEFT's merge_and_unload(), and use the saved result."

Model = TypeVar("Model", bound=HHRRSForConditionalGeneration)


def read_config(name: str, config_class: type[HHRRSConfig] = HHRRSConfig) -> tuple[HHRRSConfig, bool]:
    """Returns the config of the checkpoint `name` as a `config_class`, and whether it is a trained HHRRS."""
    path = Path(name)
    is_local_path = path.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1
    if (path / ADAPTER_CONFIG_NAME).is_file() and not (path / CONFIG_NAME).is_file():
        raise UserInputError(ADAPTER_MESSAGE.format(name=name))
    if is_local_path and not (path / CONFIG_NAME).is_file():
        raise FileNotFoundError(f"{name} is not a model: there is no {path / CONFIG_NAME}.")
    config_dict, _ = PreTrainedConfig.get_config_dict(name)
    if not config_dict:
        raise FileNotFoundError(f"{name} is not a model: it has no {CONFIG_NAME}.")
    is_trained = "format_version" in config_dict
    if is_trained:
        config_dict.pop("model_type", None)  # a subclass can have its own
    return config_class.from_dict(config_dict), is_trained


def resolve_model_class(model_class: type[Model], name: str, trust_remote_code: bool) -> type[Model]:
    """Returns `model_class`, or under `trust_remote_code` any other subclass that saved the checkpoint `name`."""
    if not trust_remote_code:
        return model_class  # its `from_pretrained` refuses such a checkpoint
    source = CheckpointSource(name).find_base_model()
    class_name = source.find_subclass_name(model_class, trust_remote_code)
    return getattr(import_extension(source), class_name) if class_name else model_class


def load_trained_model(name: str, trust_remote_code: bool = False, **kwargs: object) -> HHRRSForConditionalGeneration:
    """Loads the trained model `name` with its processor. `trust_remote_code` and `kwargs` go to `load_weights`."""
    _, is_trained = read_config(name)
    if not is_trained:
        raise UserInputError(f"{name} is a plain BART, not a trained HHRRS. Train one with hhrrs train.")
    model = load_weights(HHRRSForConditionalGeneration, name, trust_remote_code, **kwargs)
    get_processor(model)
    return model


def load_weights(model_class: type[Model], name: str, trust_remote_code: bool = False, **kwargs: object) -> Model:
    """Calls `model_class.from_pretrained(name, **kwargs)`, without the report of the weights that a BART lacks.

    With `trust_remote_code`, the checkpoint's own subclass and tokenizer class are imported and used.
    """
    model_class = resolve_model_class(model_class, name, trust_remote_code)
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    try:
        return model_class.from_pretrained(name, trust_remote_code=trust_remote_code, **kwargs)
    except SafetensorError as error:
        raise UserInputError(f"The weights of {name} are truncated or damaged ({error}).") from None
    finally:
        transformers_logging.set_verbosity(verbosity)


def get_checkpoint_signature(name: str) -> list[tuple[str, int, int]]:
    """Returns the name, size and modification time of each file of the loaded checkpoint `name`."""
    config_path = CheckpointSource(name).find_file(CONFIG_NAME)
    assert config_path is not None  # the checkpoint has been loaded
    directory = config_path.parent
    statuses = {filename: (directory / filename).stat() for filename in sorted(list_checkpoint_files(directory))}
    return [(filename, status.st_size, status.st_mtime_ns) for filename, status in statuses.items()]


def get_processor(model: HHRRSForConditionalGeneration) -> HHRRSProcessor:
    """Returns `model.processor`, and raises if the checkpoint had none."""
    if model.processor is None:
        raise UserInputError(f"{model.name_or_path} is an incomplete checkpoint: it lacks {PROCESSOR_NAME}.")
    return model.processor
