import random
import shutil
import sqlite3
import stat
from contextlib import closing, suppress
from datetime import datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.stores import create_review, list_values, open_store

from modeling_hhrrs.data.identity import AmbiguousReviewError
from modeling_hhrrs.data.review_table import clean_for_storage
from modeling_hhrrs.reviews import ENTITY_TYPES, UserInputError
from modeling_hhrrs.serving.store import ReviewStore
from modeling_hhrrs.store.file import StoreError

# Few values, so that replacements, copies and anonymous reviews are common.
review_strategy = st.fixed_dictionaries(
    {
        "customer_id": st.sampled_from(["a", "b", None]),
        "review_id": st.sampled_from([None, None, "r1", "r2"]),
        "product_id": st.sampled_from(["x", "y"]),
        "summary": st.sampled_from([None, "Title"]),
        "text": st.sampled_from(["Good", "good!", "Bad", "Fine"]),
        "rating": st.sampled_from([None, 4, 5]),
        "time": st.sampled_from([None, datetime(2020, 1, 1), datetime(2020, 1, 2, 3, 4, 5, 678901)]),
    }
).map(clean_for_storage)
change_strategy = st.one_of(
    st.tuples(st.sampled_from(["add_reviews", "delete_reviews"]), st.lists(review_strategy, min_size=1, max_size=3)),
    st.tuples(st.just("delete_customer"), st.sampled_from(["a", "b"])),
)


def dump_table(table):
    return {
        (entity_type, entity_id): sorted(table.reviews_of(entity_type, entity_id), key=repr)
        for entity_type in ENTITY_TYPES
        for entity_id in table.list_ids(entity_type)
    }


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store.sqlite"


@settings(max_examples=60)
@given(st.lists(review_strategy, max_size=8), st.lists(change_strategy, min_size=1, max_size=6))
def test_reopened_store_reproduces_the_table(tmp_path_factory, history, changes):
    path = tmp_path_factory.mktemp("store") / "store.sqlite"
    with open_store(path, history) as store:
        for method_name, argument in changes:
            with suppress(AmbiguousReviewError):
                getattr(store, method_name)(argument)
        expected = dump_table(store.table)
    with open_store(path, history) as store:
        assert dump_table(store.table) == expected


def test_replacement_without_a_time_keeps_the_original_time(path):
    with open_store(path, [create_review("ann", "Loud", time="2020-01-01")]) as store:
        store.add_reviews([create_review("ann", "Loud", rating=2)])
        assert (list_values(store, "rating"), list_values(store, "time")) == ([2], [datetime(2020, 1, 1)])


def test_tombstones_hide_rows_of_a_later_export_but_not_reviews_added_afterwards(path):
    with open_store(path) as store:
        store.delete_customer("ann")
        store.delete_reviews([create_review("bob", "Deleted")])
        store.add_reviews([create_review("ann", "Added afterwards")])
    history = [create_review("ann", "Erased"), create_review("bob", "Deleted"), create_review("bob", "Kept")]
    with open_store(path, history) as store:
        assert list_values(store, "text") == ["Kept", "Added afterwards"]


def test_erased_customer_leaves_no_text_or_id_in_any_file(path):
    rng = random.Random(0)
    reviews = [
        create_review(f"customer-{index % 40}.", f"{index} " + f"text-{index % 40}." * rng.randint(1, 100))
        for index in range(1200)
    ]
    with open_store(path) as store:
        store.add_reviews(reviews)
        store.add_reviews([review | {"rating": 1} for review in reviews[::3]])
        for index in range(20):  # enough deletions to rebalance pages
            assert store.delete_customer(f"customer-{index}.") == 30
            content = b"".join(file.read_bytes() for file in path.parent.iterdir())
            assert f"customer-{index}.".encode() not in content and f"text-{index}.".encode() not in content
    assert b"text-39." in content


@pytest.mark.parametrize("is_replaced", [False, True])
def test_deleted_or_replaced_text_remains_in_no_file(path, is_replaced):
    rng = random.Random(0)
    reviews = [create_review("ann", f"text-{index}." * rng.randint(1, 100), review_id=index) for index in range(300)]
    with open_store(path) as store:
        store.add_reviews(reviews)
        for index in rng.sample(range(300), 100):
            if is_replaced:
                store.add_reviews([reviews[index] | {"text": "edited"}])
            else:
                store.delete_reviews([reviews[index]])
            assert not any(f"text-{index}.".encode() in file.read_bytes() for file in path.parent.iterdir())


def replace_byte(content, marker):
    index = content.index(marker) + len(marker) - 1
    return content[:index] + b"\xff" + content[index + 1 :]


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda content: content[:-100], id="truncated"),
        pytest.param(lambda content: content[:-4096], id="a missing page"),
        pytest.param(lambda content: b"", id="emptied"),
        pytest.param(lambda content: replace_byte(content, b"Secret"), id="a byte of a text"),
        pytest.param(lambda content: replace_byte(content, b'"customer_key":1'), id="a byte of an erasure"),
    ],
)
def test_a_damaged_store_is_refused_unchanged_and_quotes_nothing(path, damage):
    with open_store(path) as store:
        store.add_reviews([create_review("zebulon", "Secret words")])
        for index in range(40):
            store.delete_customer(f"customer-{index}")
    path.write_bytes(content := damage(path.read_bytes()))
    with pytest.raises(UserInputError, match="is damaged") as error:
        ReviewStore(path)
    assert "words" not in str(error.value) and "zebulon" not in str(error.value) and path.read_bytes() == content


def test_description_says_whether_the_store_is_new_and_what_it_holds(path):
    with open_store(path) as store:
        assert store.description == "new and empty"
        store.add_reviews([create_review("ann", "Loud"), create_review("ann", "Quiet"), create_review("bob", "Hums")])
        store.delete_customer("bob")
    with open_store(path) as store:
        assert store.description == "posted reviews 2, deleted reviews 1, erased customers 1"


def test_store_is_readable_by_its_owner_only(path):
    with open_store(path):
        assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_store_can_be_opened_by_one_server_at_a_time(path):
    with open_store(path), pytest.raises(UserInputError, match="in use by another server"):
        ReviewStore(path)


def test_store_inside_a_model_directory_is_refused_also_through_a_symlink(trained, tmp_path):
    model_directory = shutil.copytree(trained, tmp_path / "model")
    (model_directory / "data").mkdir()
    (tmp_path / "link").symlink_to(model_directory / "data")
    for path in model_directory / "store.sqlite", tmp_path / "link/store.sqlite":
        with pytest.raises(UserInputError, match="inside the model directory"):
            ReviewStore(path)
        assert not path.exists()


def test_other_files_are_refused_and_left_unchanged(tmp_path):
    database, export = tmp_path / "shop.sqlite", tmp_path / "reviews.csv"
    with closing(sqlite3.connect(database)) as connection:
        connection.execute("CREATE TABLE reviews (text)")
    export.write_text("text\nLoud\n" * 100)
    for path in database, export:
        content = path.read_bytes()
        with pytest.raises((UserInputError, StoreError), match=path.name):
            ReviewStore(path)
        assert path.read_bytes() == content


def test_stored_rating_outside_the_models_scale_is_refused_on_loading(path):
    with open_store(path, rating_scale=10) as store:
        store.add_reviews([create_review("ann", "Loud", rating=9)])
    with pytest.raises(UserInputError, match="rating 9 is outside"), open_store(path):
        pass
