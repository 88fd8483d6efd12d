"""Warnings about the result of `match_columns`: a field that may have been missed, or taken from the wrong column."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice

from ..reviews import FieldName
from .column_contents import describes_product
from .column_matching import MAX_CANDIDATE_COLUMNS, has_titles_in_texts, holds_other_content
from .column_values import fits_field, get_rating, is_flag, is_majority
from .columns import denotes_field, format_columns_flag, match_name, split_terms
from .dates import is_number
from .sample import Sample

_SUGGESTED_FIELDS: tuple[FieldName, ...] = ("customer_id", "product_id", "rating", "time")
_MAX_SUGGESTIONS = 3
# A column with one of these words describes a reply, a prediction, an aggregate or an order.
_UNRELATED_TERMS = frozenset(
    {
        *("reply", "replied", "response", "developer", "owner", "seller", "predicted", "balanced", "sentiment"),
        *("count", "total", "average", "avg", "helpful", "helpfulness", "vote", "votes", "likes", "upvotes"),
        *("price", "quantity", "index", "unnamed", "column", "order", "transaction", "reference", "first", "last"),
        *("locale", "language", "country", "city"),
    }
)
_CUSTOMER_TERMS = frozenset({"customer", "username", "nickname", "email"})
_PRODUCT_TERMS = frozenset({"product", "category", "asin", "sku", "brand", "company", "store", "shop"})
_ID_TERMS = frozenset({"id", "code", "name", "handle", "title"})


def find_column_warnings(sample: Sample, columns: Mapping[str, str], explicit_fields: Collection[str]) -> Iterator[str]:
    """Yields sentences for the user.

    Args:
        columns: The result of `match_columns`.
        explicit_fields: The fields whose column the user chose or disabled. They get no warning.
    """
    unused_names = []
    for name in sample.list_unused_columns(columns)[:MAX_CANDIDATE_COLUMNS]:
        if (match := match_name(name)) is None or not holds_other_content(sample, columns, name, match):
            unused_names.append(name)
        elif match.field not in (*columns, *explicit_fields):
            yield (
                f"The column {name!r} is not read as {match.field}, since it describes the product or a role. "
                f"To use it, pass {format_columns_flag(**{match.field: name})}."
            )

    for field in _SUGGESTED_FIELDS:
        if field in explicit_fields or (field in columns and sample.get_present_values(columns[field], field)):
            continue
        similar_names = (name for name in unused_names if _resembles_field(sample, name, field))
        if names := list(islice(similar_names, _MAX_SUGGESTIONS)):
            flags = " or ".join(format_columns_flag(**{field: name}) for name in names)
            listed = " or ".join(map(repr, names))
            yield f"No column is read as {field}, but {listed} may hold it. To use it, pass {flags}."
        elif column := next((name for name in unused_names if _has_unreadable_values(sample, name, field)), None):
            yield (
                f"No column is read as {field}: the values of {column!r} are not valid for it. "
                f"To see why, pass {format_columns_flag(**{field: column})}."
            )

    if "rating" in columns and "rating" not in explicit_fields:
        name = sample.find_column("rating") or ""
        if name in unused_names and is_majority(_is_unreadable_rating, sample.get_present_values(name, "rating")):
            yield (
                f"The column {columns['rating']!r} is read as rating, because {name!r} does not hold ratings. "
                "To choose, pass --columns rating=NAME."
            )

    if "customer_id" in columns and "customer_id" not in explicit_fields:
        yield from _find_sparse_customer_warning(sample, columns["customer_id"], unused_names)

    if "text" in columns and "text" not in explicit_fields:
        if describes_product(sample, columns, columns["text"]):
            yield (
                f"The column {columns['text']!r} is read as text, but it has one value for each product, so it may "
                "describe the product. If it does, pass --columns text=NAME."
            )
        elif has_titles_in_texts(sample, columns):
            yield f"Nearly every text in {columns['text']!r} contains its title, which inflates every score."


def _find_sparse_customer_warning(sample: Sample, customer_column: str, unused_names: Sequence[str]) -> Iterator[str]:
    """Yields a sentence if other columns name over twice as many reviews' customers."""
    value_count = len(sample.get_present_values(customer_column, "customer_id"))
    if not 0 < 2 * value_count < len(sample.rows):
        return
    names = [
        name
        for name in unused_names
        if len(sample.get_present_values(name, "customer_id")) > 2 * value_count
        and _resembles_field(sample, name, "customer_id")
        and ((match := match_name(name)) is None or match.field == "customer_id")
    ][:_MAX_SUGGESTIONS]
    if names:
        yield (
            f"The column {customer_column!r} is read as customer_id, but it has a value in only {value_count:,} of the "
            f"first {len(sample.rows):,} rows. To use another, pass "
            f"{' or '.join(format_columns_flag(customer_id=name) for name in names)}."
        )


