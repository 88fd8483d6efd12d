"""The built-in summary scorer. docs/model.md has its formula.

The penalties have static shapes and read no value on the host, so they can be part of a CUDA graph.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .configuration_hhrrs import HHRRSConfig
from .scoring import Candidates, Context, Scores, SummaryScorer, find_duplicates
from .scoring_statistics import SummaryStatistics, look_up

_MAX_BORROWED_NAME_COUNT = 16
# A name that is in at least this many of a customer's summaries, and this fraction of them, is their signature.
_SIGNATURE_COUNT, _SIGNATURE_FRACTION = 3, 1 / 3

# The constants of the utility, chosen on held-out development reviews.
_STEP_DECAY = 0.5  # a later step depends on the beams' own words, so it says less about the customer's summary
_REVIEW_WORD_BONUS = 0.1
_TYPICAL_LENGTH = 5
_SCORE_WEIGHT = 0.1
_SPECIFIC_PROBABILITY = 1e-7  # a summary below this probability has next to no genericity
_PENALTY_WEIGHT = 0.06
# The penalties are in units of log probability.
_CONTRADICTION_PENALTY = 2.0
_REPEATED_WORD_PENALTY = 0.7
_BORROWED_NAME_PENALTY = 10.0


class SummaryFeatures(NamedTuple):
    """What the reranker knows about each summary. Each tensor is (batch, summaries)."""

    expected_f1: Tensor  # the estimate of its unigram F1 against the customer's own summary
    score: Tensor  # the search's length-normalised log probability
    review_fraction: Tensor  # the fraction of its words that are in the review
    log_length: Tensor
    log_review_length: Tensor
    word_frequency: Tensor  # the mean, over its words, of their count for each training summary
    genericity: Tensor  # from `compute_genericity`
    penalty: Tensor  # from `compute_penalties`


def compute_rating_targets(config: HHRRSConfig, encoded: Context, rating_labels: Tensor | None) -> Tensor:
    """Computes how low and how high each review's rating is, each from 0 to 1: (batch, 2).

    Args:
        encoded: The encoder's output, with the predicted `rating_logits` where the model has the rating task.
        rating_labels: (batch,), the rating minus 1, or negative where the prediction applies.
    """
    memory_mask, rating_logits = encoded["memory_mask"], encoded.get("rating_logits")
    levels = torch.linspace(0, 1, config.rating_scale, device=memory_mask.device)
    targets_by_rating = (2 - 3 * torch.stack([levels, 1 - levels], dim=-1)).clamp(0, 1)
    if rating_logits is None:
        targets = levels.new_zeros(len(memory_mask), 2)
    else:
        targets = (rating_logits.float().softmax(-1)[..., None] * targets_by_rating).sum(1)
    if rating_labels is None:
        return targets
    return torch.where(rating_labels[:, None] >= 0, targets_by_rating[rating_labels.clamp(min=0)], targets)


def find_borrowed_names(statistics: SummaryStatistics, context: Context) -> Tensor:
    """Finds the hashes (batch, names) of the names that only the customer's earlier summaries hold, padded with -1.

    Such a name belongs to another product, unless it is the customer's signature.
    """
    if "summaries" not in context or not statistics.config.customer_graph:
        return context["memory_mask"].new_zeros(len(context["memory_mask"]), 0, dtype=torch.long)
    token_ids = context["summaries"]
    word_hashes = statistics.compute_word_hashes(token_ids)
    hashes, supported_hashes = word_hashes[:, 0], word_hashes[:, 1:].flatten(1)
    if "review_ids" in context:
        supported_hashes = torch.cat([supported_hashes, statistics.compute_word_hashes(context["review_ids"])], dim=1)
    next_ids = token_ids[:, 0].roll(-1, 1)
    is_word_end = statistics.starts_word[next_ids] | (statistics.token_hashes[next_ids] == 0)
    is_name = is_word_end & look_up(statistics.name_hashes, hashes)[1]
    is_supported = (hashes[..., None] == supported_hashes[:, None]).any(-1)
    counts = (hashes[..., None] == hashes[:, None]).sum(-1)
    summary_counts = (token_ids[:, 0] == statistics.config.bos_token_id).sum(-1, keepdim=True)
    is_signature = (counts >= _SIGNATURE_COUNT) & (counts >= _SIGNATURE_FRACTION * summary_counts)
    is_borrowed = is_name & ~is_supported & ~is_signature & ~find_duplicates(hashes)
    return torch.where(is_borrowed, hashes, -1).topk(min(_MAX_BORROWED_NAME_COUNT, hashes.shape[1])).values


def compute_penalties(statistics: SummaryStatistics, context: Context, summaries: Tensor) -> Tensor:
    """Computes the penalty (batch, summaries) for contradicting the rating, repeated words and borrowed names.

    Args:
        context: `rating_targets` and `borrowed_names`.
        summaries: (batch, summaries, tokens), finished or not, from the start token on.
    """
    polarity = statistics.compute_polarity(summaries)
    is_low, is_high = context["rating_targets"][:, None].unbind(-1)
    contradiction = is_low * polarity.relu() + is_high * (-polarity).relu()
    word_hashes = statistics.compute_word_hashes(summaries)
    sorted_hashes = word_hashes.sort().values
    repeat_count = ((sorted_hashes.diff() == 0) & (sorted_hashes[..., 1:] > 0)).sum(-1)
    name_count = (word_hashes[..., None] == context["borrowed_names"][:, None, None]).sum((-1, -2))
    return (
        _CONTRADICTION_PENALTY * contradiction
        + _REPEATED_WORD_PENALTY * repeat_count
        + _BORROWED_NAME_PENALTY * name_count
    )


def compute_genericity(statistics: SummaryStatistics, context: Context, summaries: Tensor) -> Tensor:
    """Computes how probable each of `summaries` is for any review, on a log scale. It is 0 for the customer's own."""
    genericity = nn.functional.softplus(statistics.compute_log_prob(summaries) - math.log(_SPECIFIC_PROBABILITY))
    if "summaries" not in context or not statistics.config.customer_graph:
        return genericity
    hashes, token_ids = statistics.compute_text_hashes(summaries), context["summaries"][:, 0]
    prefix_hashes = statistics.compute_segment_hashes(token_ids, token_ids == statistics.config.bos_token_id)
    earlier_hashes = torch.where(token_ids == statistics.config.eos_token_id, prefix_hashes, 0)
    is_habit = (hashes[..., None] == earlier_hashes[:, None]).any(-1) & (hashes > 0)
    return genericity.masked_fill(is_habit, 0)


