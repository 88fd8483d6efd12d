"""Which parameters are trained, in which dtype, and at which learning rate."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import cast

import torch
from torch import nn
from torch.optim import Optimizer
from transformers.models.bart.modeling_bart import BartEncoderLayer

from ..modeling_hhrrs import HHRRSForConditionalGeneration
from ..reviews import UserInputError
from .arguments import HHRRSTrainingArguments

logger = logging.getLogger(__name__)


def freeze_parameters(model: HHRRSForConditionalGeneration, args: HHRRSTrainingArguments) -> None:
    """Applies `freeze_embeddings` and `frozen_encoder_share`."""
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
    """AdamW's epsilon underflows in fp16, which makes the first update NaN. `fp16=True` needs fp32 weights too."""
    if any(parameter.requires_grad and parameter.dtype == torch.float16 for parameter in model.parameters()):
        model.float()


@contextmanager
def track_replaced_parameters(model: nn.Module, optimizer: Optimizer | None) -> Iterator[None]:
    """Makes an existing `optimizer` train the parameters that are replaced inside the block, as a grown table's is."""
    old_parameters = dict(model.named_parameters())
    yield
    if optimizer is None:
        return
    replacements = {old_parameters[name]: new for name, new in model.named_parameters() if name in old_parameters}
    for group in optimizer.param_groups:
        group["params"] = [replacements.get(parameter, parameter) for parameter in group["params"]]


def get_learning_rate_patterns(model: HHRRSForConditionalGeneration) -> dict[str, Sequence[str]]:
    """For each learning-rate argument, the substrings of the names of its parameters. A later argument wins."""
    config = model.config
    has_history = config.customer_graph or config.product_graph
    is_bias_enabled = {
        "phrases.": has_history and config.phrase_bias,
        "from_counts.": has_history and config.rating_task and config.rating_bias,
    }
    return {
        "new_module_learning_rate": model.new_modules,
        "bias_learning_rate": [pattern for pattern, is_enabled in is_bias_enabled.items() if is_enabled],
    }


def apply_learning_rates(
    optimizer: Optimizer, model: nn.Module, patterns: dict[str, Sequence[str]], args: HHRRSTrainingArguments
) -> None:
    """Moves the parameters that match `patterns` into groups with their argument's rate, and their own weight decay.

    Raises:
        UserInputError: A pattern matches no parameter.
    """
    named_parameters = dict(model.named_parameters())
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
