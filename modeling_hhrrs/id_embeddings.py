"""The embeddings of customers and products, which are looked up by the digests of their ids."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import initialization as init

from .configuration_hhrrs import HHRRSConfig
from .layers import NewLayer

# In an `IdTable`, the digest of a row whose id is withheld. No lookup reaches such a row.
WITHHELD_DIGEST = -1


class IdTable(NewLayer):
    """An embedding for each known id digest. Row 0 serves every other id.

    Args:
        is_private: Whether the state dict withholds the digests, since a guessed id can be tested against them. No
            library can then write them into a weights file; the model saves them in a private file.
    """

    digests: Tensor  # (ids,), sorted
    rows: Tensor  # (ids,), each digest's row

    def __init__(self, num_ids: int, size: int, is_private: bool) -> None:
        super().__init__()
        self.is_private = is_private
        self.weight = nn.Parameter(torch.zeros(num_ids + 1, size))
        self.register_buffer("digests", torch.zeros(num_ids, dtype=torch.long))
        self.register_buffer("rows", torch.zeros(num_ids, dtype=torch.long))

    def reset_parameters(self) -> None:
        for tensor in (self.weight, self.digests, self.rows):
            init.zeros_(tensor)

    def lookup(self, digests: Tensor) -> Tensor:
        """Returns the row index of each of `digests`, or 0 for an unknown one."""
        if not len(self.digests):
            return torch.zeros_like(digests)
        position = torch.searchsorted(self.digests, digests.contiguous()).clamp(max=len(self.digests) - 1)
        return self.rows[position] * (self.digests[position] == digests)

    def forward(self, digests: Tensor) -> Tensor:
        return nn.functional.embedding(self.lookup(digests), self.weight)

    def add(self, digests: Tensor) -> None:
        """Appends a row for each new digest. It starts as the unknown row, so no prediction changes."""
        digests = digests.to(self.digests.device).unique()
        new_digests = digests[self.lookup(digests) == 0]
        new_rows = torch.arange(len(new_digests), device=digests.device) + len(self.weight)
        self.digests, order = torch.cat([self.digests, new_digests]).sort()
        self.rows = torch.cat([self.rows, new_rows])[order]
        self._set_weight(torch.cat([self.weight.data, self.weight.data[:1].expand(len(new_digests), -1)]))

    def get_row_digests(self) -> Tensor:
        """Returns the digest of each row after row 0: (ids,)."""
        row_digests = self.digests.new_full((len(self.digests) + 1,), WITHHELD_DIGEST)
        row_digests[self.rows] = self.digests
        return row_digests[1:]

    def clear_digests(self) -> None:
        self.digests, self.rows = torch.full_like(self.digests, WITHHELD_DIGEST), torch.zeros_like(self.rows)

    def restore_digests(self, row_digests: Tensor) -> None:
        """Gives each withheld row its entry of `row_digests`. Rows are only ever appended, so a prefix is valid."""
        merged = self.get_row_digests()
        count = min(len(merged), len(row_digests))
        is_withheld = merged[:count] == WITHHELD_DIGEST
        merged[:count] = torch.where(is_withheld, row_digests[:count].to(merged.device), merged[:count])
        self.digests, order = merged.sort()
        self.rows = torch.where(self.digests == WITHHELD_DIGEST, 0, order + 1)

    def _resize(self, id_count: int) -> None:
        """Reallocates the table to load `id_count` ids. An adapter can have more ids than its base model, or fewer."""
        if id_count != len(self.digests):
            self.digests = self.digests.new_full((id_count,), WITHHELD_DIGEST)
            self.rows = self.rows.new_zeros(id_count)
            self._set_weight(self.weight.data.new_zeros(id_count + 1, self.weight.shape[1]))

    def _set_weight(self, weight: Tensor) -> None:
        if weight.shape != self.weight.shape:
            self.weight = nn.Parameter(weight, requires_grad=self.weight.requires_grad)

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # `keep_vars` asks for the module's own tensors, to trace or to inspect it.
        if self.is_private and not keep_vars:
            destination[f"{prefix}digests"] = torch.full_like(self.digests, WITHHELD_DIGEST)
            destination[f"{prefix}rows"] = torch.zeros_like(self.rows)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        row_digests = self.get_row_digests()
        if (digests := state_dict.get(f"{prefix}digests")) is not None:
            self._resize(len(digests))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        if not row_digests.is_meta:
            self.restore_digests(row_digests)


def create_id_tables(config: HHRRSConfig) -> nn.ModuleDict:
    """Creates an `IdTable` for each of `config.embedded_entity_types`."""
    id_counts = {"customer": config.num_customers, "product": config.num_products}
    tables = nn.ModuleDict()
    for name in config.embedded_entity_types:
        tables[name] = IdTable(id_counts[name], config.embedding_size, is_private=name == "customer")
    return tables
