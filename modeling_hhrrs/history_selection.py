"""The interface that chooses, among a review's earlier reviews, those that the model reads."""

import operator
from collections.abc import Iterable, Sequence

from .reviews import Review


class HistorySelector:
    """Chooses a history's reviews."""

    # The number of the latest reviews of a history to choose from, if that is more than the model reads.
    candidate_count = 100

    def select(self, review: Review, candidates: Sequence[Review], size: int) -> Iterable[int]:
        """Returns the indices of at most `size` of the `candidates`, in any order.

        Args:
            review: The review to summarise, without its summary and rating.
            candidates: Reviews that may be in its history, oldest first. There is at least one.
        """
        raise NotImplementedError


class RecentSelector(HistorySelector):
    """Chooses the latest reviews, as the paper does."""

    candidate_count = 0

    def select(self, review: Review, candidates: Sequence[Review], size: int) -> Iterable[int]:
        return range(max(len(candidates) - size, 0), len(candidates))


def select_reviews(selector: HistorySelector, review: Review, candidates: list[Review], size: int) -> list[Review]:
    """Returns the `candidates` that `selector` chooses for `review`, oldest first, which the time edges rely on."""
    if not (candidates and size):
        return []
    result = selector.select({**review, "summary": None, "rating": None}, tuple(candidates), size)
    try:
        indices = sorted(set(map(operator.index, result)))
    except TypeError as error:
        raise TypeError(f"{type(selector).__name__}.select must return indices of its candidates: {error}.") from error
    if len(indices) > size or (indices and not 0 <= indices[0] <= indices[-1] < len(candidates)):
        raise ValueError(
            f"{type(selector).__name__}.select must return at most {size} indices from 0 to {len(candidates) - 1}, "
            f"got {indices}."
        )
    return [candidates[index] for index in indices]
