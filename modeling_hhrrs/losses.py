"""The three loss terms. Each is kept as a sum and a count per review, so that any split of a batch adds up."""

from contextlib import nullcontext

import torch
from torch import Tensor

from .configuration_hhrrs import HHRRSConfig

TERMS = ("generation", "rating", "contrastive")
IGNORE = -100


def contrastive_loss(graphs: Tensor, views: Tensor, present: Tensor, temperature: float) -> Tensor:
    """InfoNCE, summed for each review over its two graph vectors.

    A vector's positive is its own dropout view. Its negatives are the batch's vectors of the other graph.
    `graphs` and `views` are (batch, 2, hidden); `present` (batch, 2) is False for an empty history.
    """
    with nullcontext() if graphs.is_meta else torch.autocast(graphs.device.type, enabled=False):
        anchors = graphs.float().transpose(0, 1)  # (2, batch, hidden)
        positive = (anchors * views.float().transpose(0, 1)).sum(-1, keepdim=True) / temperature
        negatives = (anchors @ anchors.flip(0).mT / temperature).masked_fill(~present.T.flip(0)[:, None], -torch.inf)
        losses = torch.cat([positive, negatives], dim=-1).logsumexp(-1) - positive[..., 0]
    return (losses.T * present).sum(-1)


def ordinal_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """For each review, the mean cross-entropy of "is the rating at most k?" over all k. A far miss costs more."""
    scores = logits.float().log_softmax(-1)
    at_most, above = scores.logcumsumexp(-1)[:, :-1], scores.flip(-1).logcumsumexp(-1).flip(-1)[:, 1:]
    levels = torch.arange(at_most.shape[1], device=labels.device)
    return -torch.where(labels[:, None] <= levels, at_most, above).mean(-1) * (labels != IGNORE)


def balanced_logits(logits: Tensor, prior: list[float]) -> Tensor:
    """As if all ratings were equally common. One that the training data lack is never chosen."""
    shares = logits.new_tensor(prior)
    return (logits - shares.log()).masked_fill(shares == 0, -torch.inf)


def loss_counts(
    config: HHRRSConfig, labels: Tensor | None, rating_labels: Tensor | None, history_input_ids: Tensor | None
) -> Tensor:
    """How many tokens, ratings and graph vectors each review adds to the loss: (batch, terms)."""
    given = labels if labels is not None else rating_labels
    assert given is not None
    counts = given.new_zeros(len(given), len(TERMS))
    if labels is not None:
        counts[:, 0] = (labels != IGNORE).sum(-1)
    if rating_labels is not None and config.rating_task:
        counts[:, 1] = rating_labels != IGNORE
    if history_input_ids is not None and config.has_contrastive_loss:
        counts[:, 2] = (history_input_ids[..., 0] != config.pad_token_id).any(-1).sum(-1)
    return counts


def total_loss(config: HHRRSConfig, means: Tensor) -> Tensor:
    """generation + rating_weight * rating + contrastive_weight * contrastive, from the mean of each term."""
    generation, rating, contrastive = means
    return generation + config.rating_weight * rating + config.contrastive_weight * contrastive
