"""Token layouts that spend no matrix multiplication on padding, and the bucket sizes that make shapes repeat.

Where `can_read_values` holds, shapes depend on tensor values. Elsewhere they follow from the input shapes, and from the
capacities that `plan_packing` has computed on the host.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .configuration_hhrrs import HHRRSConfig
from .layers import IGNORE_INDEX, select_entity_types

ModelInputs = dict[str, Tensor | int]
# The inputs that `plan_packing` adds, which only the backbone reads.
PACKING_INPUTS = ("history_sources", "history_capacity", "target_capacity")

# Above this fraction of non-padding tokens, gathering them costs more than it saves.
_MAX_PACKED_FRACTION = 0.97
# A further pass through the encoder costs about as much as attention over this many padding tokens.
_PASS_COST = 1024
# A row starts a new length group only where it is shorter than this fraction of the current group's width.
_NEW_GROUP_FRACTION = 0.7


class TokenLayout(NamedTuple):
    """Converts between padded tensors (rows, width, ...) and packed ones (tokens, ...).

    `indices` are the packed tokens' positions in the flattened padded tensor, or None where all positions are kept.
    """

    row_count: int
    width: int
    indices: Tensor | None = None

    def pack(self, padded: Tensor) -> Tensor:
        flat = padded.flatten(0, 1)
        return flat if self.indices is None else flat.index_select(0, self.indices)

    def unpack(self, packed: Tensor) -> Tensor:
        """Returns the padded tensor, with zeros at the positions that were left out."""
        if self.indices is not None:
            padded = packed.new_zeros(self.row_count * self.width, *packed.shape[1:])
            packed = padded.index_copy_(0, self.indices, packed)
        return packed.unflatten(0, (self.row_count, self.width))

    def get_coordinates(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Returns each packed token's row and column."""
        flat = torch.arange(self.row_count * self.width, device=device) if self.indices is None else self.indices
        return flat // self.width, flat % self.width


def can_read_values(tensor: Tensor) -> bool:
    """Returns whether a shape may depend on the values of `tensor` at no cost."""
    return tensor.is_cpu and not torch.compiler.is_compiling()


def create_layout(mask: Tensor, capacity: int | None = None) -> TokenLayout:
    """Creates a layout of at least the tokens where `mask` (rows, width) is set. `capacity` bounds their number."""
    indices = None
    if capacity is not None:
        indices = (~mask).flatten().to(torch.uint8).argsort(stable=True)[:capacity]
    elif can_read_values(mask) and mask.sum() < _MAX_PACKED_FRACTION * mask.numel():
        indices = mask.flatten().nonzero()[:, 0]
    return TokenLayout(mask.shape[0], mask.shape[1], indices)


def build_text_mask(config: HHRRSConfig, token_ids: Tensor) -> Tensor:
    """Builds the mask of `token_ids` (texts, tokens) without padding. An empty text keeps one token to attend to."""
    return (token_ids != config.pad_token_id) | (torch.arange(token_ids.shape[1], device=token_ids.device) == 0)


def get_target_mask(labels: Tensor) -> Tensor:
    """Returns the positions that the loss depends on: the first, and all up to the last of each row's `labels`."""
    remaining_labels = (labels != IGNORE_INDEX).flip(-1).cumsum(-1).flip(-1)
    return (remaining_labels > 0) | (torch.arange(labels.shape[-1], device=labels.device) == 0)


def map_length_groups(function: Callable[[Tensor, int], Tensor], mask: Tensor) -> Tensor:
    """Applies `function` to groups of rows of similar length, since attention runs on the padded layout.

    Args:
        function: Takes a group's row indices and its width, and returns a row for each index.
        mask: (rows, width), set for the tokens that are not padding.

    Returns:
        The rows of all groups, in the order of `mask`.
    """
    lengths, order = (mask.shape[1] - mask.long().flip(-1).argmax(-1)).sort(descending=True, stable=True)
    sorted_lengths, starts = lengths.tolist(), [0]
    for index, length in enumerate(sorted_lengths):
        width = sorted_lengths[starts[-1]]
        if length < _NEW_GROUP_FRACTION * width and (width - length) * (len(sorted_lengths) - index) > _PASS_COST:
            starts.append(index)
    groups = zip(order.tensor_split(starts[1:]), starts, strict=True)
    outputs = [function(rows, sorted_lengths[start]) for rows, start in groups]
    return torch.cat(outputs).index_select(0, order.argsort())


