"""Which parameters are trained, in which dtype, and at which learning rate."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

import torch
from torch import nn
from torch.optim import Optimizer
from transformers.models.bart.modeling_bart import BartEncoderLayer

from ..modeling_hhrrs import HHRRSForConditionalGeneration
from ..reviews import UserInputError
from .arguments import HHRRSTrainingArguments

# Substrings of the names of the parameters that `bias_learning_rate` applies to, where the model has them.
_BIAS_PATTERNS = ("phrases.", "from_counts.")

logger = logging.getLogger(__name__)


def freeze_parameters(model: HHRRSForConditionalGeneration, args: HHRRSTrainingArguments) -> None:
    """Freezes the parts of `model` that `args.freeze_embeddings` and `args.frozen_encoder_share` select."""
    encoder = model.get_encoder()
    layers = encoder.layers[: int(args.frozen_encoder_share * len(encoder.layers))]
    if args.freeze_embeddings:
        model.get_input_embeddings().requires_grad_(False)
    if layers:  # with every module below them, or the backward pass would still run through them
        for module in (encoder.embed_positions, encoder.layernorm_embedding, layers):
            module.requires_grad_(False)
        encoder.dropout = 0.0  # dropout is slow on a CPU, and here it has no weights to regularize
        for layer in layers:
            cast(BartEncoderLayer, layer).dropout = 0.0


def upcast_fp16_weights(model: nn.Module) -> None:
    """Converts an fp16 `model` to fp32, since AdamW's epsilon underflows in fp16 and makes the first update NaN."""
    if any(parameter.requires_grad and parameter.dtype == torch.float16 for parameter in model.parameters()):
        model.float()


def share_token_embeddings(model: HHRRSForConditionalGeneration) -> None:
    """Makes the encoder and the decoder of `model` use the module of the input embeddings, and not only its weight.

    accelerate gives that module an FSDP group of its own, and FSDP2 refuses a parameter that is in two groups.
    """
    embeddings = model.get_input_embeddings()
    for stack in model.get_encoder(), model.get_decoder():
        if stack.embed_tokens.weight is embeddings.weight:
            stack.register_module("embed_tokens", embeddings)


@contextmanager
def track_replaced_parameters(model: nn.Module, optimizer: Optimizer | None) -> Iterator[None]:
    """Makes an existing `optimizer` train the parameters of `model` that the block replaces, such as a table's."""
    old_parameters = dict(model.named_parameters())
    yield
    if optimizer is None:
        return
    replacements = {old_parameters[name]: new for name, new in model.named_parameters() if name in old_parameters}
    for group in optimizer.param_groups:
        group["params"] = [replacements.get(parameter, parameter) for parameter in group["params"]]


def apply_learning_rates(
    optimizer: Optimizer, model: HHRRSForConditionalGeneration, args: HHRRSTrainingArguments
) -> None:
    """Moves the new modules and the biases of `model` into groups of `optimizer` that have their rates from `args`.

    Raises:
        UserInputError: An entry of `model.new_modules` matches no parameter.
    """
    named_parameters = dict(model.named_parameters())
    bias_patterns = [pattern for pattern in _BIAS_PATTERNS if any(pattern in name for name in named_parameters)]
    patterns = {"new_module_learning_rate": model.new_modules, "bias_learning_rate": bias_patterns}  # the later wins
    for argument, argument_patterns in patterns.items():
        learning_rate = getattr(args, argument)
        if not argument_patterns and argument not in args.derived_learning_rates:
            logger.warning("%s=%g has no effect: this model has no such parameters.", argument, learning_rate)
        selected: set[nn.Parameter] = set()
        for pattern in argument_patterns:
            matches = [parameter for name, parameter in named_parameters.items() if pattern in name]
            if not matches:
                raise UserInputError(f"The pattern {pattern!r} of {argument} matches no parameter of the model.")
            selected.update(matches)
        for group in list(optimizer.param_groups):
            if moved := [parameter for parameter in group["params"] if parameter in selected]:
                group["params"] = [parameter for parameter in group["params"] if parameter not in selected]
                optimizer.add_param_group(group | {"params": moved, "lr": learning_rate})
