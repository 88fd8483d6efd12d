"""Tests, on a sample, of whether a column holds something other than what its name suggests."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping

from .column_values import get_rating, is_missing, is_written_title
from .columns import normalize_name
from .sample import Sample

_MIN_ROW_COUNT = 5
_NEARLY_ALL = 0.9
_MIN_ROLE_WORD_COUNT = 3
_MIN_TEXTS_PER_CATEGORY = 5


def describes_product(sample: Sample, columns: Mapping[str, str], name: str) -> bool:
    """Whether the column `name` has one value for all reviews of a product, as a book's title and its author have."""
    if "product_id" not in columns:
        return False
    values = sample.get_values(name)
    texts = sample.get_values(columns["text"]) if columns.get("text", name) != name else range(len(values))
    values_by_product: dict[str, dict[str, str]] = defaultdict(dict)  # by text, so that copies count once
    for product, text, value in zip(sample.get_values(columns["product_id"]), texts, values, strict=True):
        if not is_missing(product, "product_id") and is_written_title(value) and not is_missing(value, "customer_id"):
            values_by_product[str(product)][str(text)] = str(value)
    groups = [Counter(by_text.values()) for by_text in values_by_product.values() if len(by_text) > 1]
    row_count = sum(group.total() for group in groups)
    constant_groups = [group for group in groups if len(group) == 1]
    distinct_count = len({value for group in constant_groups for value in group})
    # A reader's own export has each book once, so only the columns' names show whose title and author these are.
    is_book_attribute = name.lower() in ("title", "author") and normalize_name(columns["product_id"]) == "bookid"
    return (
        (row_count >= _MIN_ROW_COUNT or is_book_attribute)
        and sum(group.total() for group in constant_groups) >= _NEARLY_ALL * row_count
        and distinct_count >= min(len(constant_groups), 2)  # one value for all products describes none of them
    )


def repeats_across_ratings(sample: Sample, columns: Mapping[str, str], name: str) -> bool:
    """Whether nearly all values repeat, most of them on both low and high ratings, as only products' names do."""
    if "rating" not in columns:
        return False
    ratings_by_value = defaultdict(list)
    for value, rating in zip(
        sample.get_values(name), map(get_rating, sample.get_values(columns["rating"])), strict=True
    ):
        if rating and is_written_title(value):
            ratings_by_value[value].append(rating)
    row_count = sum(map(len, ratings_by_value.values()))
    groups = [ratings for ratings in ratings_by_value.values() if len(ratings) > 1]
    mixed_count = sum(len(ratings) for ratings in groups if max(ratings) >= 2 * min(ratings) + 1)
    return (
        row_count >= _MIN_ROW_COUNT and sum(map(len, groups)) >= _NEARLY_ALL * row_count and 2 * mixed_count > row_count
    )


def holds_categories(sample: Sample, columns: Mapping[str, str], name: str) -> bool:
    """Whether the column `name` has a few values for many texts, as a country, a status or a size has."""
    if "text" not in columns:
        return False
    pairs = zip(sample.get_values(columns["text"]), sample.get_values(name), strict=True)
    values_by_text = {
        str(text): str(value) for text, value in pairs if not is_missing(value, "summary") and is_written_title(value)
    }
    return 0 < _MIN_TEXTS_PER_CATEGORY * len(set(values_by_text.values())) <= len(values_by_text)


def holds_roles(sample: Sample, name: str) -> bool:
    """Whether the values are descriptions that share a word, as "Former Employee - Baker" and "Current Employee"."""
    values = {str(value) for value in sample.get_present_values(name, "customer_id")}
    phrases = [re.sub(r"[()]", " ", value.lower()).split() for value in values if not re.search(r"\d", value)]
    # The first word does not count, since a scraper leaves "by" before each name.
    word_counts = Counter(word for words in phrases for word in set(words[1:]) if word.isalpha())
    long_count = sum(len(words) >= _MIN_ROLE_WORD_COUNT for words in phrases)
    is_word_shared = max(word_counts.values(), default=0) >= max(0.8 * len(values), 2)
    return is_word_shared and 2 * long_count >= len(values)


def contains_titles(sample: Sample, text_column: str, summary_column: str) -> bool:
    """Whether nearly every text has its title as a sentence or a line, as when an export has concatenated the two."""
    pairs = [
        (text, title.strip())
        for text, title in zip(sample.get_values(text_column), sample.get_values(summary_column), strict=True)
        if isinstance(text, str) and text and isinstance(title, str) and is_written_title(title)
    ]
    return len(pairs) >= _MIN_ROW_COUNT and sum(_contains_title(*pair) for pair in pairs) >= _NEARLY_ALL * len(pairs)


def _contains_title(text: str, title: str) -> bool:
    """A title that only shares its words with a longer sentence does not count."""
    _, found, remainder = text.partition(title)
    next_character = remainder.lstrip(" ")[:1]
    return bool(found) and not (title[-1].isalnum() and (next_character.islower() or next_character.isdigit()))


def contains_parts(sample: Sample, text_column: str, part_columns: list[str]) -> bool:
    """Whether nearly every value of `part_columns` is also in its row's `text_column`."""
    texts = sample.get_values(text_column)
    is_contained = [
        part.strip() in str(text)
        for name in part_columns
        for text, part in zip(texts, sample.get_values(name), strict=True)
        if isinstance(part, str) and not is_missing(part, "text")
    ]
    return bool(is_contained) and sum(is_contained) >= _NEARLY_ALL * len(is_contained)
