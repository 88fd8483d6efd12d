"""Counts the reviews that a model can personalise."""

from collections import Counter
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..reviews import ENTITY_TYPES, HISTORY_FIELD, EntityType, compute_id_digest
from .review_table import ReviewTable
from .tables import list_ids

if TYPE_CHECKING:
    from ..modeling_hhrrs import HHRRSForConditionalGeneration


def count_history_lengths(
    reviews: pa.Table, history: ReviewTable, entity_type: EntityType, size: int, allow_later: bool = False
) -> np.ndarray:
    """Counts the reviews in each history of `reviews`, up to `size`. An inline history takes precedence."""
    table_lengths = np.array(history.count_history_lengths(reviews, entity_type, size, allow_later), np.int64)
    inline_lengths = pc.fill_null(pc.list_value_length(reviews[HISTORY_FIELD[entity_type]]), -1).to_numpy()
    return np.where(inline_lengths < 0, table_lengths, np.minimum(inline_lengths, size))


def count_reviews_with_history(splits: dict[str, pa.Table]) -> dict[str, dict[str, int]]:
    """Counts, by entity type and split, the reviews that have a history in the training split."""
    history = ReviewTable(splits["train"])
    return {
        entity_type: {
            name: int(count_history_lengths(table, history, entity_type, 1).sum()) for name, table in splits.items()
        }
        for entity_type in ENTITY_TYPES
    }


def count_frequent_customers(splits: dict[str, pa.Table], customer_count: int) -> dict[str, int]:
    """Counts the reviews of the `customer_count` customers with the most reviews."""
    counts = Counter(filter(None, list_ids(pa.concat_tables(splits.values()), "customer")))
    return dict(counts.most_common(customer_count))


class Coverage:
    """Counts the reviews whose customer and product have an embedding in `model`, and that have each history."""

    def __init__(self, model: "HHRRSForConditionalGeneration", history: ReviewTable, allow_later: bool) -> None:
        self._id_digests = {
            entity_type: np.asarray(table.digests.cpu()) for entity_type, table in model.get_id_tables()
        }
        self._history = history
        self._allow_later = allow_later
        self._row_count = 0
        self._counts: Counter[str] = Counter()

    def __str__(self) -> str:
        omitted_names = {f"known_{entity_type}" for entity_type in ENTITY_TYPES if entity_type not in self._id_digests}
        percentages = ", ".join(
            f"a {name.replace('_', ' ')} {value:g}%"
            for name, value in self.get_percentages().items()
            if name not in omitted_names
        )
        return f"Of {self._row_count:,} reviews, the percentage with {percentages}."

    def add(self, reviews: pa.Table) -> "Coverage":
        self._row_count += len(reviews)
        for entity_type in ENTITY_TYPES:
            id_counts = Counter(list_ids(reviews, entity_type))
            digests = np.fromiter(map(compute_id_digest, id_counts), np.int64, len(id_counts))
            is_known = np.isin(digests, self._id_digests.get(entity_type, []))
            self._counts[f"known_{entity_type}"] += int(np.dot(is_known, list(id_counts.values())))
            lengths = count_history_lengths(reviews, self._history, entity_type, 1, self._allow_later)
            self._counts[f"{entity_type}_history"] += int(lengths.sum())
        return self

    def get_percentages(self) -> dict[str, float]:
        """Returns each count as a percentage of the reviews."""
        return {name: round(100 * count / max(self._row_count, 1), 1) for name, count in self._counts.items()}
