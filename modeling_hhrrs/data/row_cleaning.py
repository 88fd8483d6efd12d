"""Converts the rows of one file to clean reviews."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from ..review_cleaning import (
    MISSING_STRINGS,
    classify_filler_title,
    clean_history,
    clean_id,
    clean_rating,
    clean_text,
    clean_title,
    create_review,
    parse_rating,
)
from ..reviews import HISTORY_FIELDS, Review, UserInputError
from .column_matching import (
    check_candidate_count,
    find_alias_columns,
    holds_personal_names,
    list_possible_summary_columns,
    match_columns,
    select_applicable_columns,
)
from .column_values import KeyPath, Row, get_rating, get_value, is_first_name
from .column_warnings import (
    find_column_warnings,
    find_disabled_column_warnings,
)
from .columns import denotes_field, format_columns_flag, is_candidate_column, normalize_name, parse_columns
from .dates import AmbiguousDateError, DateParser, is_relative_date
from .derived_titles import DerivedTitles
from .identity import compute_customer_keys
from .read_options import ReadOptions
from .sample import Sample
from .shared_names import find_shared_names, may_have_shared_names
from .sources import Part
from .text_parts import join_parts

# Unreadable dates or ratings are read as missing if they are in less than this fraction of a file's rows.
MAX_UNREADABLE_FRACTION = 0.01
_MAX_LISTED_LOCATIONS = 10
_MAX_TOTAL_LABEL_LENGTH = 32
_TOTAL_LABEL = re.compile(r"(?:(?:grand |sub-?)?totals?|sum):?(?: \(?\d+\)?)?", re.I)
_FALSE_STRINGS = MISSING_STRINGS | {"false", "f", "no", "n", "0", "0.0"}
# WooCommerce exports a shop's reply as a comment whose parent is the review.
_PARENT_COLUMNS = ("commentparent", "commentparentid")


@dataclass
class Occurrences:
    """A count of rows, with the locations of the first ones."""

    count: int = 0
    locations: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        ellipsis = "; ..." if self.count > len(self.locations) else ""
        return f"{self.count:,} ({'; '.join(self.locations)}{ellipsis})"

    def add(self, count: int, locations: Iterable[str]) -> None:
        self.count += count
        self.locations = [*self.locations, *locations][:_MAX_LISTED_LOCATIONS]


class RowCleaner:
    """Matches the columns of one part of a source, and cleans its rows.

    Args:
        part: The part. It is read again only to decide about a date, an unreadable cell, a name or a repeated title.
        sample_rows: Its first rows.
        required: As in `match_columns`.
        source_columns: The columns of the source's earlier parts. It is updated with those of this part.
    """

    def __init__(
        self,
        part: Part,
        sample_rows: Sequence[Row],
        options: ReadOptions,
        required: Collection[str],
        source_columns: dict[str, str],
    ) -> None:
        self._part = part
        self._round_ratings = options.round_ratings
        sample = Sample(sample_rows)
        self._explicit_columns = _select_explicit_columns(sample, options)
        self._columns = match_columns(sample, self._explicit_columns, required, source_columns)
        self._source_columns = source_columns
        source_columns.update(self._columns)
        self._paths: dict[str, KeyPath] = {
            field: sample.paths[name] for field, name in self._columns.items() if name in sample.paths
        }
        self._text_parts = [] if "text" in self._paths else sample.get_text_parts(self._columns["text"])
        self._keys = dict.fromkeys(path[0] for path in sample.paths.values())
        self._late_candidate_count = 0
        self._parent_key = next((key for key in self._keys if normalize_name(key) in _PARENT_COLUMNS), None)
        self._marker_key = _find_marker_key(self._keys)
        self._drops_first_names = (
            "customer_id" in self._columns
            and "customer_id" not in self._explicit_columns
            and holds_personal_names(sample, self._columns["customer_id"])
        )
        customer_column = self._columns.get("customer_id")
        self._shared_names: set[str] = set()
        if customer_column and not self._is_confirmed("customer_id") and may_have_shared_names(sample, customer_column):
            self._shared_names = find_shared_names(sample, self._columns, self._read_rows())
        self._derived_titles = None
        if "summary" in self._columns:
            infers_words = not self._is_confirmed("summary")
            self._derived_titles = DerivedTitles(sample, dict(self._columns), self._read_rows, infers_words)
        alias_columns = {*find_alias_columns(sample, customer_column), *map(sample.find_column, options.alias_columns)}
        self._alias_paths = [sample.paths[name] for name in alias_columns if name and name != customer_column]
        self._needs_summaries = options.needs_summaries and "summary" not in parse_columns(options.columns)
        self._possible_summary_columns = (
            list_possible_summary_columns(sample, self._columns) if self._needs_summaries else []
        )
        self._date_parser = DateParser(self._read_dates, options.date_order)
        self._row_index = 0

        self.rating_scale = options.rating_scale or self._find_stated_scale(sample)
        disabled_by_model = self._explicit_columns.keys() - self._columns.keys() - parse_columns(options.columns).keys()
        self.column_warnings = [
            *find_column_warnings(sample, self._columns, self._explicit_columns),
            *find_disabled_column_warnings(sample, disabled_by_model),
        ]
        if self._derived_titles and (words := self._derived_titles.inferred_words):
            self.column_warnings.append(
                f"The titles {', '.join(map(repr, words))} follow from the rating, so they were read as missing "
                f"({self._format_override('summary')})."
            )
        self.cell_warnings: dict[str, Occurrences] = defaultdict(Occurrences)  # by the warning's text
        self.filler_title_counts: Counter[str] = Counter()

    def get_unused_columns(self) -> list[str]:
        used_keys = {path[0] for path in (*self._paths.values(), *(part.path for part in self._text_parts))}
        return [str(key) for key in self._keys if key not in used_keys]

    def check_no_summary_is_unread(self) -> None:
        """Under `needs_summaries`, refuses a part with unused text and no summary column. Call it after the rows."""
        if self._possible_summary_columns and "summary" not in self._columns:
            names = ", ".join(map(repr, self._possible_summary_columns[:_MAX_LISTED_LOCATIONS]))
            raise UserInputError(
                f"found no summary column, so the customers' own titles would be replaced if one of {names} holds "
                "them; name it with --columns summary=NAME, or pass --columns summary= if there is none"
            )

    def clean_row(self, row: Row, location: str) -> Review | None:
        """The review in `row`, or None for a row of totals."""
        self._row_index += 1
        if not row.keys() <= self._keys.keys():  # JSON rows omit the fields that they lack
            self._add_keys(row)
        values = {
            field: row.get(path[0]) if len(path) == 1 else get_value(row, path) for field, path in self._paths.items()
        }
        if self._text_parts:
            values["text"] = join_parts(row, self._text_parts)
        text = values["text"]
        if not (isinstance(text, str) and len(text) > _MAX_TOTAL_LABEL_LENGTH) and _is_total_row(row, values):
            self._add_warning("Rows of totals were skipped", location)
            return None
        if self._parent_key and clean_id(row.get(self._parent_key), "product") not in (None, "0"):
            self._add_warning(
                f"Replies, by the column {self._parent_key!r}, were read as rows without a text", location
            )
            values["text"] = None
        aliases = [get_value(row, path) for path in self._alias_paths]
        shared_name = None
        if isinstance(customer := values.get("customer_id"), str) and self._is_shared_name(customer, location):
            shared_name = customer.strip()
            aliases.append(values.pop("customer_id"))
        if self._marker_key and _is_generated_summary(row, row.get(self._marker_key), values.get("summary")):
            self.filler_title_counts["generated"] += 1
            values["summary"] = None

        rating = time = None
        try:
            time = self._date_parser.parse(values.get("time"))
        except AmbiguousDateError:
            raise
        except UserInputError as error:
            self._record_unreadable_value(values, "time", error, location)
        try:
            rating = clean_rating(values.get("rating"), self.rating_scale, self._round_ratings)
        except UserInputError as error:
            self._record_unreadable_value(values, "rating", error, location)

        review = create_review(values, rating, time)
        if aliases and (customer_keys := _compute_alias_keys(aliases)):
            review["customer_aliases"] = customer_keys
        if shared_name is not None:
            review["shared_name"] = shared_name
        for name in HISTORY_FIELDS:
            if name in values and (history := _decode_history(values[name])) is not None:
                review[name] = clean_history(history, name, self.rating_scale)
        if review["summary"] is None and (title := clean_title(values.get("summary"))):
            self.filler_title_counts[str(classify_filler_title(title, review["text"]))] += 1
        elif review["summary"] and (kind := self._classify_derived_title(review["summary"], row)):
            self.filler_title_counts[kind] += 1
            review["summary"] = None
        return review

    def _is_confirmed(self, field_name: str) -> bool:
        """Whether the user has named a column that its name alone would select, which keeps all of its values."""
        return field_name in self._explicit_columns and denotes_field(self._columns[field_name], field_name)

    def _format_override(self, field_name: str) -> str:
        if denotes_field(self._columns[field_name], field_name):
            return f"{format_columns_flag(**{field_name: self._columns[field_name]})} keeps them"
        return f"to keep them, rename the column to {field_name} and pass --columns {field_name}={field_name}"

    def _classify_derived_title(self, title: str, row: Row) -> str | None:
        return None if self._derived_titles is None else self._derived_titles.classify_title(title, row)

    @cached_property
    def _row_count(self) -> int:
        return sum(1 for _ in self._part.read_rows())

    def _read_rows(self) -> Iterator[Row]:
        return (row for _, row in self._part.read_rows())

    def _read_dates(self) -> Iterator[object]:
        return (get_value(row, self._paths["time"]) for row in self._read_rows())

    def _find_stated_scale(self, sample: Sample) -> int | None:
        """The most frequent denominator of ratings such as "4/5"."""
        values = sample.get_values(self._columns["rating"]) if "rating" in self._columns else []
        counts = Counter(scale for value in values if get_rating(value) and (scale := parse_rating(value)[1]))
        return max(counts, key=counts.__getitem__, default=None)

    def _add_keys(self, row: Row) -> None:
        """Matches the columns that first appear in `row`, to fields without a column or by a field's own name."""
        new_values = {key: value for key, value in row.items() if key not in self._keys}
        self._keys |= dict.fromkeys(new_values)
        self._marker_key = self._marker_key or _find_marker_key(new_values)
        if self._needs_summaries and "summary" not in self._columns:
            self._possible_summary_columns += list_possible_summary_columns(Sample([new_values]), {})
        if not (candidate_count := sum(is_candidate_column(key, {}) for key in new_values)):
            return
        self._late_candidate_count += candidate_count
        check_candidate_count(self._late_candidate_count)
        sample = Sample([new_values])
        for field_name, name in match_columns(sample, dict.fromkeys(self._explicit_columns, ""), (), {}).items():
            if name in sample.paths and (field_name not in self._columns or name == field_name):
                self._columns[field_name] = self._source_columns[field_name] = name
                self._paths[field_name] = sample.paths[name]

    def _add_warning(self, text: str, location: str) -> None:
        self.cell_warnings[text].add(1, [f"{self._part.name}, {location}"])

    def _is_shared_name(self, customer: str, location: str) -> bool:
        """Whether this value of the customer column identifies no one. Unless it is a placeholder, that is reported."""
        is_dropped_first_name = self._drops_first_names and is_first_name(customer)
        if not (is_dropped_first_name or customer.strip() in self._shared_names) or not clean_id(customer, "customer"):
            return False
        name = self._columns["customer_id"]
        if is_dropped_first_name:
            flag = format_columns_flag(customer_id=name)
            self._add_warning(f"First names in the column {name!r} were read as missing ({flag} keeps them)", location)
        else:
            warning = f"Names in the column {name!r} that many people share were read as missing"
            self._add_warning(f"{warning} ({self._format_override('customer_id')})", location)
        return True

    def _record_unreadable_value(self, values: Row, field_name: str, error: UserInputError, location: str) -> None:
        """Counts the cell, or raises `error` with a remedy if the column has too many of these."""
        value, name = values[field_name], self._columns[field_name]
        if not clean_text(values["text"]):  # the row is left out in any case
            return
        if field_name == "time" and is_relative_date(value):
            self._add_warning(
                f"Relative dates such as '3 days ago' in the column {name!r} were read as missing", location
            )
            return
        warning = f"Unreadable cells in the column {name!r} were read as missing"
        self._add_warning(warning, location)
        occurrences = self.cell_warnings[warning]
        min_row_count = occurrences.count / MAX_UNREADABLE_FRACTION
        if self._row_index > min_row_count or self._row_count > min_row_count:
            return
        remedy = f"pass --columns {field_name}= to ignore the column"
        if field_name == "rating" and (get_rating(value) or 0) % 1 and not self._round_ratings:
            remedy = "pass --round_ratings to round each rating to the nearest integer"
        if occurrences.count > 1:
            remedy = f"the column {name!r} has at least {occurrences} unreadable cells; {remedy}"
        raise UserInputError(f"{error}; {remedy}") from None


