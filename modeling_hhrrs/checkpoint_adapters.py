"""Loads a PEFT adapter, which can have more ids than its base model."""

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from .checkpoint_files import ADAPTER_CONFIG_NAME
from .checkpoint_ids import IdMixin, pop_customer_ids, replace_customer_ids
from .checkpoint_source import CheckpointSource
from .id_embeddings import IdTable

if TYPE_CHECKING:
    from transformers.utils.loading_report import LoadStateDictInfo


class AdapterMixin(IdMixin):
    """A model whose id tables take the size of an adapter's."""

    def load_adapter(
        self,
        peft_model_id: str | None = None,
        adapter_name: str | None = None,
        peft_config: dict[str, object] | None = None,
        adapter_state_dict: dict[str, Tensor] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> "LoadStateDictInfo":
        """Loads an adapter with its private files and its id tables. The parameters are those of transformers."""
        adapter_name = adapter_name or "default"
        private_files = {}
        modules_to_save = getattr(peft_config, "modules_to_save", None)
        if peft_model_id is not None:
            load_config = kwargs.get("load_config")  # passed by `from_pretrained`
            download_arguments = kwargs.get("download_kwargs") or getattr(load_config, "download_kwargs", {})
            adapter_arguments = kwargs.get("adapter_kwargs") or {}
            source = CheckpointSource(peft_model_id, kwargs | download_arguments | adapter_arguments)
            private_files = source.read_private_files()
            if peft_config is None:
                modules_to_save = source.read_json(ADAPTER_CONFIG_NAME).get("modules_to_save")
            if adapter_state_dict is None:
                adapter_state_dict = _read_adapter_weights(source)
        if adapter_state_dict is None:  # transformers reports what is missing
            return super().load_adapter(peft_model_id, adapter_name, peft_config, None, *args, **kwargs)

        # transformers cannot resize a table. It gets each table's current tensors, and the adapter's are loaded after.
        weights = {key.removeprefix("base_model.model."): tensor for key, tensor in adapter_state_dict.items()}
        placeholders = {
            f"{name}.{key}": tensor.clone()
            for name, table in self._get_adapter_id_tables(adapter_name).items()
            for key, tensor in table.state_dict().items()
            if f"{name}.{key}" in weights
        }
        loadable_weights = {
            _get_adapter_parameter_name(key, modules_to_save or (), adapter_name): tensor
            for key, tensor in (weights | placeholders).items()
        }
        loading_info = super().load_adapter(peft_model_id, adapter_name, peft_config, loadable_weights, *args, **kwargs)

        customer_ids = pop_customer_ids(private_files, str(peft_model_id))
        for name, table in self._get_adapter_id_tables(adapter_name).items():
            if f"{name}.weight" in weights:
                table_weights = {key: weights.get(f"{name}.{key}", value) for key, value in table.state_dict().items()}
                table.load_state_dict(table_weights)
                if table in self._get_customer_tables():
                    replace_customer_ids([table], customer_ids)
        self.private_files = dict(self.private_files) | private_files
        return loading_info

    def _get_adapter_id_tables(self, adapter_name: str) -> dict[str, IdTable]:
        """Returns each id table by its name in an adapter's file: the copy of `adapter_name`, or else the model's."""
        wrapper_infix = re.compile(rf"\.(original_module|modules_to_save\.{re.escape(adapter_name)})(?=\.|$)")
        return {
            wrapper_infix.sub("", name): module for name, module in self.named_modules() if isinstance(module, IdTable)
        }


def _read_adapter_weights(source: CheckpointSource) -> dict[str, Tensor] | None:
    if path := source.find_file("adapter_model.safetensors"):
        return load_file(path)
    path = source.find_file("adapter_model.bin")
    return torch.load(path, map_location="cpu", weights_only=True) if path else None


def _get_adapter_parameter_name(key: str, modules_to_save: Iterable[str], adapter_name: str) -> str:
    """Maps a `key` of `modules_to_save` to its name in the copy of `adapter_name`, which transformers 5.17 omits."""
    for module_name in modules_to_save:
        if match := re.fullmatch(rf"((?:.+\.)?{re.escape(module_name)})\.(.+)", key):
            return f"{match[1]}.modules_to_save.{adapter_name}.{match[2]}"
    return key