def find_disabled_column_warnings(sample: Sample, disabled_fields: Collection[str]) -> Iterator[str]:
    """Yields a sentence for each of a model's `disabled_fields` that `sample` has a column for."""
    for name in sample.paths if disabled_fields else ():
        match = match_name(name)
        if match and match.field in disabled_fields and sample.get_present_values(name, match.field):
            yield (
                f"The column {name!r} is not read, because the model was trained with --columns {match.field}=. "
                f"To use it, pass {format_columns_flag(**{match.field: name})}."
            )


def _has_unreadable_values(sample: Sample, name: str, field: FieldName) -> bool:
    """Whether the name of an unused column denotes `field`. "Published" and "Buyer" are often flags instead."""
    if not denotes_field(name, field):
        return False
    values = sample.get_present_values(name, field)
    return not fits_field(values, field) and not all(map(is_flag, values))


def _is_unreadable_rating(value: object) -> bool:
    return isinstance(value, str) and get_rating(value) is None


def _resembles_field(sample: Sample, name: str, field: FieldName) -> bool:
    terms = [term for term in split_terms(name) if term != "optional"]
    if _UNRELATED_TERMS.intersection(terms) or not fits_field(values := sample.get_present_values(name, field), field):
        return False
    if field == "rating":
        return bool({"rating", "score"}.intersection(terms)) or _resembles_ratings(values)
    if field == "time":
        return bool({"date", "at", "utc"}.intersection(terms)) or not is_majority(is_number, values)
    if field == "customer_id" and is_majority(lambda value: "@" in str(value) and " " not in str(value), values):
        return True
    return bool(terms) and _resembles_id(terms, values, field)


def _resembles_ratings(values: Sequence[object]) -> bool:
    """Whether most `values` have a unit, as in "4/5", or all are integers that span the scale 1-5."""
    if not is_majority(is_number, values):
        return True
    ratings = set(map(get_rating, values))
    return 5 in ratings and len(ratings) > 1 and ratings <= {1, 2, 3, 4, 5}


def _resembles_id(terms: Sequence[str], values: Sequence[object], field: FieldName) -> bool:
    own_terms, other_terms = _CUSTOMER_TERMS, _PRODUCT_TERMS
    if field == "product_id":
        own_terms, other_terms = other_terms, own_terms
    if own_terms.intersection(terms):
        # "Reviewer Language" and "Product Category" end in an attribute.
        return terms[-1] in _ID_TERMS or terms[-1] in own_terms
    if terms == ["name"]:
        return _holds_people(values) == (field == "customer_id")
    if other_terms.intersection(terms) or terms[-1] not in _ID_TERMS - {"code", "title"}:
        return False
    # A review's own id never repeats.
    is_review_id = terms[-1] == "id" and set(terms[:-1]) <= {"review", "comment", "feedback"}
    return not is_review_id or 2 * len(set(map(str, values))) <= len(values)


def _holds_people(values: Sequence[object]) -> bool:
    """Whether the values of a column "name" are short, have no digits and seldom repeat, unlike products' names."""
    is_short = is_majority(lambda value: len(str(value).split()) <= 3 and not re.search(r"\d", str(value)), values)
    return is_short and 3 * len(set(map(str, values))) > len(values)