def compute_features(
    config: HHRRSConfig, statistics: SummaryStatistics | None, context: Context, candidates: Candidates
) -> SummaryFeatures:
    """Computes the features of `candidates`. Without `statistics`, each token is a word, and there is no penalty."""
    summaries = candidates.token_ids[..., candidates.prompt_length :]
    is_token = summaries != config.pad_token_id
    is_word = is_token & (summaries != config.bos_token_id) & (summaries != config.eos_token_id)
    word_ids, step_ids, review_ids = summaries, candidates.step_token_ids, context.get("review_ids")
    word_frequency = genericity = penalty = review_length = torch.zeros_like(candidates.log_probs)
    if review_ids is not None:
        review_length = review_length + (review_ids != config.pad_token_id).sum(-1, keepdim=True)
    if statistics is not None:
        word_ids, step_ids = statistics.word_ids[summaries], statistics.word_ids[step_ids]
        review_ids = None if review_ids is None else statistics.word_ids[review_ids]
        is_word = word_ids > 0
        word_counts = torch.where(is_word, statistics.word_counts[word_ids], 0).sum(-1)
        word_frequency = word_counts / (is_word.sum(-1) * statistics.word_counts[0]).clamp(min=1)
        genericity = compute_genericity(statistics, context, summaries)
        penalty = compute_penalties(statistics, context, candidates.token_ids)

    steps = torch.arange(step_ids.shape[1], device=summaries.device)
    is_counted = steps < is_token.sum(-1).amax(-1, keepdim=True)
    step_weights = torch.where(is_counted, (steps * math.log(_STEP_DECAY)).exp(), 0)
    weighted_probs = torch.where(is_counted[..., None], candidates.step_probs * step_weights[..., None], 0)
    word_probs = weighted_probs.new_zeros(len(summaries), config.vocab_size)
    word_probs.scatter_add_(1, step_ids.flatten(1), weighted_probs.flatten(1))
    is_in_review = torch.zeros_like(is_word)
    if review_ids is not None:
        is_in_review = _gather_words(
            torch.zeros_like(word_probs, dtype=torch.bool).scatter_(1, review_ids, True), word_ids
        )
    matches = _gather_words(word_probs, word_ids).clamp(max=1) + _REVIEW_WORD_BONUS * is_in_review
    if statistics is not None and config.copy_weight:
        matches = matches + config.copy_weight * statistics.compute_copy_rates(word_ids) * is_in_review
    is_new_word, length = is_word & ~find_duplicates(word_ids), is_word.sum(-1)
    return SummaryFeatures(
        expected_f1=2 * torch.where(is_new_word, matches, 0).sum(-1) / (length + _TYPICAL_LENGTH),
        score=candidates.log_probs,
        review_fraction=(is_in_review & is_new_word).sum(-1) / length.clamp(min=1),
        log_length=length.log1p(),
        log_review_length=review_length.log1p(),
        word_frequency=word_frequency,
        genericity=genericity,
        penalty=penalty,
    )


