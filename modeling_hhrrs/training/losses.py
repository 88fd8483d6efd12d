"""Reducing a model's per-review loss terms to the values that the trainer optimizes and logs."""

from collections.abc import Iterable

import torch
from accelerate.utils import reduce
from torch import Tensor
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..modeling_hhrrs import HHRRSOutput


def sum_loss_terms(outputs: HHRRSOutput) -> tuple[Tensor, Tensor]:
    """Returns the sum and the count of each term of `outputs`, for each DataParallel replica: (replicas, terms)."""
    assert outputs.loss is not None and outputs.loss_sums is not None and outputs.loss_counts is not None
    sums = [rows.sum(0) for rows in outputs.loss_sums.chunk(outputs.loss.numel())]
    counts = [rows.sum(0) for rows in outputs.loss_counts.chunk(outputs.loss.numel())]
    return torch.stack(sums), torch.stack(counts)


def compute_mean_losses(names: Iterable[str], sums: Iterable[float], counts: Iterable[float]) -> dict[str, float]:
    """Divides `sums` by `counts`, and returns `{name}_loss` for each of `names` that has any targets."""
    return {f"{name}_loss": total / count for name, total, count in zip(names, sums, counts, strict=True) if count}


class LossTermCallback(TrainerCallback):
    """Adds each loss term's mean since the last log to the training logs."""

    def set_terms(self, names: Iterable[str], device: torch.device) -> None:
        self.names = list(names)
        self._totals = torch.zeros(2, len(self.names), device=device)  # updated in place, as a CUDA graph requires

    def add(self, sums: Tensor, counts: Tensor) -> None:
        self._totals += torch.stack([sums.detach(), counts]).sum(1)

    def on_train_begin(self, *args: object, **kwargs: object) -> None:
        self._totals.zero_()

    def on_log(  # type: ignore[override]
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict[str, float], **_: object
    ) -> None:
        if "loss" in logs:
            sums, counts = reduce(self._totals, "sum").tolist()
            self._totals.zero_()
            means = compute_mean_losses(self.names, sums, counts)
            logs.update(means)
            state.log_history[-1].update(means)
