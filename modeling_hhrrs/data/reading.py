"""Reads any source as clean reviews, and holds these in Arrow tables."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import cast

import pyarrow as pa

from ..review_cleaning import clean_rating
from ..reviews import FIELDS, FieldName, Review, UserInputError, batched
from .column_values import Row, get_value
from .read_options import ReadOptions
from .row_cleaning import Occurrences, RowCleaner
from .sources import Part, Source
from .tables import SCHEMA, create_table

_SAMPLE_SIZE = 1000
_BATCH_SIZE = 10_000

logger = logging.getLogger(__name__)


class Reader:
    """Reads the rows of a source as clean reviews, and records the columns that it used and the cells that it did not.

    Args:
        data: Anything that `load_reviews` accepts.
        required: As in `match_columns`.
    """

    def __init__(self, data: object, options: ReadOptions | None = None, required: Iterable[str] = ("text",)) -> None:
        self.options = options or ReadOptions()
        self.source = Source(data, self.options)
        self.columns: dict[str, str] = {}
        self._required = tuple(required)
        self._cleaners: dict[Part, RowCleaner] = {}  # reading a part again replaces its counts

    def __iter__(self) -> Iterator[tuple[Row, Review]]:
        """Each row as it is in the source, and as a clean review."""
        return chain.from_iterable(map(self.read_part, self.source.parts))

    def read_part(self, part: Part) -> Iterator[tuple[Row, Review]]:
        try:
            is_clean = part.prepared_settings and (self.options.columns_are_hints or not self.options.columns)
            yield from self._read_prepared_part(part) if is_clean else self._read_raw_part(part)
        except UserInputError as error:
            raise UserInputError(f"{part.name}: {str(error).removesuffix('.')}.") from None

    def read_part_table(self, part: Part) -> pa.Table:
        """Every row of `part`, as a table with `SCHEMA`."""
        reviews = (review for _, review in self.read_part(part))
        return pa.concat_tables([SCHEMA.empty_table(), *map(create_table, batched(reviews, _BATCH_SIZE))])

    def get_source_value(self, row: Row, field: FieldName) -> object:
        """The uncleaned value of `field` in the row that was read last. Its column may be nested."""
        name = self.columns[field]
        return row[name] if name in row else get_value(row, tuple(name.split(".")))

    def get_warnings(self) -> list[str]:
        """Sentences about the rows read so far: unused columns that resemble a field, and cells that were dropped."""
        column_warnings: dict[str, None] = {}
        cell_warnings: dict[str, Occurrences] = defaultdict(Occurrences)
        for cleaner in self._cleaners.values():
            column_warnings |= dict.fromkeys(cleaner.column_warnings)
            for text, occurrences in cleaner.cell_warnings.items():
                cell_warnings[text].add(occurrences.count, occurrences.locations)
        return [*column_warnings, *(f"{text}: {occurrences}." for text, occurrences in cell_warnings.items())]

    def get_unused_columns(self) -> list[str]:
        return list(dict.fromkeys(name for cleaner in self._cleaners.values() for name in cleaner.get_unused_columns()))

    def count_filler_titles(self) -> Counter[str]:
        """By the kinds of `classify_filler_title` and `DerivedTitles`, and "generated" for `hhrrs summarize`'s."""
        return sum((cleaner.filler_title_counts for cleaner in self._cleaners.values()), Counter())

    def get_rating_scale(self) -> int | None:
        """The scale that the options, the prepared data or ratings such as "4/5" state, if any do."""
        scales = {cleaner.rating_scale for cleaner in self._cleaners.values() if cleaner.rating_scale}
        if len(scales) > 1:
            raise UserInputError(f"The files have ratings on different scales: out of {sorted(scales)}.")
        stored_scale = self.source.parts[0].prepared_settings.get("rating_scale")
        return self.options.rating_scale or stored_scale or min(scales, default=None)

    def _read_raw_part(self, part: Part) -> Iterator[tuple[Row, Review]]:
        rows = part.read_rows()
        sample = list(islice(rows, _SAMPLE_SIZE))
        if not sample:
            if part.file is not None and len(self.source.parts) == 1:
                raise UserInputError("the file is empty: it has no reviews")
            return
        cleaner = RowCleaner(part, [row for _, row in sample], self.options, self._required, self.columns)
        self._cleaners[part] = cleaner
        for location, row in chain(sample, rows):
            try:
                review = cleaner.clean_row(row, location)
            except UserInputError as error:
                raise UserInputError(f"{location}: {error}") from None
            if review is not None:
                yield row, review
        cleaner.check_no_summary_is_unread()

    def _read_prepared_part(self, part: Part) -> Iterator[tuple[Row, Review]]:
        """Prepared data are not cleaned again, so that they give the same table in every release."""
        self.columns |= {name: name for name in FIELDS}
        for location, row in part.read_rows():
            try:
                clean_rating(row.get("rating"), self.options.rating_scale)
            except UserInputError as error:
                raise UserInputError(f"{location}: {error}") from None
            columns = {name: value for name, value in row.items() if name != "customer_aliases"}
            yield columns, cast(Review, dict.fromkeys(FIELDS) | dict(row))


def read_table(data: object, options: ReadOptions | None = None) -> pa.Table:
    """Every row of `data`, cleaned, including copies and rows without a text. The reader's warnings are logged."""
    if isinstance(data, pa.Table) and data.schema.equals(SCHEMA):
        return data
    reader = Reader(data, options)
    table = pa.concat_tables(map(reader.read_part_table, reader.source.parts))
    for warning in reader.get_warnings():
        logger.warning("%s", warning)
    return table
