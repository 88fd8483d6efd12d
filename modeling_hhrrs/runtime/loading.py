"""Loading a checkpoint with the installed code."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from huggingface_hub import hf_hub_download
from safetensors import SafetensorError
from transformers import PreTrainedConfig
from transformers.utils import CONFIG_NAME, PROCESSOR_NAME
from transformers.utils import logging as transformers_logging

from ..checkpoint_files import list_checkpoint_files
from ..configuration_hhrrs import HHRRSConfig
from ..modeling_hhrrs import HHRRSForConditionalGeneration
from ..processing_hhrrs import HHRRSProcessor
from ..reviews import UserInputError

Model = TypeVar("Model", bound=HHRRSForConditionalGeneration)


def read_config(name: str, config_class: type[HHRRSConfig] = HHRRSConfig) -> tuple[HHRRSConfig, bool]:
    """The config of the BART or HHRRS checkpoint `name`, and whether it is an HHRRS checkpoint."""
    path = Path(name)
    is_local_path = path.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1
    if is_local_path and not (path / CONFIG_NAME).is_file():
        raise FileNotFoundError(f"{name} is not a model: there is no {path / CONFIG_NAME}.")
    config_dict, _ = PreTrainedConfig.get_config_dict(name)
    if not config_dict:
        raise FileNotFoundError(f"{name} is not a model: it has no {CONFIG_NAME}.")
    return config_class.from_dict(config_dict), "format_version" in config_dict


def load_trained_model(name: str, **kwargs: object) -> HHRRSForConditionalGeneration:
    """The trained model `name`, with its processor. `kwargs` go to `from_pretrained`."""
    _, is_trained = read_config(name)
    if not is_trained:
        raise UserInputError(f"{name} is a plain BART, not a trained HHRRS. Train one with hhrrs train.")
    model = load_weights(HHRRSForConditionalGeneration, name, **kwargs)
    get_processor(model)
    return model


def load_weights(model_class: type[Model], name: str, **kwargs: object) -> Model:
    """`model_class.from_pretrained` without remote code, and without the report of the weights that a BART lacks."""
    try:
        with _suppress_warnings():
            model: Model = model_class.from_pretrained(
                name, output_loading_info=False, trust_remote_code=False, **kwargs
            )
    except SafetensorError as error:
        raise UserInputError(f"The weights of {name} are truncated or damaged ({error}).") from None
    return model


def get_checkpoint_signature(name: str) -> list[tuple[str, int, int]]:
    """The name, size and modification time of each file of a loaded checkpoint, which change whenever it is saved."""
    directory = Path(name) if Path(name).is_dir() else Path(hf_hub_download(name, CONFIG_NAME)).parent
    statuses = {filename: (directory / filename).stat() for filename in sorted(list_checkpoint_files(directory))}
    return [(filename, status.st_size, status.st_mtime_ns) for filename, status in statuses.items()]


def get_processor(model: HHRRSForConditionalGeneration) -> HHRRSProcessor:
    """`model.processor`, which is None where the checkpoint lacks its file."""
    if model.processor is None:
        raise UserInputError(f"{model.name_or_path} is an incomplete checkpoint: it lacks {PROCESSOR_NAME}.")
    return model.processor


@contextmanager
def _suppress_warnings() -> Iterator[None]:
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)
