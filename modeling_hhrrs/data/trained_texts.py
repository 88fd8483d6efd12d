"""Digests of the reviews that a model was trained on, by which evaluation recognises them in any other export."""

import io
from collections.abc import Mapping
from functools import cache

import numpy as np
import pyarrow as pa

from ..review_copies import compute_copy_digest
from ..reviews import UserInputError, compute_digest
from .near_copies import get_short_text_mask
from .tables import get_timestamps, list_ids

# A key of the model's `private_files`. A change to `compute_review_digests` needs a new name.
FILE_NAME = "_trained_texts.npy"


def compute_review_digests(reviews: pa.Table) -> np.ndarray:
    """(rows, 2): two rows are the same review if they share a digest.

    The first digest is of the text and the case-folded customer_id or, without one, the time. The second does not
    depend on the ids: it is of the text alone or, for a short text, of the text, summary, rating and time.
    """
    copy_digests, timestamps = reviews["copy_digest"].to_numpy(), get_timestamps(reviews)
    digest_author = cache(lambda author: compute_digest(str(author).casefold()))
    authors = (customer_id or time for customer_id, time in zip(list_ids(reviews, "customer"), timestamps, strict=True))
    author_digests = np.fromiter(map(digest_author, authors), np.int64, len(reviews))

    is_short = get_short_text_mask(reviews)
    summaries, ratings = reviews.select(["summary", "rating"]).filter(is_short).to_pydict().values()
    context_digests = np.zeros(len(reviews), np.int64)
    context_digests[is_short] = [
        compute_digest(f"{compute_copy_digest(summary or '')}:{rating}:{time}")
        for summary, rating, time in zip(summaries, ratings, timestamps[is_short].tolist(), strict=True)
    ]
    return np.column_stack([copy_digests ^ author_digests, copy_digests ^ context_digests])


def read_trained_digests(private_files: Mapping[str, bytes]) -> np.ndarray | None:
    """None for a model without the file: one from the Hub, from another trainer or from release 0.2."""
    if FILE_NAME not in private_files:
        return None
    try:
        return np.asarray(np.load(io.BytesIO(private_files[FILE_NAME])))
    except (ValueError, EOFError) as error:
        raise UserInputError(f"The model's {FILE_NAME} is truncated or corrupt ({error}).") from None


def add_trained_digests(private_files: Mapping[str, bytes], reviews: pa.Table) -> dict[str, bytes]:
    """A copy of `private_files` that records `reviews` in addition to those of any earlier training."""
    digests = compute_review_digests(reviews).ravel()
    if (earlier_digests := read_trained_digests(private_files)) is not None:
        digests = np.concatenate([earlier_digests, digests])
    content = io.BytesIO()
    np.save(content, np.unique(digests))
    return {**private_files, FILE_NAME: content.getvalue()}


def get_trained_mask(reviews: pa.Table, trained_digests: np.ndarray) -> np.ndarray:
    """(rows,): whether each review is among those of `trained_digests`."""
    return np.asarray(np.isin(compute_review_digests(reviews), trained_digests).any(axis=1))
