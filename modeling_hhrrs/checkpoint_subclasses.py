"""Completes a user's subclass after `from_pretrained`, which discards the values that its constructors give."""

import re
from collections.abc import Collection

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .layers import NewLayer

# The methods by which a subclass changes a trained model's predictions, without changing its weights.
_PREDICTION_METHODS = ("create_history_selector", "get_scorer")
# What PEFT inserts into the names within a module that it has copied.
_WRAPPER_INFIX = re.compile(r"\.(original_module|modules_to_save\.[^.]+)(?=\.|$)")


def _is_initialized_by_model(module: nn.Module) -> bool:
    return isinstance(module, NewLayer | nn.LayerNorm)


def keep_constructor_values(*parts: nn.Module | None) -> None:
    """Keeps transformers from giving BART's initial values to the user's layers within `parts`."""
    for part in parts:
        for module in () if part is None else part.modules():
            if not _is_initialized_by_model(module):
                vars(module)["_is_hf_initialized"] = True


@torch.no_grad()
def restore_constructor_values(model: PreTrainedModel, missing_keys: Collection[str]) -> None:
    """Gives each tensor of the user's modules that the checkpoint lacks its value in a newly constructed `model`.

    These are the `missing_keys`, the buffers that are not persistent, and the tensors that are plain attributes.
    """
    unloaded: list[tuple[str, nn.Module, str]] = []
    for module_name, module in model.named_modules():
        if _is_initialized_by_model(module):
            continue
        prefix = f"{module_name}." if module_name else ""
        names = [name for name in (*module._parameters, *module._buffers) if prefix + name in missing_keys]
        names += [name for name in module._non_persistent_buffers_set if getattr(module, name) is not None]
        names += [name for name, value in vars(module).items() if isinstance(value, Tensor) and value.is_meta]
        unloaded += [(_WRAPPER_INFIX.sub("", module_name), module, name) for name in names]
    if not unloaded:
        return
    with torch.random.fork_rng(devices=[]):  # the rest of a run draws the numbers that the base class would
        constructed_modules = dict(type(model)(model.config).named_modules())
    for module_name, module, name in unloaded:
        if (value := getattr(constructed_modules.get(module_name), name, None)) is None:  # a module of PEFT's
            continue
        if getattr(module, name).is_meta:
            setattr(module, name, value)
        else:
            getattr(module, name).copy_(value)


def list_unsaved_methods(model: PreTrainedModel) -> list[str]:
    """Lists the `_PREDICTION_METHODS` in which `model` differs from the class that saved its checkpoint."""
    saved_class = next((cls for cls in type(model).__mro__ if cls.__name__ in (model.config.architectures or ())), None)
    if saved_class is None:
        return []
    return [name for name in _PREDICTION_METHODS if getattr(type(model), name) is not getattr(saved_class, name)]
