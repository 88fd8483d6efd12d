"""Selects the reviews that are scored, and the reviews that their histories come from."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from ..data.near_copies import label_near_copies
from ..data.preparation import PreparedData, drop_near_copies
from ..data.splits import Split
from ..data.trained_texts import compute_review_digests, get_trained_mask
from ..reviews import UserInputError


@dataclass
class Selection:
    """The reviews to score."""

    split: str
    reviews: pa.Table
    history: pa.Table
    left_out: dict[str, int]  # by reason, the rows of the split that are not scored


def select_reviews(prepared: PreparedData, split: str | None, trained_digests: np.ndarray | None = None) -> Selection:
    """The rows of `split`, by default "test". Unless it is "train", rows that a model was trained on are left out.

    Args:
        prepared: Data that still contain their near copies.
        split: "train", "validation", "test" or "all". Data without splits are always scored as "all".
        trained_digests: The digests of the model's training reviews, where they are known.
    """
    is_split = prepared.rule is not None or prepared.has_own_splits
    if not is_split and split in ("train", "validation"):
        raise UserInputError(
            f"--split {split} is not available: the data have no splits, and the model has no split rule."
        )
    split = (split or "test") if is_split else "all"
    all_reviews = pa.concat_tables(prepared.splits.values())
    candidates = all_reviews if split == "all" else prepared.splits[split]
    if not len(candidates):
        raise UserInputError(f"The {split} split is empty. To score the reviews of every split, pass --split all.")

    reviews = candidates if split in ("all", "train") else drop_near_copies(prepared).splits[split]
    left_out = {"near_copy": len(candidates) - len(reviews), "trained": 0}
    if trained_digests is not None and split != "train":
        is_trained = get_trained_mask(reviews, _find_trained_digests(all_reviews, trained_digests))
        left_out["trained"] = int(is_trained.sum())
        reviews = reviews.filter(~is_trained)
    if not len(reviews):
        raise UserInputError(
            f"All {len(candidates):,} reviews of the split {split!r} are training reviews or near copies of them, so "
            "there is nothing to score. To score training reviews, pass --split train."
        )
    return Selection(split, reviews, prepared.splits["train"], left_out)


def infer_trained_digests(prepared: PreparedData, rule: Split) -> np.ndarray:
    """For a model that has no digests: those of the reviews that its stored `rule` assigns to training."""
    all_reviews = pa.concat_tables(prepared.splits.values())
    split_indices, _ = rule.apply(all_reviews, np.ones(len(all_reviews), dtype=bool))
    return compute_review_digests(all_reviews.filter(split_indices == 0))[:, 0]


def add_unrecorded_digests(
    trained_digests: np.ndarray | None, prepared: PreparedData, history: pa.Table | None
) -> np.ndarray:
    """For a model that another trainer has trained: adds `history`, and the training split of data that come split."""
    tables = [] if history is None else [history]
    if prepared.has_own_splits and len(prepared.splits["train"]):
        tables.append(prepared.splits["train"])
    if not tables:
        raise UserInputError(
            "This model was trained without HHRRSTrainer, so it has no record of its training reviews, which must not "
            "be scored. Pass them as --history, or pass data that have their own train split."
        )
    digests = compute_review_digests(pa.concat_tables(tables)).ravel()
    return digests if trained_digests is None else np.concatenate([trained_digests, digests])


def _find_trained_digests(reviews: pa.Table, trained_digests: np.ndarray) -> np.ndarray:
    """The digests of those `reviews` that were trained on, and of their re-posts, whose texts have other digests."""
    labels = label_near_copies(reviews)
    is_trained = np.isin(labels, labels[get_trained_mask(reviews, trained_digests)])
    return compute_review_digests(reviews.filter(is_trained))[:, 0]
