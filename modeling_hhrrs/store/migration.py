"""Converts store format 1, which hhrrs 0.4 and 0.5 wrote, to records."""

import json
import sqlite3
import time
from collections.abc import Collection, Iterator

import numpy as np
import pyarrow as pa

from ..data.identity import create_identity, create_review_id
from ..data.tables import iterate_entries
from ..history_timelines import get_timestamp
from ..review_cleaning import clean_time
from ..review_copies import compute_copy_digest
from ..reviews import Review, compute_digest, compute_id_digest
from .records import DigestDeletion, Erasure, Record, ReviewChange

FORMAT_1_TABLES = ("reviews", "deleted_reviews", "deleted_customers")


def read_format_1(connection: sqlite3.Connection) -> Iterator[Record]:
    """Yields the store's records. Raises `ValueError`, `KeyError` or `TypeError` for a damaged review."""
    now = time.time()
    for (digest,) in connection.execute("SELECT digest FROM deleted_customers"):
        yield Erasure(digest, now)
    for (digest,) in connection.execute("SELECT digest FROM deleted_reviews"):
        yield DigestDeletion(digest)
    for digest, customer_digest, content in connection.execute("SELECT * FROM reviews ORDER BY rowid"):
        review: Review = json.loads(content)
        review["time"] = clean_time(review["time"])
        timestamp = get_timestamp(review["time"])
        identity = (review["customer_id"], review["product_id"], compute_copy_digest(review["text"]), timestamp)
        if (digest, customer_digest) != (_digest_identity(*identity), compute_id_digest(review["customer_id"])):
            raise ValueError("a review does not match its digests")
        if timestamp % 1:  # the server's clock, which stood in for a missing time
            review["time"] = None
        review["review_id"] = create_review_id()
        # An erasure deleted the reviews that were posted before it, so this one is later than every erasure.
        yield ReviewChange(review, (create_identity(review),), timestamp, now + 1e-3, superseded_versions=None)


def find_deleted_rows(table: pa.Table, digests: Collection[int]) -> Iterator[tuple[int, int]]:
    """Yields each row that a `DigestDeletion` with one of `digests` deleted, with that digest."""
    entries = iterate_entries(table, np.arange(len(table)))
    for entry, shared_name in zip(entries, table["shared_name"].to_pylist(), strict=True):
        timestamp, _, copy_digest, row, customer_id, product_id, _ = entry
        # The export at that time may have been read with the name as an id, or without.
        for name in {customer_id, shared_name or customer_id}:
            if (digest := _digest_identity(name, product_id, copy_digest, timestamp)) in digests:
                yield row, digest


def _digest_identity(customer_id: str | None, product_id: str | None, copy_digest: int, timestamp: float) -> int:
    identity = [product_id, copy_digest, timestamp] if customer_id is None else [customer_id, copy_digest]
    return compute_digest(json.dumps(identity))