def _select_explicit_columns(sample: Sample, options: ReadOptions) -> dict[str, str]:
    columns = parse_columns(options.columns)
    if options.columns_are_hints:
        columns = select_applicable_columns(columns, sample, keep_disabled=False)
    model_columns = select_applicable_columns(parse_columns(options.model_columns or ""), sample, keep_disabled=True)
    # A column that `columns` assigns to one field is not also the model's column of another.
    return {field: name for field, name in model_columns.items() if not name or name not in columns.values()} | columns


def _is_total_row(row: Row, values: Row) -> bool:
    """Whether `row` starts with a label such as "Total", and has no other text or title."""
    label = next((value for value in row.values() if value is not None and str(value)), None)
    if not isinstance(label, str) or not _TOTAL_LABEL.fullmatch(label.strip()):
        return False
    texts = [value for value in (values["text"], values.get("summary")) if isinstance(value, str) and value]
    return texts in ([], [label])


def _find_marker_key(keys: Iterable[str]) -> str | None:
    return next((key for key in keys if normalize_name(key) == "summarygenerated"), None)


def _is_generated_summary(row: Row, marker: object, summary: object) -> bool:
    """Whether the cell `marker` is set, and `summary` is not a title that stands beside the generated one."""
    if not summary or str(marker).strip().lower() in _FALSE_STRINGS:
        return False
    return "final_summary" not in row or clean_title(row["final_summary"]) == clean_title(summary)


def _compute_alias_keys(values: Iterable[object]) -> list[int]:
    customer_ids = (clean_id(value, "customer") for value in values if isinstance(value, str | int | float))
    return compute_customer_keys(filter(None, customer_ids))


def _decode_history(cell: object) -> object:
    """CSV and Parquet outputs hold an inline history as JSON."""
    if isinstance(cell, str):
        with suppress(ValueError, RecursionError):
            return json.loads(cell or "null")
    return cell
