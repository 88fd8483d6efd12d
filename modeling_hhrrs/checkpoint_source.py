"""Finds and reads the files of a checkpoint, in a local directory or on the Hub."""

import json
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, HFValidationError, RepositoryNotFoundError, RevisionNotFoundError
from transformers.utils import CONFIG_NAME

from .checkpoint_files import ADAPTER_CONFIG_NAME, CUSTOMER_IDS_NAME, EXTENSION_MODULE, read_private_files
from .reviews import UserInputError

_HUB_ARGUMENTS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")


class CheckpointSource:
    """A local directory or a Hub repository, with the arguments of `from_pretrained` that locate its files."""

    def __init__(self, name: str | PathLike[str], arguments: Mapping[str, Any] = {}) -> None:
        self.name = str(name)
        self.hub_arguments = {key: arguments[key] for key in _HUB_ARGUMENTS if arguments.get(key) is not None}

    def find_file(self, filename: str) -> Path | None:
        """Returns the local path of `filename`, after any download, or None if the checkpoint lacks it."""
        if Path(self.name).is_dir():
            path = Path(self.name, self.hub_arguments.get("subfolder", ""), filename)
            return path if path.is_file() else None
        try:
            return Path(hf_hub_download(self.name, filename, **self.hub_arguments))
        except (EntryNotFoundError, RepositoryNotFoundError, RevisionNotFoundError, HFValidationError):
            return None  # transformers reports a missing repository itself

    def read_json(self, filename: str) -> dict[str, Any]:
        """Returns the object in the JSON file `filename`, or an empty one if the file is missing."""
        path = self.find_file(filename)
        try:
            return json.loads(path.read_bytes()) if path else {}
        except ValueError as error:
            raise UserInputError(f"{filename} of {self.name} is truncated or damaged ({error}).") from None

    def is_hhrrs(self) -> bool:
        """Distinguishes an HHRRS from a backbone by `format_version`, since a subclass can have any `model_type`."""
        return "format_version" in self.read_json(CONFIG_NAME)

    def find_base_model(self) -> "CheckpointSource":
        """Returns the checkpoint that has the config: this one, or the base model of an adapter."""
        if self.find_file(CONFIG_NAME) is not None:
            return self
        base_name = self.read_json(ADAPTER_CONFIG_NAME).get("base_model_name_or_path")
        return CheckpointSource(base_name, self.hub_arguments) if base_name else self

    def find_subclass_name(self, model_class: type, trust_remote_code: bool) -> str | None:
        """Returns the name of the subclass that saved this checkpoint, or None if `model_class` can load it.

        Raises:
            UserInputError: The checkpoint lacks the code of the subclass, or `trust_remote_code` is false.
        """
        config = self.read_json(CONFIG_NAME)
        class_name = next(iter(config.get("architectures") or ()), model_class.__name__)
        if not self.is_hhrrs() or any(base.__name__ == class_name for base in model_class.__mro__):
            return None
        has_code = config.get("auto_map", {}).get("AutoModel") == f"{EXTENSION_MODULE}.{class_name}"
        if has_code and trust_remote_code:
            return class_name
        alternative = ", or run the checkpoint's code with trust_remote_code=True (--trust_remote_code)"
        raise UserInputError(
            f"{self.name} was saved by the subclass {class_name}, so {model_class.__name__} cannot load it. "
            f"Load it in Python with {class_name}.from_pretrained{alternative if has_code else ''}."
        )

    def read_private_files(self) -> dict[str, bytes]:
        """Reads the private files by name. Of those, a Hub repository can have only the customer ids."""
        if Path(self.name).is_dir():
            return read_private_files(Path(self.name, self.hub_arguments.get("subfolder", "")))
        path = self.find_file(CUSTOMER_IDS_NAME)
        return {CUSTOMER_IDS_NAME: path.read_bytes()} if path else {}
