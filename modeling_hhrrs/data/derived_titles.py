"""Finds the titles that a site has filled in: the product's name, or a word for the score."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping

from ..review_cleaning import clean_title
from .column_values import Row, get_rating, get_value, is_written_title
from .columns import denotes_field
from .sample import Sample

# Booking.com's words on its scale of 10, with the middle of each one's range. They need no repetition to be found.
_SCORE_WORDS = {
    **{"exceptional": 10, "superb": 9, "wonderful": 9, "awesome": 9, "fabulous": 8.5, "excellent": 8.5},
    **{"very good": 8, "good": 7, "pleasant": 6, "passable": 5, "fair": 5, "okay": 5},
    **{"disappointing": 4, "poor": 3, "very poor": 2, "bad": 1},
}
_MIN_SCORE_WORD_COUNT = 5
_MIN_PRODUCT_NAME_COUNT = 3
# Of a file's or a rating's titles. Customers' own most frequent titles have a few per cent each.
_MIN_FRACTION = 0.2


class DerivedTitles:
    """Classifies the titles of one part of a source.

    Args:
        columns: The result of `match_columns`, which has a summary.
        read_rows: Reads the entire part. It is called only if the sample has products whose title repeats.
        infers_words: Whether to find score words by their distribution too, and not only the known ones.
    """

    def __init__(
        self, sample: Sample, columns: Mapping[str, str], read_rows: Callable[[], Iterable[Row]], infers_words: bool
    ) -> None:
        self._sample, self._columns = sample, columns
        self._name_paths = [
            path
            for name, path in sample.paths.items()
            if name != columns["summary"] and denotes_field(name, "product_id")
        ]
        self._score_words = self._find_score_words(infers_words) if "rating" in columns else set()
        self.inferred_words = sorted(self._score_words - _SCORE_WORDS.keys())
        self._product_names: dict[str, int] = {}
        if "product_id" in columns:
            repeated_count = sum(self._find_product_names(sample.rows).values())
            if repeated_count >= _MIN_FRACTION * len(sample.rows):
                self._product_names = self._find_product_names(read_rows())

    def classify_title(self, title: str, row: Row) -> str | None:
        """Returns "score_word" or "product_name" for such a clean `title` of `row`, and None for any other."""
        key = title.casefold()
        if key in self._score_words:
            return "score_word"
        for path in self._name_paths:
            # An id is shorter than most titles, so comparing lengths spares cleaning it.
            if isinstance(name := get_value(row, path), str) and len(name) >= len(title) and _get_key(name) == key:
                return "product_name"
        return "product_name" if key in self._product_names else None

    def _iterate_titles(self, rows: Iterable[Row], field: str) -> Iterator[tuple[str, object, Row]]:
        """Each written title's key, with its row's value of `field`, and its row."""
        title_path, path = (self._sample.paths[self._columns[name]] for name in ("summary", field))
        for row in rows:
            if is_written_title(title := get_value(row, title_path)):
                yield _get_key(str(title)), get_value(row, path), row

    def _find_product_names(self, rows: Iterable[Row]) -> dict[str, int]:
        """The titles that one product alone has, on half of its reviews or more, with their counts."""
        text_path = self._sample.get_first_path(self._columns["text"])
        reviews = {
            (title, str(product), hash(str(get_value(row, text_path))))
            for title, product, row in self._iterate_titles(rows, "product_id")
        }
        title_counts = Counter(title for title, _, _ in reviews)
        product_counts = Counter(product for _, product, _ in reviews)
        return {
            title: count
            for (title, product), count in Counter((title, product) for title, product, _ in reviews).items()
            if count == title_counts[title] >= _MIN_PRODUCT_NAME_COUNT and 2 * count >= product_counts[product]
            if len(product_counts) > 1
        }

    def _find_score_words(self, infers_words: bool) -> set[str]:
        """The titles that follow from the rating, if the file has such titles for three ratings or more."""
        ratings_by_title: dict[str, list[float]] = defaultdict(list)
        for title, value, _ in self._iterate_titles(self._sample.rows, "rating"):
            if rating := get_rating(value):
                ratings_by_title[title].append(rating)
        rating_counts = Counter(math.floor(rating) for ratings in ratings_by_title.values() for rating in ratings)
        is_out_of_ten = max(rating_counts, default=0) > 5
        tolerance = 1 if is_out_of_ten else 0

        scores: dict[str, float] = {}
        for title, ratings in ratings_by_title.items():
            is_known = is_out_of_ten and title in _SCORE_WORDS
            score = _SCORE_WORDS[title] if is_known else statistics.median_low(ratings)
            min_count = max(_MIN_SCORE_WORD_COUNT, _MIN_FRACTION * rating_counts[math.floor(score)])
            near_count = sum(abs(rating - score) <= tolerance for rating in ratings)
            if (is_known or (infers_words and len(ratings) >= min_count)) and near_count >= 0.8 * len(ratings):
                scores[title] = score
        fraction = sum(len(ratings_by_title[title]) for title in scores) / max(rating_counts.total(), 1)
        # Where a five-star shop has no other titles, its customers have selected these from a list.
        if len(set(scores.values())) < 3 or fraction < _MIN_FRACTION or (fraction > 0.95 and not is_out_of_ten):
            return set()
        return scores.keys() | (_SCORE_WORDS.keys() if is_out_of_ten else set())


def _get_key(title: str) -> str:
    return clean_title(title).casefold()
