"""Chooses the column of each field, by the columns' names and a sample of their values."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from ..reviews import COLUMN_FIELDS, FIELDS, HISTORY_FIELDS, FieldName, UserInputError
from .column_contents import (
    contains_parts,
    contains_titles,
    describes_product,
    holds_categories,
    holds_roles,
    repeats_across_ratings,
)
from .column_values import fits_field, get_rating, is_first_name, is_majority
from .columns import JOIN_SEPARATOR, NameMatch, format_columns_flag, match_name, normalize_name, split_terms
from .dates import is_number
from .sample import Sample
from .text_parts import find_part_pair

MAX_CANDIDATE_COLUMNS = 200
_MAX_LISTED_COLUMNS = 5
_REPLY_TERMS = frozenset({"reply", "response"})
_IDENTIFIER = re.compile(r"(?=.*[\d/@])[!-~]+")  # such as an order's number, a URL or an e-mail address
# The choice of a title or a customer depends on the text, the product and the rating, so those come first.
_MATCHING_ORDER: tuple[FieldName, ...] = ("text", "product_id", "rating", "summary", "customer_id", "time")
_MIN_DISTINCT_ID_FRACTION = 0.9  # an export can hold two versions of an edited review
# A column with one of these names is read whatever its values are, so that an invalid value is reported with its line.
_UNCONDITIONAL_NAMES = frozenset(map(normalize_name, (*FIELDS, "date", "timestamp")))


@dataclass
class _Candidate:
    name: str
    match: NameMatch
    values: list[object]  # without the missing ones

    @property
    def priority(self) -> tuple[int, bool]:
        return (-1, False) if self.name == self.match.field else self.match.priority


def select_applicable_columns(columns: Mapping[str, str], sample: Sample, keep_disabled: bool) -> dict[str, str]:
    """Those of `columns`, which were chosen for another file, that `sample` has.

    Args:
        keep_disabled: Whether to keep the fields that are set to no column, provided that no named column is absent.
    """
    applicable = {field: name for field, name in columns.items() if name and sample.find_column(name)}
    if keep_disabled and all(field in applicable for field, name in columns.items() if name):
        return dict(columns)
    return applicable


def match_columns(
    sample: Sample, explicit_columns: Mapping[str, str], required: Collection[str], previous_columns: Mapping[str, str]
) -> dict[str, str]:
    """The column of each field that `sample` has.

    Args:
        explicit_columns: The user's choices, which override the names. An empty name disables a field.
        required: With "text", that field must have a column. With "summary", no possible one may be left unread.
        previous_columns: The result for earlier files of the same source. It is kept where these columns have values,
            so that all files have the same kind of id.
    """
    columns: dict[str, str] = {name: name for name in HISTORY_FIELDS if name in sample.paths}
    for field, name in explicit_columns.items():
        if not name:
            continue
        if (column := sample.find_column(name)) is None:
            absent = next((part for part in name.split(JOIN_SEPARATOR) if not sample.find_column(part)), name)
            raise UserInputError(f"there is no column {absent!r} for {field}; the columns are {sample.format_names()}")
        if field != "text" and column not in sample.paths:
            raise UserInputError(f"only the text can join several columns, got {field}={name}")
        columns[field] = column

    matches = {name: match for name in sample.list_unused_columns(columns) if (match := match_name(name))}
    check_candidate_count(len(matches))
    matches = _drop_reply_columns(matches)
    for field in _MATCHING_ORDER:
        if field not in explicit_columns:
            candidates = [
                _Candidate(name, match, sample.get_present_values(name, field))
                for name, match in matches.items()
                if match.field == field and not holds_other_content(sample, columns, name, match)
            ]
            if column := _choose_column(field, candidates, previous_columns.get(field)):
                columns[field] = column
    if "text" not in explicit_columns and (column := _complete_text_column(sample, matches, columns)):
        columns["text"] = column
    if "review_id" not in explicit_columns and (column := _choose_review_id_column(sample, matches, columns)):
        columns["review_id"] = column

    if "text" in required and "text" not in columns:
        raise UserInputError(f"found no text column among {sample.format_names()}; name it with --columns text=NAME")
    lacks_summary = "summary" in required and "summary" not in (*columns, *explicit_columns)
    if lacks_summary and (names := list_possible_summary_columns(sample, columns)):
        raise UserInputError(
            f"found no summary column, but {' or '.join(map(repr, names[:_MAX_LISTED_COLUMNS]))} may hold the titles; "
            "name it with --columns summary=NAME, or pass --columns summary= if there is none"
        )
    if not {"text", "summary"} & explicit_columns.keys():
        _check_text_and_summary_order(sample, columns)
    if "summary" in required and "text" not in explicit_columns and has_titles_in_texts(sample, columns):
        raise UserInputError(
            f"nearly every text in {columns['text']!r} contains its title from {columns['summary']!r}, so a model "
            f"would learn to copy; name a column without it as --columns text=NAME, or pass "
            f"{format_columns_flag(text=columns['text'])} to use it as it is"
        )
    return {field: columns[field] for field in (*COLUMN_FIELDS, *HISTORY_FIELDS) if field in columns}


def holds_other_content(sample: Sample, columns: Mapping[str, str], name: str, match: NameMatch) -> bool:
    """Whether a column that is named like a title or a customer describes the product, or holds job titles."""
    if name == match.field:
        return False
    if match.field == "summary":
        return describes_product(sample, columns, name) or (
            match.terms == {"title"} and repeats_across_ratings(sample, columns, name)
        )
    if not _may_hold_personal_names(match):
        return False
    title_column = sample.find_column("title")
    if "product_id" not in columns and title_column and repeats_across_ratings(sample, columns, title_column):
        columns = {**columns, "product_id": title_column}
    return describes_product(sample, columns, name) or holds_roles(sample, name)


def list_possible_summary_columns(sample: Sample, columns: Mapping[str, str]) -> list[str]:
    """The columns that `columns` leaves unused, and that hold free text which is not of another field by its name."""
    return [name for name in sample.list_unused_columns(columns) if _may_hold_titles(sample, columns, name)]


def _may_hold_titles(sample: Sample, columns: Mapping[str, str], name: str) -> bool:
    match, values = match_name(name), sample.get_present_values(name, "summary")
    if (match and match.field not in ("text", "summary")) or _REPLY_TERMS.intersection(split_terms(name)):
        return False
    is_identifier = is_majority(lambda value: bool(_IDENTIFIER.fullmatch(str(value))), values)
    if is_identifier or not fits_field(values, "summary") or fits_field(values, "time"):
        return False
    return not (describes_product(sample, columns, name) or holds_categories(sample, columns, name))


def has_titles_in_texts(sample: Sample, columns: Mapping[str, str]) -> bool:
    return "text" in columns and "summary" in columns and contains_titles(sample, columns["text"], columns["summary"])


def _complete_text_column(sample: Sample, matches: Mapping[str, NameMatch], columns: Mapping[str, str]) -> str | None:
    """The text's column joined with any positive and negative parts, or the other columns if it contains the title."""
    main_column = columns.get("text")
    part_columns = find_part_pair(sample.list_unused_columns(columns))
    part_values = [value for name in part_columns for value in sample.get_present_values(name, "text")]
    if not is_majority(lambda value: isinstance(value, list) or fits_field([value], "text"), part_values):
        part_columns = []  # counts of votes, or empty
    if main_column is None:
        return JOIN_SEPARATOR.join(part_columns) or None
    if not has_titles_in_texts(sample, columns):
        if not part_columns or contains_parts(sample, main_column, part_columns):
            return main_column
        return JOIN_SEPARATOR.join([main_column, *part_columns])
    other_columns = [
        name
        for name, match in matches.items()
        if match.field == "text" and name != main_column and contains_parts(sample, main_column, [name])
        if not contains_titles(sample, name, columns["summary"])
    ]
    return JOIN_SEPARATOR.join([*other_columns[:1], *part_columns]) or main_column


