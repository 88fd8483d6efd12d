"""Reducing a model's per-review loss terms to the values that the trainer optimizes and logs."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ..modeling_hhrrs import HHRRSForConditionalGeneration, HHRRSOutput


def sum_loss_terms(outputs: HHRRSOutput) -> tuple[Tensor, Tensor]:
    """The batch's sum and count of each loss term: (terms,) each."""
    assert outputs.loss_sums is not None and outputs.loss_counts is not None
    return outputs.loss_sums.sum(0), outputs.loss_counts.sum(0)


def compute_undeclared_loss(model: HHRRSForConditionalGeneration, outputs: HHRRSOutput) -> Tensor:
    """What a subclass's `forward` has added to `outputs.loss`, beyond the terms of `get_loss_terms`."""
    assert outputs.loss is not None and outputs.loss_sums is not None and outputs.loss_counts is not None
    replica_count = outputs.loss.numel()  # DataParallel gives a loss for each replica
    replicas = zip(outputs.loss_sums.chunk(replica_count), outputs.loss_counts.chunk(replica_count), strict=True)
    declared = [model.combine_losses(sums.sum(0) / counts.sum(0).clamp(min=1)) for sums, counts in replicas]
    return (outputs.loss - torch.stack(declared)).mean()


def compute_mean_losses(names: Iterable[str], sums: Iterable[float], counts: Iterable[float]) -> dict[str, float]:
    """The mean of each term that has any targets, as `{name}_loss`."""
    return {f"{name}_loss": total / count for name, total, count in zip(names, sums, counts, strict=True) if count}
