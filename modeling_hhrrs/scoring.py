"""The interface between a beam search and the choice among its summaries."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from .layers import check_shape

# Subtracted from the score of a summary whose key a better one has too, which ranks it below all others.
DUPLICATE_PENALTY = 1e4

# The tensors of the encoder's output by name, with those of `SummaryScorer.create_context`.
Context = Mapping[str, Tensor]


class Candidates(NamedTuple):
    """The finished summaries of a beam search."""

    token_ids: Tensor  # (batch, summaries, tokens), padded
    log_probs: Tensor  # (batch, summaries), length-normalised; -inf in an empty slot
    prompt_length: int  # the number of leading tokens that were given or forced
    step_token_ids: Tensor  # (batch, steps, tokens), the most probable tokens at each step
    step_probs: Tensor  # the same shape, from `weigh_step_tokens`


class Scores(NamedTuple):
    """What a scorer returns."""

    values: Tensor  # (batch, summaries), higher for a better summary
    features: Tensor | None = None  # (batch, summaries, features), to which `HHRRSTrainer` fits the confidence


class SummaryScorer:
    """Chooses among the summaries of a beam search. This base class keeps the search's order."""

    # Whether the search calls `compute_penalties` and `compute_keys` at each step.
    is_guiding = False
    # Whether `create_context` reads `rating_labels`, so that the model accepts `use_rating=True`.
    can_use_rating = False

    def create_context(self, encoded: Context, rating_labels: Tensor | None) -> dict[str, Tensor]:
        """Computes further tensors (batch, ...) for `context`, once before the search.

        Args:
            encoded: The encoder's output.
            rating_labels: Under `use_rating`, each review's rating minus 1, or -100 where it is unrated.
        """
        return {}

    def score(self, candidates: Candidates, context: Context) -> Scores:
        """Scores the finished `candidates`."""
        return Scores(candidates.log_probs)

    def compute_penalties(self, token_ids: Tensor, context: Context) -> Tensor:
        """Computes what to subtract from the log probability of each unfinished summary (batch, summaries, tokens)."""
        raise NotImplementedError(f"{type(self).__name__} has is_guiding=True, so it needs compute_penalties.")

    def compute_keys(self, token_ids: Tensor) -> Tensor:
        """Computes an integer >= 0 for each summary (..., tokens). Of those with equal keys, the search keeps one."""
        raise NotImplementedError(f"{type(self).__name__} has is_guiding=True, so it needs compute_keys.")


def score_candidates(scorer: SummaryScorer, candidates: Candidates, context: Context) -> Scores:
    """Calls `scorer.score` with `candidates` and `context`, and checks its result."""
    scores, name = scorer.score(candidates, context), f"{type(scorer).__name__}.score"
    if not isinstance(scores, tuple):
        raise TypeError(f"{name} must return Scores(values), got a {type(scores).__name__}.")
    check_shape(f"values of {name}", scores.values, candidates.log_probs.shape)
    if (scores.values.isnan() & candidates.log_probs.isfinite()).any():
        raise ValueError(f"{name} returned NaN for a summary.")
    return scores


def rank_candidates(scorer: SummaryScorer, candidates: Candidates, scores: Tensor) -> Tensor:
    """Returns the indices (batch, summaries) of `candidates` by their `scores`, best first and duplicates last."""
    order = scores.argsort(dim=1, descending=True, stable=True)
    is_demoted = (candidates.log_probs == -torch.inf).gather(1, order)
    if scorer.is_guiding:
        is_demoted = is_demoted | find_duplicates(scorer.compute_keys(candidates.token_ids).gather(1, order))
    return order.gather(1, is_demoted.long().argsort(dim=1, stable=True))


def find_duplicates(keys: Tensor) -> Tensor:
    """Returns the mask of the `keys` that also occur earlier in their last dimension."""
    return (keys[..., :, None] == keys[..., None, :]).tril(-1).any(-1)


def weigh_step_tokens(beam_scores: Tensor, log_probs: Tensor) -> Tensor:
    """Computes the probability (batch, beams * tokens) of each beam's next tokens, averaged over the beams.

    Args:
        beam_scores: (batch, beams).
        log_probs: (batch, beams, tokens).
    """
    return (beam_scores.softmax(-1)[..., None] * log_probs.exp()).flatten(1)