def check_candidate_count(candidate_count: int) -> None:
    if candidate_count > MAX_CANDIDATE_COLUMNS:
        raise UserInputError(
            f"{candidate_count:,} columns are named like a field; the limit is {MAX_CANDIDATE_COLUMNS}"
        )


def holds_personal_names(sample: Sample, name: str) -> bool:
    """Whether the customer column `name` holds people's names, among which a first name identifies no one."""
    match = match_name(name)
    if match is None or not _may_hold_personal_names(match):
        return False
    if match.terms & {"name", "nickname"}:
        return True
    return is_majority(
        lambda value: is_first_name(value) and not str(value).islower(), sample.get_present_values(name, "customer_id")
    )


def _may_hold_personal_names(match: NameMatch) -> bool:
    return match.field == "customer_id" and not match.is_opaque_id


def _drop_reply_columns(matches: dict[str, NameMatch]) -> dict[str, NameMatch]:
    """Beside "Review Content", Yotpo's "Comment Content" is the shop's reply, as "comment.content" beside "content"."""
    texts = [match for match in matches.values() if match.field == "text"]
    if any("comment" not in match.terms for match in texts):
        matches = {name: match for name, match in matches.items() if not name.startswith("comment.")}
    if not any("review" in match.terms for match in texts):
        return matches
    return {
        name: match
        for name, match in matches.items()
        if "comment" not in match.terms or "review" in match.terms or match.terms == {"comment"}
    }


