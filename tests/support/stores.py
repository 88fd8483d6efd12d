"""A store that is opened on an export, as the server opens it."""

from contextlib import closing, contextmanager

import pyarrow as pa

from modeling_hhrrs.data.read_options import ReadOptions
from modeling_hhrrs.data.reading import Reader
from modeling_hhrrs.data.review_table import clean_for_storage
from modeling_hhrrs.serving.store import ReviewStore


@contextmanager
def open_store(path, export=(), rating_scale=5):
    with closing(ReviewStore(path)) as store:
        reader = Reader(export, ReadOptions(alias_columns=store.alias_columns))
        table = pa.concat_tables(map(reader.read_part_table, reader.source.parts))
        store.load_table(table, rating_scale, reader.columns)
        yield store


def create_review(customer_id, text, **fields):
    return clean_for_storage({"customer_id": customer_id, "product_id": "amp", "text": text} | fields)


def list_values(store, field, product_id="amp"):
    """The `field` of each review in a product's history, oldest first."""
    return [review.get(field) for review in store.table.reviews_of("product", product_id)]
