"""A read-only copy of a store, for the commands that apply it to their data."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa

from ..data.read_options import ReadOptions
from ..data.tables import create_table, get_review
from ..reviews import Review
from .changes import ChangedExport
from .file import read_records
from .records import check_ratings, describe_records, list_erasure_columns


class StoreSnapshot:
    """The records that the store at `path` holds when this object is created."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._records = read_records(path)

    def __str__(self) -> str:
        return f"Store {self._path}: {describe_records(self._records.values())}."

    def add_alias_columns(self, options: ReadOptions) -> ReadOptions:
        """The options with which to read an export that the store is applied to."""
        return replace(options, alias_columns=list_erasure_columns(self._records.values()))

    def list_changes(
        self, export: pa.Table, columns: Mapping[str, str], rating_scale: int | None
    ) -> tuple[dict[int, Review | None], list[Review]]:
        """The new review of each changed row of `export`, or None if it is deleted; and the reviews that it lacks.

        Args:
            columns: The export's column for each field that it has.
            rating_scale: The highest valid rating, if it is known.
        """
        check_ratings(self._records.values(), rating_scale, self._path)
        changed = ChangedExport(export, columns, self._records)
        changed_rows = {
            row: review and get_review(export, row) | review for row, review in changed.list_changed_rows().items()
        }
        return changed_rows, changed.list_added_reviews()


def replace_rows(table: pa.Table, changed_rows: Mapping[int, Review | None]) -> tuple[pa.Table, np.ndarray]:
    """`table` with the changes of `list_changes`, and for each remaining row its index in `table`."""
    replacements = {row: review for row, review in changed_rows.items() if review is not None}
    source_rows = np.arange(len(table))
    source_rows[list(replacements)] = len(table) + np.arange(len(replacements))
    kept_rows = np.delete(np.arange(len(table)), list(changed_rows.keys() - replacements.keys()))
    return pa.concat_tables([table, create_table(replacements.values())]).take(source_rows[kept_rows]), kept_rows
