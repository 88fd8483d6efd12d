"""Stopping a run that has diverged, before its weights are saved."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from transformers import Trainer, TrainerCallback

from ..checkpoint import has_diverged_weights
from ..reviews import UserInputError


class DivergenceError(UserInputError, RuntimeError):
    """A loss or a weight is NaN or has overflowed."""


@dataclass
class DivergenceCallback(TrainerCallback):
    """Checks the losses and the weights of `trainer` at each log, which synchronizes with the device anyway."""

    trainer: Trainer

    def on_log(self, *args: object, logs: Mapping[str, float], **kwargs: object) -> None:  # type: ignore[override]
        for name, value in logs.items():
            if name.endswith("loss") and not math.isfinite(value):
                raise _create_error(self.trainer, f"{name} is {value}")
        if "loss" in logs or "train_loss" in logs:
            check_weights(self.trainer)


def check_weights(trainer: Trainer) -> None:
    assert trainer.model is not None
    has_diverged = has_diverged_weights(weight for weight in trainer.model.parameters() if weight.requires_grad)
    if trainer.is_fsdp_enabled:  # each rank has only its own shards
        flag = torch.tensor(int(has_diverged), device=trainer.args.device)
        has_diverged = bool(trainer.accelerator.reduce(flag, "sum"))
    if has_diverged:
        raise _create_error(trainer, "a weight is NaN or has overflowed")


def _create_error(trainer: Trainer, reason: str) -> DivergenceError:
    return DivergenceError(
        f"Training diverged by step {trainer.state.global_step}: {reason}. These weights were not saved. "
        f"Lower learning_rate, which is {trainer.args.learning_rate:g}."
    )
