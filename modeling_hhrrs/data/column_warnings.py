"""Warnings about the result of `match_columns`: a field that may have been missed, or taken from the wrong column."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice

from ..reviews import FieldName
from .column_matching import MAX_CANDIDATE_COLUMNS, Sample
from .column_values import fits_field, get_rating, is_flag, is_majority, is_missing, is_written_title
from .columns import format_columns_flag, match_name, split_terms
from .dates import is_number

_SUGGESTED_FIELDS: tuple[FieldName, ...] = ("customer_id", "product_id", "rating", "time")
_MAX_SUGGESTIONS = 3
# A column with one of these words describes a reply, a prediction, an aggregate or an order.
_UNRELATED_TERMS = frozenset(
    {
        *("reply", "replied", "response", "developer", "owner", "seller", "predicted", "balanced", "sentiment"),
        *("count", "total", "average", "avg", "helpful", "helpfulness", "vote", "votes", "likes", "upvotes"),
        *("price", "quantity", "index", "unnamed", "column", "order", "transaction", "reference", "first", "last"),
    }
)
_CUSTOMER_TERMS = frozenset({"customer", "username", "nickname", "email"})
_PRODUCT_TERMS = frozenset({"product", "category", "asin", "sku", "brand", "company", "store", "shop"})
_ID_TERMS = frozenset({"id", "code", "name", "handle", "title"})
_MIN_REPEATED_ROWS = 5


def find_column_warnings(sample: Sample, columns: Mapping[str, str], explicit_fields: Collection[str]) -> Iterator[str]:
    """Yields sentences for the user.

    Args:
        columns: The result of `match_columns`.
        explicit_fields: The fields whose column the user chose or disabled. They get no warning.
    """
    unused_names = list(islice((name for name in sample.paths if name not in columns.values()), MAX_CANDIDATE_COLUMNS))
    for field in _SUGGESTED_FIELDS:
        if field in explicit_fields or (field in columns and sample.get_present_values(columns[field], field)):
            continue
        similar_names = (name for name in unused_names if _resembles_field(sample, name, field))
        if names := list(islice(similar_names, _MAX_SUGGESTIONS)):
            flags = " or ".join(format_columns_flag(**{field: name}) for name in names)
            listed = " or ".join(map(repr, names))
            yield f"No column is read as {field}, but {listed} may hold it. To use it, pass {flags}."
        elif name := next((name for name in unused_names if _has_unreadable_values(sample, name, field)), None):
            yield (
                f"No column is read as {field}: the values of {name!r} are not valid for it. "
                f"To see why, pass {format_columns_flag(**{field: name})}."
            )

    if "rating" in columns and "rating" not in explicit_fields:
        name = sample.find_column("rating") or ""
        if name in unused_names and is_majority(_is_unreadable_rating, sample.get_present_values(name, "rating")):
            yield (
                f"The column {columns['rating']!r} is read as rating, because {name!r} does not hold ratings. "
                "To choose, pass --columns rating=NAME."
            )

    for field in ("text", "summary", "customer_id"):
        if field in columns and field not in explicit_fields and describes_product(sample, columns, field):
            yield (
                f"The column {columns[field]!r} is read as {field}, but it has one value for each product, so it may "
                f"describe the product. If it does, pass --columns {field}=NAME, where NAME may be empty."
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


def list_possible_summary_columns(sample: Sample, columns: Mapping[str, str]) -> list[str]:
    """The columns that `columns` leaves unused, and that hold text which is not of another field by its name."""
    matches = {name: match_name(name) for name in sample.paths if name not in columns.values()}
    return [
        name
        for name, match in matches.items()
        if (match is None or match.field in ("text", "summary"))
        and fits_field(sample.get_present_values(name, "summary"), "summary")
    ]


def _has_unreadable_values(sample: Sample, name: str, field: FieldName) -> bool:
    """Whether the name of an unused column denotes `field`. "Published" and "Buyer" are often flags instead."""
    match = match_name(name)
    if match is None or match.field != field:
        return False
    return any(not is_flag(value) for value in sample.get_present_values(name, field))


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
    if other_terms.intersection(terms) or terms[-1] not in _ID_TERMS - {"code", "title"}:
        return False
    # A review's own id never repeats.
    is_review_id = terms[-1] == "id" and set(terms[:-1]) <= {"review", "comment", "feedback"}
    return not is_review_id or 2 * len(set(map(str, values))) <= len(values)


def describes_product(sample: Sample, columns: Mapping[str, str], field: FieldName) -> bool:
    """Whether the column of `field` is one-to-one with the products, over several reviews of a product."""
    if "product_id" not in columns:
        return False
    pairs = [
        (str(product), str(value))
        for product, value in zip(
            sample.get_values(columns["product_id"]), sample.get_values(columns[field]), strict=True
        )
        if not is_missing(product, "product_id") and is_written_title(value)
    ]
    distinct_counts = {len(set(pairs)), len({product for product, _ in pairs}), len({value for _, value in pairs})}
    return len(distinct_counts) == 1 and len(pairs) >= max(2 * len(set(pairs)), _MIN_REPEATED_ROWS)
