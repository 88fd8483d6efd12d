"""The starter corpus: model-written English reviews, from which a model learns summaries where its data have few."""

from pathlib import Path

import pyarrow as pa

from ..configuration_hhrrs import HHRRSConfig
from ..data.reading import read_table
from ..data.tables import count_values

STARTER_CORPUS_PATH = Path(__file__).with_suffix(".jsonl")
STARTER_RATING_SCALE = 5
STARTER_LANGUAGE = "en"
# From this many summaries of the user's own, the corpus is left out. docs/results.md has the evidence.
SUFFICIENT_SUMMARY_COUNT = 1000


def read_starter_corpus(rating_scale: int = STARTER_RATING_SCALE) -> pa.Table:
    """Reads the corpus, with its ratings spread over `rating_scale`. It has no ids, so it can enter no history."""
    reviews = read_table(STARTER_CORPUS_PATH)
    levels = (reviews["rating"].to_numpy() - 1) / (STARTER_RATING_SCALE - 1)
    ratings = 1 + (levels * (rating_scale - 1)).round().astype(int)
    return reviews.set_column(reviews.schema.get_field_index("rating"), "rating", pa.array(ratings, pa.int64()))


def has_few_summaries(config: HHRRSConfig, is_trained: bool, reviews: pa.Table) -> bool:
    """Returns whether a model with `config` will have learnt too few of the user's summaries after `reviews`."""
    if is_trained and not config.is_rating_only and config.own_summary_count is None:
        return False  # it has learnt summaries without the corpus, which would now override their style
    return (config.own_summary_count or 0) + count_values(reviews, "summary") < SUFFICIENT_SUMMARY_COUNT
