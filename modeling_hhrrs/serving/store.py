"""A history table whose changes are persisted in SQLite."""

import json
import os
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from pathlib import Path

import pyarrow as pa
from filelock import FileLock, Timeout

from ..data.review_table import ReviewTable, clean_for_storage
from ..data.tables import create_entries
from ..hub import has_weights
from ..reviews import Review, UserInputError, compute_copy_digest, compute_digest, compute_id_digest, get_timestamp

_APPLICATION_ID = int.from_bytes(b"HHRS")
# A rollback journal is deleted at each commit, whereas a write-ahead log would retain deleted rows. EXTRA also syncs
# the directory after that deletion, without which a power failure could roll back an acknowledged commit.
_SCHEMA = f"""
    PRAGMA journal_mode = DELETE;
    PRAGMA synchronous = EXTRA;
    PRAGMA secure_delete = ON;
    BEGIN;
    PRAGMA application_id = {_APPLICATION_ID};
    CREATE TABLE IF NOT EXISTS reviews (digest INTEGER NOT NULL UNIQUE, customer_digest INTEGER NOT NULL, review TEXT);
    CREATE TABLE IF NOT EXISTS deleted_reviews (digest INTEGER PRIMARY KEY);
    CREATE TABLE IF NOT EXISTS deleted_customers (digest INTEGER PRIMARY KEY);
    COMMIT;
"""


class StoreError(OSError):
    """SQLite could not read or write the store, for example because the disk is full."""


class ReviewStore:
    """Commits each change to a SQLite file, and then applies it to `table`. It is thread-safe.

    The file holds the added reviews, and tombstones: the digests of deleted reviews and customers. Tombstones hide rows
    of the base history only, so a review that is added after a deletion is kept.

    Args:
        path: The SQLite file. It is created where missing, and locked until `close`.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().resolve()
        self.table = ReviewTable()
        self._write_lock = threading.Lock()
        _check_outside_model_directory(self.path)
        with ExitStack() as stack, self._translate_errors():
            os.close(os.open(self.path, os.O_CREAT | os.O_RDWR, 0o600))
            try:
                stack.enter_context(FileLock(f"{self.path}.lock", blocking=False, thread_local=False))
            except Timeout:
                raise UserInputError(f"store {self.path} is in use by another server.") from None
            self._connection = sqlite3.connect(self.path, check_same_thread=False)
            stack.callback(self._connection.close)
            self._initialize_schema()
            self._resources = stack.pop_all()

    def close(self) -> None:
        with self._write_lock:
            self._resources.close()

    def load_table(self, base_history: pa.Table, rating_scale: int) -> ReviewTable:
        """Sets `table` to `base_history`, a table of clean reviews, with the stored changes applied."""
        with self._write_lock, self._translate_errors():
            self.table = ReviewTable(self._drop_deleted_rows(base_history))
            for (content,) in self._connection.execute("SELECT review FROM reviews ORDER BY rowid"):
                try:
                    self.table.add(clean_for_storage(json.loads(content), rating_scale))
                except UserInputError as error:
                    raise UserInputError(f"store {self.path} does not fit the model: {error}.") from None
        return self.table

    def add_reviews(self, reviews: Sequence[Review]) -> None:
        """Adds or replaces the results of `clean_for_storage` in one transaction."""
        with self._write_lock, self._translate_errors():
            # Resolved before the commit, so that a restart reproduces the same order.
            now = datetime.now(UTC).replace(tzinfo=None)
            reviews = [review | {"time": self._get_time(review) or now} for review in reviews]
            rows = [
                (_digest_review(review), compute_id_digest(review["customer_id"]), json.dumps(review, default=str))
                for review in reviews
            ]
            with self._connection:
                self._connection.executemany("INSERT OR REPLACE INTO reviews VALUES (?, ?, ?)", rows)
            for review in reviews:
                self.table.add(review)

    def delete_reviews(self, reviews: Sequence[Review]) -> int:
        """Deletes the results of `clean_for_storage` in one transaction, and returns how many were in the table."""
        with self._write_lock, self._translate_errors():
            reviews = [review | {"time": self._get_time(review)} for review in reviews]
            digests = [(_digest_review(review),) for review in reviews]
            with self._connection:
                self._connection.executemany("DELETE FROM reviews WHERE digest = ?", digests)
                self._connection.executemany("INSERT OR IGNORE INTO deleted_reviews VALUES (?)", digests)
            deleted_count = 0
            for review in reviews:
                if self.table.find_review(review) is not None:
                    self.table.remove(review)
                    deleted_count += 1
        return deleted_count

    def delete_customer(self, customer_id: str) -> int:
        """Erases all reviews with this clean `customer_id`, and returns how many were in the table."""
        digest = compute_id_digest(customer_id)
        with self._write_lock, self._translate_errors():
            with self._connection:
                self._connection.execute("DELETE FROM reviews WHERE customer_digest = ?", (digest,))
                self._connection.execute("INSERT OR IGNORE INTO deleted_customers VALUES (?)", (digest,))
            deleted_count = self.table.remove_customer(customer_id)
            # `secure_delete` misses the stale copies of rows that B-tree rebalancing leaves in a page's unused space.
            self._connection.execute("VACUUM")
        return deleted_count

    def _initialize_schema(self) -> None:
        (application_id,) = self._connection.execute("PRAGMA application_id").fetchone()
        if application_id != _APPLICATION_ID and self.path.stat().st_size > 0:
            raise UserInputError(f"store {self.path} is not a store that hhrrs created. Choose another path.")
        self._connection.executescript(_SCHEMA)

    def _get_time(self, review: Review) -> datetime | None:
        """The review's own time, or else that of its copy in the table."""
        return review["time"] or (self.table.find_review(review) or review)["time"]

    def _drop_deleted_rows(self, history: pa.Table) -> pa.Table:
        review_digests = {digest for (digest,) in self._connection.execute("SELECT digest FROM deleted_reviews")}
        customer_digests = {digest for (digest,) in self._connection.execute("SELECT digest FROM deleted_customers")}
        if not review_digests and not customer_digests:
            return history
        keep_mask = [
            compute_id_digest(customer_id) not in customer_digests
            and _digest_identity(customer_id, product_id, copy_digest, timestamp) not in review_digests
            for timestamp, _, copy_digest, _, customer_id, product_id in create_entries(history)
        ]
        return history.filter(pa.array(keep_mask, pa.bool_()))

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise StoreError(f"SQLite failed on store {self.path}: {error}.") from None


def _digest_review(review: Review) -> int:
    copy_digest, timestamp = compute_copy_digest(review["text"]), get_timestamp(review["time"])
    return _digest_identity(review["customer_id"], review["product_id"], copy_digest, timestamp)


def _digest_identity(customer_id: str | None, product_id: str | None, copy_digest: int, timestamp: float) -> int:
    """Equal for reviews that `ReviewTable` treats as copies. Stores hold these digests, so the format is fixed."""
    identity = [product_id, copy_digest, timestamp] if customer_id is None else [customer_id, copy_digest]
    return compute_digest(json.dumps(identity))


def _check_outside_model_directory(path: Path) -> None:
    for directory in path.parents:
        if has_weights(directory) and any(directory.glob("*config.json")):
            raise UserInputError(
                f"store {path} is inside the model directory {directory}, so an upload of the model could publish its "
                "reviews. Choose a path outside it."
            )
