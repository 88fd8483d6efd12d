"""Matches a store's records to the rows of an export, and turns requests into new records."""

import json
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from typing import NamedTuple, cast

import numpy as np
import pyarrow as pa

from ..data.identity import (
    Identity,
    compute_customer_key,
    create_identity,
    create_review_id,
    inherit_fields,
    is_uncertain_match,
    narrow_matches,
    select_deleted,
    select_replaced,
)
from ..data.identity_index import IdentityIndex, TableIndex
from ..data.near_copies import find_original_rows
from ..data.tables import get_review, get_timestamps
from ..history_timelines import UNDATED
from ..reviews import EPOCH, Review, compute_digest
from .migration import find_deleted_rows
from .records import DigestDeletion, Erasure, Record, ReviewChange

_CONTENT_FIELDS = ("text", "summary", "rating", "product_id")


class _Match(NamedTuple):
    """A review that a request names: the key of its record or, if it has none yet, its row of the export."""

    key: int | None = None
    row: int | None = None


class ChangedExport:
    """The reviews of an export with a store's records applied. It is not thread-safe.

    A record owns the rows that are its review, and stands in for them. Of a row and its copies, only the original is
    ever matched or owned.

    Args:
        export: A table of clean reviews.
        columns: The export's column for each field that it has.
        records: The store's records, by key.

    Attributes:
        records: The records, in which a posted review has the content that a newer export gives it.
        owned_rows: The rows of each record, by its key.
    """

    def __init__(self, export: pa.Table, columns: Mapping[str, str], records: Mapping[int, Record]) -> None:
        self.export = export
        self.records: dict[int, Record] = {}
        self.owned_rows: dict[int, tuple[int, ...]] = {}
        self._columns = columns
        self._original_rows = find_original_rows(export)
        self._row_index = TableIndex(export, self._original_rows == np.arange(len(export)))
        self._record_index: IdentityIndex[int] = IdentityIndex()
        self._owner_keys: dict[int, int] = {}  # by row
        self._next_key = max(records, default=0) + 1
        self._earlier_records: dict[int, Record | None] = {}
        self._earlier_rows: dict[int, tuple[int, ...]] = {}
        for key, record in records.items():
            self._set_record(key, record)

        self._erasure_timestamps = self._find_erased_rows()
        self._hidden_mask = self._erasure_timestamps > UNDATED
        changes = {key: record for key, record in records.items() if isinstance(record, ReviewChange)}
        self._assign_rows(changes)
        for key, change in changes.items():
            self._merge_export_version(key, change)
        self._convert_digest_deletions()

    # The result

    def get_review(self, key: int) -> Review | None:
        """The review of a record, with a time, or None if the record is not a posted review."""
        change = self.records.get(key)
        if not isinstance(change, ReviewChange) or change.review is None:
            return None
        times = [change.review["time"], *(self.export["time"][row].as_py() for row in self.owned_rows[key])]
        received_time = EPOCH + timedelta(seconds=change.first_timestamp)
        return change.review | {"time": next(filter(None, times), received_time)}

    def list_changed_rows(self) -> dict[int, Review | None]:
        """For each row of the export that the store changes, its new review, or None if it is deleted or erased."""
        changed_mask = self._hidden_mask.copy()
        changed_mask[list(self._owner_keys)] = True
        rows = np.flatnonzero(changed_mask[self._original_rows]).tolist()
        owner_keys = (self._owner_keys.get(int(self._original_rows[row])) for row in rows)
        return {row: None if key is None else self.get_review(key) for row, key in zip(rows, owner_keys, strict=True)}

    def list_added_reviews(self) -> list[Review]:
        """The posted reviews that the export lacks."""
        return [review for key, rows in self.owned_rows.items() if not rows and (review := self.get_review(key))]

    # Requests

    @contextmanager
    def open_transaction(self) -> Iterator[Mapping[int, Record | None]]:
        """Yields a mapping that gains the earlier record of each key that the block changes. An error restores them."""
        self._earlier_records, self._earlier_rows = {}, {}
        try:
            yield self._earlier_records
        except BaseException:
            for key in self._earlier_records:
                self._set_record(key, None)
            for key, record in self._earlier_records.items():
                self._set_record(key, record, self._earlier_rows[key])
            raise

    def post_review(self, review: Review) -> str:
        """Adds or replaces a clean review, and returns its `review_id`."""
        query = create_identity(review)
        live_matches, deleted_matches = self._find_matches(query)
        replaced = select_replaced(query, live_matches)
        if replaced:
            review = inherit_fields(review, self._get_matched_review(replaced[0]))
        else:  # a review that is posted again resumes its record
            replaced = [match for match, other in deleted_matches.items() if not is_uncertain_match(query, other)][:1]
        review = review | {"review_id": review.get("review_id") or create_review_id()}
        self._write_change(replaced, review, [create_identity(review)])
        return review["review_id"]

    def delete_review(self, review: Review) -> int:
        """Deletes the review that a clean `review` names, here and in later exports. Returns how many were present."""
        query = create_identity(review)
        live_matches, deleted_matches = self._find_matches(query)
        if not live_matches and not deleted_matches:
            self._write_change([], None, [query])
        # Only its id is recorded, since its other fields may match more reviews than the one that it has deleted.
        id_only = [query._replace(text=None)] if query.review_ids else []
        for match in select_deleted(query, live_matches):
            self._write_change([match], None, id_only)
        return len(live_matches)

    def erase_customer(self, customer_id: str) -> int:
        """Deletes a customer's reviews, and any export's up to the current time. Returns how many were present."""
        # An e-mail address also names the customer id beside it, under which the customer's reviews are posted.
        rows = self._row_index.find_customer_rows(compute_customer_key(customer_id))
        customer_ids = {customer_id, *filter(None, self.export["customer_id"].take(rows).to_pylist())}
        return sum(map(self._erase_customer_key, set(map(compute_customer_key, customer_ids))))

    def _erase_customer_key(self, customer_key: int) -> int:
        rows = self._original_rows[self._row_index.find_customer_rows(customer_key)].tolist()
        keys = self._record_index.find_customer_reviews(customer_key)
        matches = dict.fromkeys([*map(self._resolve_row, rows), *map(_Match, keys)])
        live_matches = list(filter(self._is_live, matches))
        for match in live_matches:
            self._write_change([match], None, [])
        self._set_record(self._allocate_key(), Erasure(customer_key, time.time(), self._columns.get("customer_id")))
        return len(live_matches)

    def _find_matches(self, query: Identity) -> tuple[dict[_Match, Identity], dict[_Match, Identity]]:
        """The reviews that `query` names: those that are present, and those that are deleted.

        They are narrowed together, so that a repeated deletion finds the deleted review and not a similar one.
        """
        row_matches = [(self._resolve_row(row), identity) for row, identity in self._row_index.find_matches(query)]
        record_matches = [(_Match(key), identity) for key, identity in self._record_index.find_matches(query)]
        matches = dict(narrow_matches(query, row_matches + record_matches))
        live_matches = {match: identity for match, identity in matches.items() if self._is_live(match)}
        return live_matches, {match: identity for match, identity in matches.items() if match not in live_matches}

    def _resolve_row(self, row: int) -> _Match:
        return _Match(key=self._owner_keys[row]) if row in self._owner_keys else _Match(row=row)

    def _is_live(self, match: _Match) -> bool:
        return not self._hidden_mask[match.row] if match.key is None else self._get_change(match.key).review is not None

    def _get_change(self, key: int) -> ReviewChange:
        return cast(ReviewChange, self.records[key])

    def _get_matched_review(self, match: _Match) -> Review:
        if match.key is None:
            return get_review(self.export, cast(int, match.row))
        return cast(Review, self._get_change(match.key).review)

    def _write_change(self, replaced: Sequence[_Match], review: Review | None, identities: Sequence[Identity]) -> None:
        """Writes one record of `review`, which takes over the rows, identities and versions of the `replaced`."""
        # An earlier write for the same request may have taken a row, since it takes all rows with its id.
        replaced = list(
            dict.fromkeys(match if match.row is None else self._resolve_row(match.row) for match in replaced)
        )
        keys = [match.key for match in replaced if match.key is not None]
        earlier_changes = list(map(self._get_change, keys))
        new_rows = [match.row for match in replaced if match.row is not None]
        row_identities = [create_identity(get_review(self.export, row)) for row in new_rows]
        earlier_identities = [identity for change in earlier_changes for identity in change.identities]
        all_identities = _merge_identities([*row_identities, *earlier_identities, *identities])

        matches = self._find_rows(all_identities)
        own_rows = {*new_rows, *self._select_rows_by_id(all_identities, matches)}
        own_rows.update(row for key in keys for row in self.owned_rows[key])
        # Rows that are equal in every field are interchangeable, so none of them is another review.
        own_identities = {matches.get(row) for row in own_rows}
        other_rows = tuple(_digest_row(identity) for identity in matches.values() if identity not in own_identities)

        versions = [_digest_version(get_review(self.export, row)) for row in own_rows]
        for change in earlier_changes:
            versions += change.superseded_versions or ()
            if change.review is not None:
                versions.append(_digest_version(change.review))
        now = time.time()
        first_timestamp = earlier_changes[0].first_timestamp if earlier_changes else now
        change = ReviewChange(review, all_identities, first_timestamp, now, tuple(set(versions)), other_rows)
        for key in keys:
            self._set_record(key, None)
        self._set_record(keys[0] if keys else self._allocate_key(), change, tuple(sorted(own_rows)))

    def _find_rows(self, identities: Iterable[Identity]) -> dict[int, Identity]:
        return dict(match for identity in identities for match in self._row_index.find_matches(identity))

    def _select_rows_by_id(self, identities: Sequence[Identity], matches: Mapping[int, Identity]) -> tuple[int, ...]:
        """Those of `matches` that have no owner, and an id of the result of `_merge_identities`."""
        rows = (row for row, identity in matches.items() if identity.shares_id(identities[0]))
        return tuple(sorted(row for row in rows if row not in self._owner_keys))

    def _allocate_key(self) -> int:
        self._next_key += 1
        return self._next_key - 1

    def _set_record(self, key: int, record: Record | None, rows: tuple[int, ...] = ()) -> None:
        earlier_rows = self.owned_rows.pop(key, ())
        self._earlier_rows.setdefault(key, earlier_rows)
        self._earlier_records.setdefault(key, self.records.pop(key, None))
        self._record_index.remove(key)
        for row in earlier_rows:
            del self._owner_keys[row]
        if record is not None:
            self.records[key], self.owned_rows[key] = record, rows
            self._owner_keys |= dict.fromkeys(rows, key)
        if isinstance(record, ReviewChange):
            self._record_index.add(key, record.identities)

    # Applying the records to an export

    def _find_erased_rows(self) -> np.ndarray:
        """(rows,): the time of the latest erasure that covers each original row, or `UNDATED` if none does."""
        timestamps, erasure_timestamps = get_timestamps(self.export), np.full(len(self.export), UNDATED)
        for record in self.records.values():
            if isinstance(record, Erasure):
                rows = self._row_index.find_customer_rows(record.customer_key)
                rows = self._original_rows[rows[timestamps[rows] <= record.timestamp]]
                erasure_timestamps[rows] = np.maximum(erasure_timestamps[rows], record.timestamp)
        return erasure_timestamps

    def _assign_rows(self, changes: Mapping[int, ReviewChange]) -> None:
        """Gives each record its rows: first by id, then by content, and last for guests' reviews without a time."""
        matches = {key: self._find_rows(change.identities) for key, change in changes.items()}
        for key, change in changes.items():
            self._set_record(key, change, self._select_rows_by_id(change.identities, matches[key]))

        def get_priority(key: int) -> tuple[bool, bool]:
            first = changes[key].identities[0]
            return is_uncertain_match(first.remove_ids(), first), changes[key].review is None

        for key in sorted(changes, key=get_priority):
            if not self.owned_rows[key]:
                self._set_record(key, changes[key], self._select_rows_by_content(changes[key], matches[key]))

    def _select_rows_by_content(self, change: ReviewChange, matches: Mapping[int, Identity]) -> tuple[int, ...]:
        """The row of `change` among `matches`, which have its content: with its summary, and nearest in time."""
        summaries = {identity.summary for identity in change.identities}
        timestamp = change.identities[0].timestamp or change.first_timestamp

        def compute_distance(row: int) -> tuple[bool, float]:
            return matches[row].summary not in summaries, abs((matches[row].timestamp or 0) - timestamp)

        def is_likely_own(row: int) -> tuple[bool, bool]:
            return row not in self._owner_keys, matches[row].customer == change.identities[0].customer

        # Several rows can have one digest, so the least likely of them are taken as the known other reviews.
        other_rows, rows = Counter(change.other_rows), []
        for row in sorted(matches, key=is_likely_own):
            if other_rows[digest := _digest_row(matches[row])]:
                other_rows[digest] -= 1
            elif row not in self._owner_keys:
                rows.append(row)
        if change.review is None and change.identities[0].customer is not None:
            return tuple(rows)  # a deletion without a product, or one that an export repeats under several ids
        return tuple(sorted(rows, key=compute_distance)[:1])

    def _merge_export_version(self, key: int, change: ReviewChange) -> None:
        """Gives a record the id of its row and, unless the export is older than a posted review, the row's content."""
        rows = self.owned_rows[key]
        row_reviews = [get_review(self.export, row) for row in rows]
        first = change.identities[0]
        new_identities = [
            identity
            for identity in map(create_identity, row_reviews)
            if identity.has_shop_id and not (first.has_shop_id or is_uncertain_match(first, identity))
        ]
        if (review := change.review) is not None and len(self.export):
            if any(self._erasure_timestamps[row] >= change.last_timestamp for row in rows):
                self._write_change([_Match(key)], None, [])  # only this export shows that its author is erased
                return
            if change.superseded_versions is None:
                change = replace(change, superseded_versions=tuple(map(_digest_version, row_reviews)))
            elif row_reviews:
                # Of a review that is repeated under a product's variants, the row of the posted one.
                row_review = max(row_reviews, key=lambda other: other["product_id"] == review["product_id"])
                merged = self._merge_content(review, row_review)
                if merged == review or _digest_version(row_review) not in change.superseded_versions:
                    change = replace(change, review=merged, superseded_versions=())
                    new_identities.append(create_identity(merged))
        identities = _merge_identities([*change.identities, *new_identities])
        self._set_record(key, replace(change, identities=identities), rows)

    def _merge_content(self, review: Review, row_review: Review) -> Review:
        values = {name: row_review.get(name) for name in _CONTENT_FIELDS if name in self._columns}
        return cast(Review, {**review, **values, "product_id": row_review["product_id"] or review["product_id"]})

    def _convert_digest_deletions(self) -> None:
        """Replaces each `DigestDeletion` that the export has rows for by deletions with those rows' full identities."""
        keys = {record.digest: key for key, record in self.records.items() if isinstance(record, DigestDeletion)}
        for row, digest in find_deleted_rows(self.export, keys) if keys else ():
            if (original_row := int(self._original_rows[row])) not in self._owner_keys:
                self._write_change([_Match(row=original_row)], None, [])
            self._set_record(keys[digest], None)


def _merge_identities(identities: Iterable[Identity]) -> tuple[Identity, ...]:
    """The distinct `identities` of one review, each with all of their ids."""
    identities = list(identities)
    review_ids = tuple(dict.fromkeys(review_id for identity in identities for review_id in identity.review_ids))
    has_shop_id = any(identity.has_shop_id for identity in identities)
    merged = (identity._replace(review_ids=review_ids, has_shop_id=has_shop_id) for identity in identities)
    return tuple(dict.fromkeys(merged))


def _digest_version(review: Review) -> int:
    return compute_digest(json.dumps([review.get(name) for name in _CONTENT_FIELDS]))


def _digest_row(identity: Identity) -> int:
    """Leaves out the ids and the customer, which can differ between two exports of one review."""
    values = [identity.text, identity.product, identity.timestamp, identity.rating, identity.summary]
    return compute_digest(json.dumps(values))
