"""The interface that chooses, among a review's earlier reviews, those that the model reads."""

from collections.abc import Iterable, Sequence

from .reviews import Review


class HistorySelector:
    """Chooses a history's reviews. This base class takes the latest ones, as the paper does."""

    # The number of the latest reviews of a history to choose from, if that is more than the model reads.
    candidate_count = 0

    def select(self, review: Review, candidates: Sequence[Review], size: int) -> Iterable[int]:
        """Returns the indices of at most `size` of the `candidates`, in any order.

        Args:
            review: The review to summarise, without its summary and rating.
            candidates: Reviews that may be in its history, oldest first. There is at least one.
        """
        return range(max(len(candidates) - size, 0), len(candidates))


def select_reviews(selector: HistorySelector, review: Review, candidates: list[Review], size: int) -> list[Review]:
    """Returns the `candidates` that `selector` chooses for `review`, oldest first, which the time edges rely on."""
    if not (candidates and size):
        return []
    indices = sorted(set(selector.select({**review, "summary": None, "rating": None}, candidates, size)))
    if len(indices) > size or (indices and not 0 <= indices[0] <= indices[-1] < len(candidates)):
        raise ValueError(
            f"{type(selector).__name__}.select must return at most {size} indices from 0 to {len(candidates) - 1}, "
            f"got {indices}."
        )
    return [candidates[index] for index in indices]
