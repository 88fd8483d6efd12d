"""Finds the values of a customer column that many people share, such as a site's word for a guest."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from math import comb

from ..review_cleaning import clean_id
from .column_values import Row, get_value
from .columns import match_name
from .sample import Sample

_LETTERS_AND_SPACES = re.compile(r"(?:[^\W\d_]|[ .'-])+")
_MIN_DISTINCT_COUNT = 20
_MIN_SINGLE_FRACTION = 0.75
_MIN_OUTLIER_COUNT, _MIN_OUTLIER_FRACTION = 10, 0.01
_MIN_REPEAT_COUNT, _MIN_REPEAT_FRACTION = 2, 0.1
_MIN_EXPECTED_COLLISIONS = 4


def may_have_shared_names(sample: Sample, name: str) -> bool:
    """Whether the customer column `name` is no column of ids or addresses, by its name and by its values."""
    match = match_name(name)
    if match is not None and match.is_opaque_id:
        return False
    return any(isinstance(value, str) and _LETTERS_AND_SPACES.fullmatch(value) for value in sample.get_values(name))


def find_shared_names(sample: Sample, columns: Mapping[str, str], rows: Iterable[Row]) -> set[str]:
    """The stripped values of the customer column in `rows` that are not one person's."""
    customer_path = sample.paths[columns["customer_id"]]
    text_path = sample.get_first_path(columns["text"])
    product_path = sample.paths[columns["product_id"]] if "product_id" in columns else None
    products_by_review: dict[tuple[str, int], str | None] = {}  # so that copies count once
    for row in rows:
        if isinstance(name := get_value(row, customer_path), str) and name.strip():
            product = get_value(row, product_path) if product_path else None
            products_by_review[name.strip(), hash(str(get_value(row, text_path)))] = clean_id(product, "product")
    counts = Counter(name for name, _ in products_by_review)
    repeated_names = [name for name, count in counts.items() if count > 1 and _LETTERS_AND_SPACES.fullmatch(name)]

    shared_names = set()
    # Among names such as "Signe Holmgaard", a repeated word in lower case is the site's or a first name.
    if sum(name.istitle() for name in counts) > 0.6 * len(counts):
        shared_names |= {name for name in repeated_names if name.isalpha() and name.islower()}
    # Where most customers review once, no one writes 1% of all reviews, or reviews the same products again and again.
    single_count = sum(count == 1 for count in counts.values())
    if len(counts) >= _MIN_DISTINCT_COUNT and single_count >= _MIN_SINGLE_FRACTION * len(counts):
        pair_counts = Counter((name, product) for (name, _), product in products_by_review.items() if product)
        repeat_counts: Counter[str] = Counter()
        for (name, _), count in pair_counts.items():
            repeat_counts[name] += count - 1
        # A guest's word would coincide on a product by chance, so one that never does is a prolific customer.
        product_counts = Counter(filter(None, products_by_review.values()))
        collision_rate = sum(comb(count, 2) for count in product_counts.values()) / comb(counts.total(), 2)
        prolific_names = {
            name
            for name in repeated_names
            if not repeat_counts[name] and collision_rate * comb(counts[name], 2) >= _MIN_EXPECTED_COLLISIONS
        }
        min_outlier_count = max(_MIN_OUTLIER_COUNT, _MIN_OUTLIER_FRACTION * counts.total())
        shared_names |= {
            name
            for name in repeated_names
            if counts[name] >= min_outlier_count
            or repeat_counts[name] >= max(_MIN_REPEAT_COUNT, _MIN_REPEAT_FRACTION * counts[name])
        } - prolific_names
    return shared_names