def _choose_column(field: FieldName, candidates: list[_Candidate], previous_column: str | None) -> str | None:
    candidates = sorted(candidates, key=lambda candidate: candidate.priority)
    valid = [candidate for candidate in candidates if fits_field(candidate.values, field)]
    if not valid:
        # An empty column may have values after the sample.
        unconditional = [candidate for candidate in candidates if candidate.values and _is_unconditional(candidate)]
        empty = [candidate for candidate in candidates if not candidate.values]
        return next((candidate.name for candidate in unconditional + empty), None)
    # In a shop without titles, an empty "Review Title" is the field, and a "title" beside it is the product's.
    best_priority = min(candidate.match.priority[0] for candidate in valid)
    better_empty = [other for other in candidates if not other.values and other.match.priority[0] < best_priority]
    if better_empty and field in ("text", "summary", "rating"):
        return better_empty[0].name
    if any(candidate.name == previous_column for candidate in valid):
        return previous_column
    if field in ("customer_id", "product_id"):
        valid = _drop_sparse_ids(valid)

    best, *others = valid
    if alternatives := [other for other in others if _is_ambiguous(best, other)]:
        names = " or ".join(repr(candidate.name) for candidate in [best, *alternatives])
        raise UserInputError(f"{field} could be the column {names}; choose with --columns {field}=NAME")
    return best.name


def _choose_review_id_column(
    sample: Sample, matches: Mapping[str, NameMatch], columns: Mapping[str, str]
) -> str | None:
    """The first column that is named like a review's id, or else is named "id", and has one value for each text."""
    names = [name for name, match in matches.items() if match.field == "review_id"]
    names.sort(key=lambda name: matches[name].priority)
    bare_name = sample.find_column("id")
    if bare_name is not None and bare_name not in columns.values() and not _holds_row_numbers(sample, bare_name):
        names.append(bare_name)
    texts = sample.get_values(columns["text"]) if "text" in columns else [None] * len(sample.rows)
    for name in names:
        values = sample.get_values(name)
        pairs = {(str(value), str(text)) for value, text in zip(values, texts, strict=True) if value not in (None, "")}
        has_one_text_each = len({value for value, _ in pairs}) >= _MIN_DISTINCT_ID_FRACTION * len(pairs)
        if has_one_text_each and fits_field(sample.get_present_values(name, "review_id"), "review_id"):
            return name
    return None


def _holds_row_numbers(sample: Sample, name: str) -> bool:
    """Whether the column counts from 0 or 1, so that the next export may give a review another value."""
    values = [str(value) for value in sample.get_values(name)]
    return any(values == [str(start + index) for index in range(len(values))] for start in (0, 1))


def find_alias_columns(sample: Sample, customer_column: str | None) -> list[str]:
    """The other columns that may hold the id by which a shop erases a customer: any, or beside an id only e-mail."""
    matches = {name: match_name(name) for name in sample.paths if name != customer_column}
    return [
        name
        for name, match in matches.items()
        if match and match.field == "customer_id" and (customer_column is None or "email" in match.terms)
    ]


def _is_ambiguous(best: _Candidate, other: _Candidate) -> bool:
    """Whether `other`, whose priority is no higher, is as plausible as `best`."""
    if other.priority == best.priority:
        return other.values != best.values
    if best.match.field == "rating":  # a fractional rating may be the product's average
        return _has_fractions(best) and not _has_fractions(other)
    # Beside a longer "Full Review", "Review" may be the title.
    is_longer = _compute_total_length(other.values) > 2 * _compute_total_length(best.values)
    return best.match.terms == {"review"} and "review" in other.match.terms and is_longer


def _compute_total_length(values: Iterable[object]) -> int:
    return sum(len(str(value)) for value in values)


def _is_unconditional(candidate: _Candidate) -> bool:
    if normalize_name(candidate.name) in _UNCONDITIONAL_NAMES:
        return True
    # Small numbers are valid timestamps, but only the name suggests that they are.
    return "date" in candidate.match.terms and is_majority(is_number, candidate.values)


def _drop_sparse_ids(candidates: list[_Candidate]) -> list[_Candidate]:
    """Drops each column that has less than half as many values as another, unless that one holds people's names."""
    counts = [len(candidate.values) for candidate in candidates if not _may_hold_personal_names(candidate.match)]
    return [candidate for candidate in candidates if 2 * len(candidate.values) >= max(counts, default=0)]


def _has_fractions(candidate: _Candidate) -> bool:
    return is_majority(lambda value: bool((get_rating(value) or 0) % 1), candidate.values)


def _check_text_and_summary_order(sample: Sample, columns: Mapping[str, str]) -> None:
    """Flipkart's exports have the title under "Review" and the text under "Summary"."""
    text, summary = columns.get("text", ""), columns.get("summary", "")
    if (normalize_name(text), normalize_name(summary)) != ("review", "summary"):
        return
    text_length, summary_length = (
        _compute_total_length(sample.get_present_values(name, "text")) for name in (text, summary)
    )
    if len(sample.rows) > 1 and summary_length > text_length:
        raise UserInputError(
            f"the column {summary!r} has longer values than {text!r}, so it may be the text; pass "
            f"{format_columns_flag(text=summary, summary=text)} if it is, or else "
            f"{format_columns_flag(text=text, summary=summary)}"
        )
