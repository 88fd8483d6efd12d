"""The generated files of a checkpoint: its card, its Endpoint files and the code of a subclass.

The package generates them. A checkpoint's own copy of this code carries over what it was loaded with, and writes a
minimal card. It calls the package through `import_module`, since transformers follows every import statement.
"""

from collections.abc import Iterable, Mapping
from importlib import import_module
from pathlib import Path

from huggingface_hub import ModelCard

from .checkpoint_files import EXTENSION_MODULE
from .checkpoint_stamps import MINIMAL_CARD_TEXT, add_card_stamp, read_card_stamp, read_owner_metadata
from .reviews import UserInputError

IS_PACKAGE = __package__ == "modeling_hhrrs"


def build_card(
    card: str | None, previous_card: str | None, name: str, weights_digest: str, tags: Iterable[str] = ()
) -> str:
    """Builds the card that replaces `previous_card`. The parameters are those of `hub.cards.merge_cards`."""
    if IS_PACKAGE:
        return import_module("modeling_hhrrs.hub.cards").merge_cards(card, previous_card, name, weights_digest, tags)
    stamp = read_card_stamp(previous_card)
    result = ModelCard(stamp.text if stamp and stamp.weights_digest == weights_digest else MINIMAL_CARD_TEXT)
    metadata = read_owner_metadata(card) | read_owner_metadata(previous_card)
    metadata["tags"] = list(dict.fromkeys([*result.data["tags"], *metadata.get("tags", ()), *tags]))
    for key, value in metadata.items():
        result.data[key] = value
    return add_card_stamp(str(result), weights_digest)


def get_endpoint_files(loaded_files: Mapping[str, str]) -> Mapping[str, str]:
    """Returns the package's Endpoint files by name, or without the package the model's `loaded_files`."""
    return import_module("modeling_hhrrs.hub.endpoint").build_endpoint_files() if IS_PACKAGE else loaded_files


def get_extension_files(model_class: type, config_class: type) -> Mapping[str, str]:
    """Returns the files that define `model_class` and `config_class`, by name, unless they are remote code already."""
    if IS_PACKAGE:
        return import_module("modeling_hhrrs.runtime.extension_export").export_subclass(model_class, config_class)
    has_entry_module = Path(__file__).with_name(f"{EXTENSION_MODULE}.py").exists()
    if not (has_entry_module and model_class.__module__.startswith(f"{__package__}.")):
        raise UserInputError("its base class must be imported from the modeling_hhrrs package")
    return {}
