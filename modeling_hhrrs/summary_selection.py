"""Ranks each review's candidates by its scorer's results, and falls back on more quotes where none passes."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .candidates import CandidatePool
from .generation_options import Options
from .scoring import Score, SummaryScorer
from .scoring_inputs import Candidate, ReviewContext


class Selection(NamedTuple):
    """Each review's `num_return_sequences` best summaries, on the CPU. Where it has fewer, the last is repeated."""

    token_ids: Tensor  # (batch * summaries, tokens), padded
    scores: Tensor  # (batch, summaries)
    confidences: Tensor  # (batch, summaries)


def select_summaries(
    scorer: SummaryScorer,
    reviews: Sequence[ReviewContext],
    pools: Sequence[CandidatePool],
    rate_candidates: Callable[[list[Candidate]], None],
    options: Options,
) -> Selection:
    """Chooses the summaries of each of `reviews` from its entry in `pools`.

    Args:
        rate_candidates: Sets their `rating_probabilities`. It is called for the candidates, and then for the fallbacks
            that are needed, even if there are none.
    """
    min_confidence, return_count = options["min_confidence"], options.get("num_return_sequences", 1)
    rate_candidates([candidate for pool in pools for candidate in pool.candidates])
    rankings = [
        _rank_candidates(scorer, review, pool.candidates, min_confidence)
        for review, pool in zip(reviews, pools, strict=True)
    ]
    failed_rows = [row for row, ((_, best_score), *_) in enumerate(rankings) if best_score.confidence < min_confidence]
    rate_candidates([candidate for row in failed_rows for candidate in pools[row].fallbacks])
    for row in failed_rows:
        candidates = [*pools[row].candidates, *pools[row].fallbacks]
        rankings[row] = _rank_candidates(scorer, reviews[row], candidates, min_confidence)

    selected = [ranking[min(rank, len(ranking) - 1)] for ranking in rankings for rank in range(return_count)]
    token_ids = pad_token_ids([candidate.token_ids for candidate, _ in selected], options["pad_token_id"])
    scores = torch.tensor([score for _, score in selected], dtype=torch.double).view(len(reviews), return_count, 2)
    return Selection(token_ids, scores=scores[..., 0], confidences=scores[..., 1])


def _rank_candidates(
    scorer: SummaryScorer, review: ReviewContext, candidates: list[Candidate], min_confidence: float
) -> list[tuple[Candidate, Score]]:
    """Sorts those that reach `min_confidence` by their value, and after them the others by their confidence."""
    pairs = list(zip(candidates, _score_candidates(scorer, review, candidates), strict=True))
    passed = [pair for pair in pairs if pair[1].confidence >= min_confidence]
    failed = [pair for pair in pairs if pair[1].confidence < min_confidence]
    return sorted(passed, key=lambda pair: -pair[1].value) + sorted(failed, key=lambda pair: -pair[1].confidence)


def _score_candidates(scorer: SummaryScorer, review: ReviewContext, candidates: list[Candidate]) -> list[Score]:
    """Calls `scorer.score`, and checks its result, which may come from a subclass."""
    scores, name = scorer.score(review, candidates), f"{type(scorer).__name__}.score"
    if len(scores) != len(candidates) or not all(isinstance(score, tuple) and len(score) == 2 for score in scores):
        raise TypeError(f"{name} must return a Score(value, confidence) for each of {len(candidates)} candidates.")
    for value, confidence in scores:
        if math.isnan(value) or not 0 <= confidence <= 1:
            raise ValueError(f"{name} must return a value and a confidence from 0 to 1, got {value} and {confidence}.")
    return [Score(*score) for score in scores]


def pad_token_ids(rows: Sequence[Sequence[int]], pad_token_id: int) -> Tensor:
    width = max(map(len, rows))
    return torch.tensor([[*row, *[pad_token_id] * (width - len(row))] for row in rows])
