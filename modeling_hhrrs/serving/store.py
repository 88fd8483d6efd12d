"""A history table whose changes are persisted in a store."""

import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import pyarrow as pa
from filelock import FileLock, Timeout

from ..checkpoint_files import has_weights
from ..data.review_table import ReviewTable
from ..data.tables import create_table
from ..reviews import FIELDS, Review, UserInputError
from ..store.changes import ChangedExport
from ..store.file import StoreFile, create_store_file
from ..store.records import Record, ReviewChange, check_ratings, describe_records, list_erasure_columns
from .batcher import map_reviews


class ReviewStore:
    """Commits each change to a store, and then applies it to `table`. It is thread-safe.

    Args:
        path: The store's file. It is created where missing, and locked until `close`.

    Attributes:
        alias_columns: The value of `ReadOptions.alias_columns` with which to read the export.
        description: Whether the store is new, and what it held when it was opened.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().resolve()
        self._write_lock = threading.Lock()
        _check_outside_model_directory(self.path)
        if not self.path.parent.is_dir():
            raise UserInputError(f"store {self.path} is in a directory that does not exist.")
        with ExitStack() as stack:
            try:
                stack.enter_context(FileLock(f"{self.path}.lock", blocking=False, thread_local=False))
            except Timeout:
                raise UserInputError(f"store {self.path} is in use by another server.") from None
            if is_new := not self.path.exists():
                create_store_file(self.path)
            self._file = stack.enter_context(closing(StoreFile(self.path)))
            self._records = self._file.read_records()
            self._file.prepare_for_writing(self._records)
            self._resources = stack.pop_all()
        self.alias_columns = list_erasure_columns(self._records.values())
        self.description = "new and empty" if is_new else describe_records(self._records.values())
        self.table = ReviewTable()
        self._changed = ChangedExport(create_table([]), {}, {})
        self._table_rows: dict[int, int] = {}  # of the posted reviews, by the key of their record

    def close(self) -> None:
        with self._write_lock:
            self._resources.close()

    def load_table(self, export: pa.Table, rating_scale: int, columns: Mapping[str, str] | None = None) -> ReviewTable:
        """Sets `table` to `export`, a table of clean reviews, with the store applied. Call it once, before any change.

        Args:
            columns: The export's column for each field that it has. By default, each field is its own column.
        """
        check_ratings(self._records.values(), rating_scale, self.path)
        with self._write_lock:
            columns = {name: name for name in FIELDS} if columns is None else columns
            self._changed = ChangedExport(export, columns, self._records)
            records = self._changed.records
            changed_keys = [key for key in {*records, *self._records} if records.get(key) != self._records.get(key)]
            self._file.write_records({key: records.get(key) for key in changed_keys})
            self._file.remove_deleted_bytes()  # also those that a crash left between a commit and this call
            self._records = records
            self.table = ReviewTable(export)
            self.table.delete_rows(self._changed.list_changed_rows())
            self._update_table(records)
        return self.table

    def add_reviews(self, reviews: Sequence[Review]) -> list[str]:
        """Adds or replaces the results of `clean_for_storage` in one transaction, and returns their ids."""
        with self._open_transaction():
            return map_reviews(self._changed.post_review, reviews)

    def delete_reviews(self, reviews: Sequence[Review]) -> int:
        """Deletes the results of `clean_query` in one transaction, and returns how many reviews were present."""
        with self._open_transaction(is_deletion=True):
            return sum(map_reviews(self._changed.delete_review, reviews))

    def delete_customer(self, customer_id: str) -> int:
        """Erases all reviews with this clean `customer_id`, and returns how many were present."""
        with self._open_transaction(is_deletion=True):
            return self._changed.erase_customer(customer_id)

    @contextmanager
    def _open_transaction(self, is_deletion: bool = False) -> Iterator[None]:
        """A deletion always rewrites the file, since it may repeat one whose rewrite failed."""
        with self._write_lock:
            with self._changed.open_transaction() as earlier_records:
                yield
                records = {key: self._changed.records.get(key) for key in earlier_records}
                self._file.write_records(records)
            self._update_table(records)
            if is_deletion or any(_loses_text(earlier_records[key], records[key]) for key in records):
                self._file.remove_deleted_bytes()

    def _update_table(self, keys: Collection[int]) -> None:
        for key in keys:
            self.table.delete_rows(self._changed.owned_rows.get(key, ()))
            if key in self._table_rows:
                self.table.delete_rows([self._table_rows.pop(key)])
            if (review := self._changed.get_review(key)) and review["text"]:
                self._table_rows[key] = self.table.insert_row(review)


def _loses_text(earlier: Record | None, later: Record | None) -> bool:
    """Whether `earlier` holds a text or a summary that `later`, which replaces it, does not."""
    if not isinstance(earlier, ReviewChange) or earlier.review is None:
        return False
    if not isinstance(later, ReviewChange) or later.review is None:
        return True
    is_summary_kept = earlier.review["summary"] in (None, later.review["summary"])
    return earlier.review["text"] != later.review["text"] or not is_summary_kept


def _check_outside_model_directory(path: Path) -> None:
    for directory in path.parents:
        if has_weights(directory) and any(directory.glob("*config.json")):
            raise UserInputError(
                f"store {path} is inside the model directory {directory}, so an upload of the model could publish its "
                "reviews. Choose a path outside it."
            )
