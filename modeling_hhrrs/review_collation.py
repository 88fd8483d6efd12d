"""Collates tokenised reviews into the model's input tensors.

Token ids are held as bytes of `TOKEN_DTYPE`: these are compact, and a whole batch is concatenated in one call.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from .layers import IGNORE_INDEX

TOKEN_DTYPE = np.dtype(np.intc)
TOKEN_SIZE = TOKEN_DTYPE.itemsize


@dataclass(slots=True)
class HistoryEntry:
    """The tokenised fields of an earlier review. A table caches this with the review."""

    cache_key: tuple[object, ...]  # the settings of the processor that made it
    summary_ids: bytes  # empty where it has no summary
    rating: int  # 0 where unrated
    timestamp: float
    node_ids: bytes | None = None  # None until the review is first a node of a graph


class Example(NamedTuple):
    """A review with its histories, tokenised."""

    input_ids: bytes
    review_length: int  # the number of leading `input_ids` that are the review's own
    label_ids: bytes
    copied_ids: bytes  # the tokens that the summary's words can have in a review
    rating: int  # 0 where unrated
    id_digests: tuple[int, ...]
    graphs: tuple[list[HistoryEntry], ...]  # the nodes of the customer's and of the product's, oldest first
    long_histories: tuple[list[HistoryEntry], ...]  # likewise, the reviews that the biases count

    @property
    def input_length(self) -> int:
        return len(self.input_ids) // TOKEN_SIZE


def collate_reviews(examples: Sequence[Example], pad_token_id: int) -> dict[str, Tensor]:
    input_ids, mask = _pad_rows([example.input_ids for example in examples], pad_token_id)
    review_lengths = np.array([example.review_length for example in examples])
    return _convert_to_tensors(
        input_ids=input_ids,
        attention_mask=mask,
        review_mask=np.arange(mask.shape[1]) < review_lengths[:, None],
        id_digests=np.array([example.id_digests for example in examples]),
    )


def collate_labels(examples: Sequence[Example]) -> dict[str, Tensor]:
    ratings = np.array([example.rating for example in examples])
    labels, _ = _pad_rows([example.label_ids for example in examples], IGNORE_INDEX)
    return _convert_to_tensors(labels=labels, rating_labels=np.where(ratings > 0, ratings - 1, IGNORE_INDEX))


def collate_copy_mask(examples: Sequence[Example], input_ids: Tensor) -> dict[str, Tensor]:
    """Marks the `input_ids` (batch, tokens) of `examples` that are among their summaries' words."""
    copied_ids, _ = _pad_rows([example.copied_ids for example in examples], IGNORE_INDEX)
    return _convert_to_tensors(copy_mask=(input_ids.numpy()[:, None] == copied_ids[..., None]).any(1))


def collate_graphs(
    examples: Sequence[Example], history_size: int, pad_token_id: int, separate_summaries: bool
) -> dict[str, Tensor]:
    graphs = [graph for example in examples for graph in example.graphs]
    nodes = [node for graph in graphs for node in graph]
    node_counts = np.array([len(graph) for graph in graphs]).reshape(len(examples), -1, 1)
    is_node = np.arange(max(history_size, 1)) < node_counts
    texts = {"history_input_ids": _pad_nodes([node.node_ids or b"" for node in nodes], is_node, pad_token_id)}
    if separate_summaries:
        texts["node_summary_ids"] = _pad_nodes([node.summary_ids for node in nodes], is_node, pad_token_id)
    ratings, times = np.zeros(is_node.shape, np.int64), np.full(is_node.shape, np.inf)
    ratings[is_node] = [node.rating for node in nodes]
    times[is_node] = [node.timestamp for node in nodes]
    # Each history is in order already. The running maximum makes the merge of the two keep that order.
    times = np.maximum.accumulate(times, axis=-1)
    order = times.reshape(len(examples), -1).argsort(kind="stable").argsort().reshape(is_node.shape)
    return _convert_to_tensors(**texts, history_ratings=ratings, history_order=order * is_node)


def _pad_nodes(rows: Sequence[bytes], is_node: np.ndarray, pad_token_id: int) -> np.ndarray:
    """Returns the token ids (*is_node.shape, tokens), with one of `rows` at each position where `is_node` is set."""
    padded, _ = _pad_rows(rows, pad_token_id)
    token_ids = np.full((*is_node.shape, padded.shape[1]), pad_token_id)
    token_ids[is_node] = padded
    return token_ids


def collate_long_histories(examples: Sequence[Example], rating_scale: int, pad_token_id: int) -> dict[str, Tensor]:
    histories = [history for example in examples for history in example.long_histories]
    summaries = [b"".join([entry.summary_ids for entry in history]) for history in histories]
    token_ids, _ = _pad_rows(summaries, pad_token_id)
    ratings = np.array([entry.rating for history in histories for entry in history], dtype=np.int64)
    rows = np.repeat(np.arange(len(histories)), [len(history) for history in histories])
    counts = np.bincount(rows * (rating_scale + 1) + ratings, minlength=len(histories) * (rating_scale + 1))
    return _convert_to_tensors(
        history_summary_ids=token_ids.reshape(len(examples), -1, token_ids.shape[1]),
        history_rating_counts=counts.reshape(len(examples), -1, rating_scale + 1)[..., 1:],
    )


def collate_processed_rows(
    rows: Sequence[Mapping[str, object]], names: Sequence[str], pad_token_id: int
) -> dict[str, Tensor]:
    """Collates the inputs `names` of `rows` that `Dataset.map(processor)` has made, each with its own padding."""
    is_single_batch = np.ndim(cast(list[int], rows[0]["input_ids"])) == 2  # without `batched=True`
    # The inputs whose last dimension is padded.
    fill_values = {
        "input_ids": pad_token_id,
        "attention_mask": 0,
        "review_mask": 0,
        "copy_mask": 0,
        "history_input_ids": pad_token_id,
        "history_summary_ids": pad_token_id,
        "node_summary_ids": pad_token_id,
        "labels": IGNORE_INDEX,
    }
    arrays = {}
    for name in names:
        values = [np.asarray(row[name])[0] if is_single_batch else np.asarray(row[name]) for row in rows]
        if (fill_value := fill_values.get(name)) is None:
            arrays[name] = np.stack(values)
            continue
        padded = np.full((len(rows), *values[0].shape[:-1], max(value.shape[-1] for value in values)), fill_value)
        for target, value in zip(padded, values, strict=True):
            target[..., : value.shape[-1]] = value
        if name.endswith("_mask"):
            width = arrays["input_ids"].shape[-1]
        else:
            width = np.nonzero(padded != fill_value)[-1].max(initial=0) + 1
        arrays[name] = padded[..., :width]
    return _convert_to_tensors(**arrays)


def _pad_rows(rows: Sequence[bytes], fill_value: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the token ids (rows, at least one column), and the mask of those that are not padding."""
    lengths = np.fromiter(map(len, rows), np.int64, len(rows)) // TOKEN_SIZE
    mask = np.arange(lengths.max(initial=1)) < lengths[:, None]
    padded = np.full(mask.shape, fill_value, np.int64)
    padded[mask] = np.frombuffer(b"".join(rows), TOKEN_DTYPE)
    return padded, mask


def _convert_to_tensors(**arrays: np.ndarray) -> dict[str, Tensor]:
    return {name: torch.from_numpy(np.ascontiguousarray(values, np.int64)) for name, values in arrays.items()}
