"""The terms of the loss."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .backbone_packing import TokenLayout
from .encoder import HHRRSEncoderOutput
from .layers import IGNORE_INDEX
from .pipeline_hhrrs import HHRRSPipeline  # noqa: F401  (only imported files are saved with a checkpoint)


@dataclass(frozen=True)
class LossInputs:
    """What a loss term is computed from.

    Args:
        batch: The tensors that `forward` got, by name. It always has `labels`.
        encoder_outputs: The encoder's output.
        logits: The token logits (tokens, vocabulary), packed.
        layout: `layout.pack` turns (batch, steps, ...) into (tokens, ...), and `layout.unpack` does the reverse.
        smoothing: The label smoothing factor.
        rating_logits: (batch, rating scale), or None without the rating task.
        summary_view_logits: (batch, rating scale), from the decoder's states under `dual_view`, and otherwise None.
    """

    batch: Mapping[str, Tensor]
    encoder_outputs: HHRRSEncoderOutput
    logits: Tensor
    layout: TokenLayout
    smoothing: float
    rating_logits: Tensor | None = None
    summary_view_logits: Tensor | None = None


def count_label_tokens(batch: Mapping[str, Tensor]) -> Tensor:
    """The number of summary tokens of each review: (batch,)."""
    return (batch["labels"] != IGNORE_INDEX).sum(-1)


def count_rating_labels(batch: Mapping[str, Tensor]) -> Tensor:
    """1 for each rated review, and 0 for any other: (batch,)."""
    if "rating_labels" not in batch:
        return _count_nothing(batch)
    return (batch["rating_labels"] != IGNORE_INDEX).long()


def count_labelled_reviews(batch: Mapping[str, Tensor]) -> Tensor:
    """1 for each review with a summary or a rating, and 0 for any other, such as a row that pads a batch: (batch,)."""
    return (count_label_tokens(batch) + count_rating_labels(batch)).clamp(max=1)


def _count_summaries(batch: Mapping[str, Tensor]) -> Tensor:
    return count_label_tokens(batch).clamp(max=1)


def _count_rated_summaries(batch: Mapping[str, Tensor]) -> Tensor:
    return _count_summaries(batch) * count_rating_labels(batch)


def _count_nothing(batch: Mapping[str, Tensor]) -> Tensor:
    return batch["labels"].new_zeros(len(batch["labels"]))


def _compute_zero_loss(inputs: LossInputs) -> Tensor:
    return inputs.logits.new_zeros(inputs.layout.row_count, dtype=torch.float)


@dataclass(frozen=True)
class LossTerm:
    """A term of the loss: `weight * sum(compute_sums) / sum(count_targets)`.

    Both functions give a value for each review, so that the parts of a batch add up to the whole.

    Args:
        weight: The term's factor in the total loss.
        compute_sums: Gives each review's loss, summed over its targets: (batch,). It is ignored where the count is 0.
        count_targets: Gives each review's number of targets (batch,) from the batch alone, since a trainer counts a
            whole optimiser step before its first forward pass. By default, each labelled review is one target.
        is_batch_dependent: Whether a review's loss depends on the other rows of its batch, as with in-batch negatives.
            `eval_loss` leaves such a term out.
    """

    weight: float
    compute_sums: Callable[[LossInputs], Tensor]
    count_targets: Callable[[Mapping[str, Tensor]], Tensor] = count_labelled_reviews
    is_batch_dependent: bool = False


_DISABLED_TERM = LossTerm(weight=0.0, compute_sums=_compute_zero_loss, count_targets=_count_nothing)


def compute_contrastive_loss(graphs: Tensor, views: Tensor, graph_mask: Tensor, temperature: float) -> Tensor:
    """InfoNCE, summed for each review over its two graph vectors: (batch,).

    A vector's positive is its own dropout view. Its negatives are the batch's vectors of the other graph.

    Args:
        graphs: (batch, 2, hidden).
        views: (batch, 2, hidden), `graphs` after dropout.
        graph_mask: (batch, 2), False for an empty history.
    """
    with nullcontext() if graphs.is_meta else torch.autocast(graphs.device.type, enabled=False):
        anchors = graphs.float().transpose(0, 1)  # (2, batch, hidden)
        positives = (anchors * views.float().transpose(0, 1)).sum(-1, keepdim=True) / temperature
        negatives = anchors @ anchors.flip(0).mT / temperature
        negatives = negatives.masked_fill(~graph_mask.T.flip(0)[:, None], -torch.inf)
        losses = torch.cat([positives, negatives], dim=-1).logsumexp(-1) - positives[..., 0]
    return (losses.T * graph_mask).sum(-1)


def compute_ordinal_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """For each review, the mean cross-entropy of "is the rating at most k?" over all k, which grows with the error."""
    log_probs = logits.float().log_softmax(-1)
    at_most = log_probs.logcumsumexp(-1)[:, :-1]
    above = log_probs.flip(-1).logcumsumexp(-1).flip(-1)[:, 1:]
    thresholds = torch.arange(at_most.shape[1], device=labels.device)
    return -torch.where(labels[:, None] <= thresholds, at_most, above).mean(-1) * (labels != IGNORE_INDEX)


def compute_inconsistency_loss(inputs: LossInputs) -> Tensor:
    """For each review, KL(summary view || source view) of the two rating distributions. Both get its gradient."""
    assert inputs.rating_logits is not None and inputs.summary_view_logits is not None
    source, summary = (logits.float().log_softmax(-1) for logits in (inputs.rating_logits, inputs.summary_view_logits))
    return nn.functional.kl_div(source, summary, reduction="none", log_target=True).sum(-1)