def find_first_copies(texts: Tensor) -> Tensor:
    """Finds the index of the first equal row for each row of `texts` (rows, tokens), which is on a CPU."""
    first_indices: dict[bytes, int] = {}
    return torch.tensor([first_indices.setdefault(row.tobytes(), index) for index, row in enumerate(texts.numpy())])


def round_to_bucket(size: int, minimum: int, steps_per_doubling: int = 1) -> int:
    """Rounds `size` up to a multiple of `minimum`, with at most `steps_per_doubling` sizes for each power of two."""
    step = max(minimum, 2 ** (size - 1).bit_length() // (2 * steps_per_doubling))
    return max(-(-size // step), 1) * step


class _BucketRule(NamedTuple):
    """How `pad_to_buckets` pads a tensor. `minimum` and `steps_per_doubling` are those of `round_to_bucket`."""

    dim: int
    fill_value: int
    minimum: int
    steps_per_doubling: int = 1
    has_position_embeddings: bool = True


def pad_to_buckets(tensors: Mapping[str, Tensor | int], config: HHRRSConfig) -> ModelInputs:
    """Pads each token dimension of `tensors`, the model's inputs or the encoder's outputs, to one of a few sizes."""
    token_rule = _BucketRule(dim=1, fill_value=config.pad_token_id, minimum=16, steps_per_doubling=4)
    zero_rule = token_rule._replace(fill_value=0)
    summary_rule = _BucketRule(dim=2, fill_value=config.pad_token_id, minimum=256, has_position_embeddings=False)
    rules = {
        "input_ids": token_rule,
        "attention_mask": zero_rule,
        "review_mask": zero_rule,
        "copy_mask": zero_rule,
        "memory_mask": zero_rule,
        "last_hidden_state": zero_rule,
        "history_summary_ids": summary_rule,
        "summaries": summary_rule,
        "history_input_ids": _BucketRule(dim=3, fill_value=config.pad_token_id, minimum=32),
        "node_summary_ids": _BucketRule(dim=3, fill_value=config.pad_token_id, minimum=32),
        "labels": _BucketRule(dim=1, fill_value=IGNORE_INDEX, minimum=32),
    }
    padded = dict(tensors)
    for name in rules.keys() & tensors.keys():
        tensor, rule = tensors[name], rules[name]
        assert isinstance(tensor, Tensor)
        width = round_to_bucket(tensor.shape[rule.dim], rule.minimum, rule.steps_per_doubling)
        if rule.has_position_embeddings:
            width = min(width, config.max_position_embeddings)
        if width > tensor.shape[rule.dim]:
            amounts = (0, 0) * (tensor.ndim - 1 - rule.dim) + (0, width - tensor.shape[rule.dim])
            padded[name] = nn.functional.pad(tensor, amounts, value=rule.fill_value)
    return padded


def plan_packing(inputs: Mapping[str, Tensor], config: HHRRSConfig) -> ModelInputs:
    """Gives a batch of the processor, on a CPU, the static shapes that suit an accelerator.

    It is padded to bucket sizes, and gains the inputs by which the model leaves padding and repeated history texts out
    without reading a value on the host: `target_capacity`, `history_capacity` and `history_sources`.
    """
    planned = pad_to_buckets(inputs, config)
    if "labels" in inputs:
        planned["target_capacity"] = round_to_bucket(int(get_target_mask(inputs["labels"]).sum()), 256, 2)
    if config.entity_types and config.history_encoder_layers:
        history = select_entity_types(config, inputs["history_input_ids"])
        texts = history.flatten(0, 2)
        sources = find_first_copies(texts)
        lengths = (texts[sources.unique()] != config.pad_token_id).sum(-1).clamp(min=1)
        planned["history_capacity"] = round_to_bucket(int(lengths.sum()), 512, 2)
        planned["history_sources"] = sources.view(history.shape[:-1])
    return planned
