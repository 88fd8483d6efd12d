"""The older reviews of `hhrrs train --history`: those that may serve as history."""

import numpy as np
import pyarrow as pa

from ..data.near_copies import label_near_copies
from ..data.preparation import PreparedData
from ..data.trained_texts import compute_review_digests, get_trained_mask


def select_history_reviews(history: PreparedData, data: PreparedData) -> pa.Table:
    """The training split of `history`, without the copies and near copies of the reviews that `data` holds out.

    `history` must be split by the rule of `data`, so that it adds no review that evaluation would score.
    """
    reviews = history.splits["train"]
    held_out = pa.concat_tables([data.splits["validation"], data.splits["test"]])
    held_out_labels, labels = np.split(label_near_copies(pa.concat_tables([held_out, reviews])), [len(held_out)])
    # The digests also match a copy whose ids were exported differently.
    is_copy = np.isin(labels, held_out_labels) | get_trained_mask(reviews, compute_review_digests(held_out).ravel())
    return reviews.filter(~is_copy)
