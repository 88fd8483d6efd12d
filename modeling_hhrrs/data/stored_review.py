"""A read-only view of one review in a table."""

from collections.abc import Iterator, Mapping

import pyarrow as pa

from ..reviews import COLUMN_FIELDS, FIELDS


class StoredReview(Mapping[str, object]):
    """A clean review whose fields are read on access, so that its text is held once.

    The processor caches the review's token ids in `token_ids`. The fields never change, so these cannot go stale, and
    they are freed with the review.

    Args:
        source: The Arrow columns of a table or, where `row` is None, the fields themselves.
        row: The review's index in the columns.
    """

    __slots__ = ("_row", "_source", "token_ids")

    def __init__(self, source: Mapping[str, pa.ChunkedArray], row: int | None = None) -> None:
        self._source = source
        self._row = row
        self.token_ids: object = None

    def __getitem__(self, name: str) -> object:
        return self._source[name] if self._row is None else self._source[name][self._row].as_py()

    def __iter__(self) -> Iterator[str]:
        return iter(FIELDS if self.get("review_id") is None else COLUMN_FIELDS)

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __or__(self, other: Mapping[str, object]) -> dict[str, object]:
        return {**self, **other}
