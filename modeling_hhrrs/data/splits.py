"""The rule that assigns reviews to the training, validation and test splits."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..reviews import UserInputError, compute_digest
from .tables import get_text_mask, get_timestamps, get_validity_mask, list_ids

SplitBy = Literal["random", "time", "customer"]

_TOKEN = r"[\pL\pN_]+|[^\pL\pN_\s]"


@dataclass
class Split:
    """A model stores the rule that it was trained with, so a larger export of the same shop is split the same way."""

    split_by: SplitBy = field(
        default="random", metadata={"help": "Hold out reviews by a seeded hash, the newest ones, or entire customers."}
    )
    split_seed: int = field(default=0, metadata={"help": "The seed of that hash."})
    validation_size: float = field(default=0.05, metadata={"help": "A fraction of the reviews or, from 1 up, a count."})
    test_size: float = field(default=0.1, metadata={"help": "A fraction of the reviews or, from 1 up, a count."})
    length_filter: bool = field(
        default=False, metadata={"help": "Keep only texts of 16-800 tokens with summaries of 4 or more."}
    )
    # Reviews whose key is below the first bound are test data; the rest below the second, validation data.
    bounds: list[float] | None = None

    def __post_init__(self) -> None:
        if self.split_by not in get_args(SplitBy):
            raise UserInputError(f"split_by must be one of {', '.join(get_args(SplitBy))}, got {self.split_by!r}.")

    def for_fine_tuning(self, **changes: Any) -> "Split":
        """The rule for fine-tuning. The hash is unchanged, so no earlier training review is held out."""
        # Old dates as bounds would make every newer review test data.
        return replace(self, **changes, bounds=None) if changes or self.split_by == "time" else self

    def apply(self, table: pa.Table, kept_mask: np.ndarray) -> tuple[np.ndarray, "Split"]:
        """The index in `SPLITS` of each row, and this rule with its bounds computed from the rows in `kept_mask`."""
        keys = self._compute_keys(table)
        bounds = self.bounds or self._compute_bounds(keys[kept_mask])
        return 2 - np.searchsorted(bounds, keys, side="right"), replace(self, bounds=bounds)

    def _compute_keys(self, table: pa.Table) -> np.ndarray:
        if self.split_by == "time":
            if undated_count := int((get_text_mask(table) & ~get_validity_mask(table, "time")).sum()):
                raise UserInputError(f"A split by time needs a date on every review, but {undated_count:,} have none.")
            return -get_timestamps(table)
        by_customer = self.split_by == "customer"
        text_digests = table["text_digest"].to_numpy().tolist()
        hash_inputs = (
            f"{self.split_seed}:{customer_id}"
            if by_customer and customer_id
            else f"{self.split_seed}:{customer_id or ''}:{text_digest}"
            for customer_id, text_digest in zip(list_ids(table, "customer"), text_digests, strict=True)
        )
        return np.fromiter(map(compute_digest, hash_inputs), np.int64, len(table)) / 2**64 + 0.5

    def _compute_bounds(self, keys: np.ndarray) -> list[float]:
        sizes = np.array([self.test_size, self.validation_size], dtype=float)
        counts = np.where(sizes < 1, sizes * len(keys), sizes).cumsum()
        if sizes.min() < 0 or counts[-1] >= len(keys):
            raise UserInputError(
                f"A test_size of {self.test_size:g} and a validation_size of {self.validation_size:g} "
                f"do not fit {len(keys):,} reviews with some left to train on."
            )
        if self.split_by != "time" and sizes.max() < 1:
            return [float(bound) for bound in sizes.cumsum()]
        return [float(bound) for bound in np.sort(keys)[counts.astype(int)]]


def fits_length_filter(table: pa.Table) -> np.ndarray:
    """The filter of the paper's baselines. Tokens are words and punctuation marks; a summary gains a full stop."""
    summary = pc.fill_null(table["summary"], "")
    summary = pc.replace_substring_regex(summary, r"([^.!?])$", r"\1.")
    text_lengths = pc.count_substring_regex(table["text"], _TOKEN).to_numpy()
    summary_lengths = pc.count_substring_regex(summary, _TOKEN).to_numpy()
    return np.asarray((text_lengths >= 16) & (text_lengths <= 800) & (summary_lengths >= 4))