def compute_utility(config: HHRRSConfig, features: SummaryFeatures) -> Tensor:
    """Combines `features` into the value (batch, summaries) by which the summaries are ranked."""
    utility = features.expected_f1 + _SCORE_WEIGHT * features.score
    return utility - config.genericity_weight * features.genericity - _PENALTY_WEIGHT * features.penalty


@dataclass
class ConsensusScorer(SummaryScorer):
    """Prefers the summary whose words the search finds probable. With `statistics`, it also guides the search."""

    config: HHRRSConfig
    statistics: SummaryStatistics | None

    def __post_init__(self) -> None:
        self.is_guiding = self.can_use_rating = self.statistics is not None

    def create_context(self, encoded: Context, rating_labels: Tensor | None) -> dict[str, Tensor]:
        if self.statistics is None:
            return {}
        return {
            "rating_targets": compute_rating_targets(self.config, encoded, rating_labels),
            "borrowed_names": find_borrowed_names(self.statistics, encoded),
        }

    def score(self, candidates: Candidates, context: Context) -> Scores:
        features = compute_features(self.config, self.statistics, context, candidates)
        return Scores(compute_utility(self.config, features), torch.stack(features, dim=-1))

    def compute_penalties(self, token_ids: Tensor, context: Context) -> Tensor:
        assert self.statistics is not None
        return compute_penalties(self.statistics, context, token_ids)

    def compute_keys(self, token_ids: Tensor) -> Tensor:
        assert self.statistics is not None
        return self.statistics.compute_text_hashes(token_ids)


def compute_confidence(weights: Sequence[float], features: Tensor) -> Tensor:
    """Computes the expected ROUGE-1 from a scorer's `features` (..., features). `weights` end with the intercept."""
    coefficients = features.new_tensor(weights)
    return ((features * coefficients[:-1]).sum(-1) + coefficients[-1]).sigmoid()


def _gather_words(values: Tensor, word_ids: Tensor) -> Tensor:
    """Gathers `values` (batch, vocabulary) at `word_ids` (batch, ...)."""
    return values.gather(1, word_ids.flatten(1)).view_as(word_ids)
