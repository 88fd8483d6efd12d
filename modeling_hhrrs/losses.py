"""The terms of the loss."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .backbone_packing import TokenLayout
from .configuration_hhrrs import HHRRSConfig
from .encoder_output import HHRRSEncoderOutput
from .layers import IGNORE_INDEX, check_shape, masked_mean
from .pipeline_hhrrs import HHRRSPipeline  # noqa: F401  (only imported files are saved with a checkpoint)

# A training summary has its full weight where `_compute_summary_weights` finds at least this agreement.
_MIN_AGREEMENT = 0.15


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
        summary_rating_logits: (batch, rating scale), the rating head's for each summary alone under `summary_rating`,
            and otherwise None.
    """

    batch: Mapping[str, Tensor]
    encoder_outputs: HHRRSEncoderOutput
    logits: Tensor
    layout: TokenLayout
    smoothing: float
    rating_logits: Tensor | None = None
    summary_view_logits: Tensor | None = None
    summary_rating_logits: Tensor | None = None


def count_label_tokens(batch: Mapping[str, Tensor]) -> Tensor:
    """Counts the summary tokens of each review in `batch`: (batch,)."""
    return (batch["labels"] != IGNORE_INDEX).sum(-1)


def count_rating_labels(batch: Mapping[str, Tensor]) -> Tensor:
    """Returns 1 for each rated review in `batch`, and 0 for any other: (batch,)."""
    if "rating_labels" not in batch:
        return _count_nothing(batch)
    return (batch["rating_labels"] != IGNORE_INDEX).long()


def count_summaries(batch: Mapping[str, Tensor]) -> Tensor:
    """Returns 1 for each review in `batch` with a summary, and 0 for any other: (batch,)."""
    return count_label_tokens(batch).clamp(max=1)


def count_rated_summaries(batch: Mapping[str, Tensor]) -> Tensor:
    """Returns 1 for each review in `batch` with both a summary and a rating, and 0 for any other: (batch,)."""
    return count_summaries(batch) * count_rating_labels(batch)


def count_labelled_reviews(batch: Mapping[str, Tensor]) -> Tensor:
    """Returns 1 for each review in `batch` with a summary or a rating, and 0 for any other: (batch,)."""
    return (count_label_tokens(batch) + count_rating_labels(batch)).clamp(max=1)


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
    """Computes InfoNCE, summed for each review over its two graph vectors: (batch,).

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
    """Averages the cross-entropy of "is the rating at most k?" over all k, which grows with each review's error."""
    log_probs = logits.float().log_softmax(-1)
    at_most = log_probs.logcumsumexp(-1)[:, :-1]
    above = log_probs.flip(-1).logcumsumexp(-1).flip(-1)[:, 1:]
    thresholds = torch.arange(at_most.shape[1], device=labels.device)
    return -torch.where(labels[:, None] <= thresholds, at_most, above).mean(-1) * (labels != IGNORE_INDEX)


def compute_rating_loss(inputs: LossInputs, logits: Tensor | None, ordinal_weight: float) -> Tensor:
    """Computes each review's cross-entropy of the rating `logits`, plus `ordinal_weight` times the ordinal loss."""
    labels = inputs.batch.get("rating_labels")
    if logits is None or labels is None:
        return _compute_zero_loss(inputs)
    losses = nn.functional.cross_entropy(logits.float(), labels, reduction="none")
    return losses + ordinal_weight * compute_ordinal_loss(logits, labels) if ordinal_weight else losses


def compute_generation_loss(inputs: LossInputs, is_weighted: bool = False) -> Tensor:
    """Computes each review's cross-entropy, summed over its summary's tokens.

    Args:
        is_weighted: Whether a summary that contradicts its rating has less weight, under `summary_rating`.
    """
    labels = inputs.layout.pack(inputs.batch["labels"])
    token_losses = nn.functional.cross_entropy(
        inputs.logits.float(), labels, reduction="none", label_smoothing=inputs.smoothing
    )
    losses = inputs.layout.unpack(token_losses).sum(-1)
    if not is_weighted or inputs.summary_rating_logits is None:
        return losses
    return losses * _compute_summary_weights(inputs.summary_rating_logits, inputs.batch["rating_labels"])


