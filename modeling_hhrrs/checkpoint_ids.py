"""A model's known ids, and the private files that keep the customers' ids out of its weights."""

import io
import secrets
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from .checkpoint_files import CUSTOMER_IDS_NAME, read_private_files, write_private_files
from .checkpoint_source import CheckpointSource
from .configuration_hhrrs import HHRRSConfig
from .id_embeddings import WITHHELD_DIGEST, IdTable
from .review_cleaning import clean_id
from .reviews import UserInputError, compute_id_digest


class IdMixin(PreTrainedModel):
    """A model with id tables and private files."""

    config: HHRRSConfig
    # File name (`_*.npy`) to content. The files are saved beside the weights and never uploaded.
    private_files: Mapping[str, bytes] = {}

    def add_ids(self, reviews: Iterable[Mapping[str, object]], min_count: int = 2) -> None:
        """Adds an embedding for each new customer and product with at least `min_count` of `reviews`.

        Call it before the optimiser is created. `HHRRSTrainer` does so itself. A PEFT adapter gets new products only:
        PEFT saves and loads nothing but weights, which hold no customer ids.
        """
        counts: dict[str, Counter[str | None]] = {entity_type: Counter() for entity_type in self.config.entity_types}
        for review in reviews:
            for entity_type, counter in counts.items():
                counter[clean_id(review.get(f"{entity_type}_id"), entity_type)] += 1
        if len(self._get_customer_tables()) > 1:
            counts["customer"].clear()
        customer_count = self.config.num_customers
        for entity_type, table in self.get_id_tables():
            frequent_ids = [key for key, count in counts[entity_type].items() if key and count >= min_count]
            table.add(torch.tensor([compute_id_digest(key) for key in frequent_ids], dtype=torch.long))
            setattr(self.config, f"num_{entity_type}s", len(table.digests))
        if self.config.num_customers > customer_count:  # a checksum instead of the key would let anyone test for ids
            self.config.customer_id_keys = [*(self.config.customer_id_keys or ()), secrets.randbits(48)]

    def get_id_tables(self) -> list[tuple[str, IdTable]]:
        """Returns each entity type's table, and after it any copy that PEFT has made."""
        return [
            (name.rpartition(".")[2], module) for name, module in self.named_modules() if isinstance(module, IdTable)
        ]

    def _get_customer_tables(self) -> list[IdTable]:
        return [table for entity_type, table in self.get_id_tables() if entity_type == "customer"]

    def save_private_files(self, directory: Path) -> None:
        """Writes `private_files`, and the customer digests that the weights withhold, into `directory`."""
        files = dict(self.private_files)
        if tables := self._get_customer_tables():
            row_digests = max(tables, key=lambda table: len(table.digests)).get_row_digests().cpu()
            if (row_digests != WITHHELD_DIGEST).any():
                buffer = io.BytesIO()
                np.save(buffer, row_digests.numpy())
                np.save(buffer, (self.config.customer_id_keys or [0])[-1])
                files[CUSTOMER_IDS_NAME] = buffer.getvalue()
        write_private_files(directory, files)

    def load_private_files(self, directory: Path) -> None:
        """Loads the private files of `directory`, after its weights were loaded with `load_state_dict`."""
        files = read_private_files(directory)
        replace_customer_ids(self._get_customer_tables(), pop_customer_ids(files, str(directory)))
        self.private_files = dict(self.private_files) | files

    def _restore_private_files(self, source: CheckpointSource) -> None:
        """Loads the private files of `source`, whose weights `from_pretrained` has loaded."""
        files = source.read_private_files()
        if (customer_ids := pop_customer_ids(files, source.name)) is not None:
            id_count, expected_count = len(customer_ids.row_digests), self.config.num_customers
            # A Hub repository can have the shorter file of an earlier push, since the stock trainer uploads none.
            is_earlier_push = id_count < expected_count and not Path(source.name).is_dir()
            has_valid_count = id_count == expected_count or is_earlier_push
            if customer_ids.key not in (self.config.customer_id_keys or ()) or not has_valid_count:
                raise UserInputError(
                    f"{CUSTOMER_IDS_NAME} of {source.name} was saved with another model. Restore this model's own "
                    "file, or delete it to treat every customer as unknown."
                )
            for table in self._get_customer_tables():
                table.restore_digests(customer_ids.row_digests)
        self.private_files = files | dict(self.private_files)  # an adapter's are already loaded


class CustomerIds(NamedTuple):
    """The customer ids file: two arrays in NumPy's format, or before format version 6 the first alone."""

    row_digests: Tensor
    key: int  # one of `config.customer_id_keys`


def pop_customer_ids(private_files: dict[str, bytes], source: str) -> CustomerIds | None:
    """Removes the customer ids file from the `private_files` of the checkpoint `source`, and parses it."""
    if (content := private_files.pop(CUSTOMER_IDS_NAME, None)) is None:
        return None
    stream = io.BytesIO(content)
    try:
        row_digests = torch.from_numpy(np.load(stream, allow_pickle=False))
        key = int(np.load(stream, allow_pickle=False)) if stream.tell() < len(content) else 0
    except (ValueError, EOFError) as error:
        raise UserInputError(f"{CUSTOMER_IDS_NAME} of {source} is truncated or damaged ({error}).") from None
    return CustomerIds(row_digests, key)


def replace_customer_ids(tables: list[IdTable], customer_ids: CustomerIds | None) -> None:
    """Replaces the digests of `tables` with `customer_ids`, unless that is None."""
    if customer_ids is not None:
        for table in tables:
            table.clear_digests()
            table.restore_digests(customer_ids.row_digests)