def _compute_summary_weights(summary_rating_logits: Tensor, rating_labels: Tensor) -> Tensor:
    """Computes each summary's weight (batch,), which falls towards 0 as it contradicts its entry in `rating_labels`."""
    rating_scale = summary_rating_logits.shape[-1]
    distances = (torch.arange(rating_scale, device=rating_labels.device) - rating_labels[:, None]).abs()
    similarities = (1 - 2 * distances / (rating_scale - 1)).clamp(min=0)  # 0 from half of the scale on
    agreement = (summary_rating_logits.detach().float().softmax(-1) * similarities).sum(-1)
    return torch.where(rating_labels == IGNORE_INDEX, 1, (agreement / _MIN_AGREEMENT).clamp(max=1))


def get_rating_term(config: HHRRSConfig, ordinal_weight: float) -> LossTerm:
    if not config.rating_task:
        return _DISABLED_TERM

    def compute_sums(inputs: LossInputs) -> Tensor:
        return compute_rating_loss(inputs, inputs.rating_logits, ordinal_weight)

    return LossTerm(config.rating_weight, compute_sums, count_rating_labels)


def get_summary_rating_term(config: HHRRSConfig, ordinal_weight: float) -> LossTerm:
    """Returns the term by which the rating head learns to rate a summary alone."""

    def compute_sums(inputs: LossInputs) -> Tensor:
        return compute_rating_loss(inputs, inputs.summary_rating_logits, ordinal_weight)

    return LossTerm(config.rating_weight, compute_sums, count_rated_summaries)


def _compute_copy_loss(inputs: LossInputs) -> Tensor:
    """Computes the copy head's binary cross-entropy, averaged over each review's own tokens."""
    logits, review_mask = inputs.encoder_outputs["copy_logits"].float(), inputs.encoder_outputs["review_mask"]
    targets = inputs.batch.get("copy_mask", review_mask).float()  # without `copy_mask`, the count is 0
    losses = nn.functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    return masked_mean(losses[..., None], review_mask)[:, 0]


def _count_copy_targets(batch: Mapping[str, Tensor]) -> Tensor:
    return count_summaries(batch) if "copy_mask" in batch else _count_nothing(batch)


COPY_TERM = LossTerm(1.0, _compute_copy_loss, _count_copy_targets)


def get_contrastive_term(config: HHRRSConfig, is_training: bool) -> LossTerm:
    """Returns the contrastive term, whose positive views have dropout only where `is_training`."""
    if not config.has_contrastive_loss:
        return _DISABLED_TERM

    def compute_sums(inputs: LossInputs) -> Tensor:
        nodes, node_mask = inputs.encoder_outputs["nodes"], inputs.encoder_outputs["node_mask"]
        graphs = masked_mean(nodes, node_mask)
        views = nn.functional.dropout(graphs, config.contrastive_dropout, is_training)
        temperature = config.contrastive_temperature or config.d_model / 4
        return compute_contrastive_loss(graphs, views, node_mask.any(-1), temperature)

    def count_histories(batch: Mapping[str, Tensor]) -> Tensor:
        if "history_input_ids" not in batch:
            return _count_nothing(batch)
        return (batch["history_input_ids"][..., 0] != config.pad_token_id).any(-1).sum(-1)

    return LossTerm(config.contrastive_weight, compute_sums, count_histories, is_batch_dependent=True)


def compute_loss_sums(terms: Mapping[str, LossTerm], inputs: LossInputs) -> Tensor:
    """Computes each review's sum of each of `terms`: (batch, terms)."""
    columns = []
    for name, term in terms.items():
        sums = term.compute_sums(inputs)
        check_shape(f"result of compute_sums of the loss term {name!r}", sums, (inputs.layout.row_count,))
        columns.append(sums.float())
    return torch.stack(columns, dim=1)
