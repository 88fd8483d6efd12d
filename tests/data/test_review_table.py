import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pytest
from support.factories import generate_reviews

from modeling_hhrrs import ReviewTable
from modeling_hhrrs.review_cleaning import clean_review
from modeling_hhrrs.reviews import UserInputError


def create_dated_review(customer_id, text, day):
    return {"customer_id": customer_id, "product_id": "p", "text": text, "time": f"2020-01-0{day}"}


def list_texts(table, entity_type="product", entity_id="p"):
    return [review["text"] for review in table.reviews_of(entity_type, entity_id)]


@pytest.fixture
def table():
    rows = [(1, "one", 1), (1, "three", 3), (2, "other", 4), (None, "anonymous", 5)]
    return ReviewTable([create_dated_review(*row) for row in rows])


def test_add_inserts_in_order_of_time_which_defaults_to_now(table):
    table.add({"customer_id": 1, "text": "now"})
    table.add(create_dated_review("1", "two", 2))
    assert list_texts(table, "customer", 1) == ["one", "two", "three", "now"]


def test_add_replaces_a_copy(table):
    table.add(create_dated_review(1, "One!", 1) | {"rating": 5})
    assert list_texts(table, "customer", 1) == ["One!", "three"]
    assert table.reviews_of("customer", 1)[0]["rating"] == 5


def test_a_review_id_names_a_review_whatever_its_text(table):
    table.add(create_dated_review(3, "first", 6) | {"review_id": "r1"})
    table.add({"review_id": "r1", "product_id": "p", "text": "edited"})
    assert list_texts(table, "customer", 3) == ["edited"]
    query = clean_review({"review_id": "r1", "customer_id": 3, "text": "edited once more, in other words"})
    assert table.attach_histories(query, 3)["customer_history"] == []
    table.remove({"review_id": "r1"})
    assert list_texts(table, "customer", 3) == []


def test_a_text_on_two_products_is_in_both_histories_and_once_in_the_customers():
    table = ReviewTable([create_dated_review(1, "Works great.", 1) | {"product_id": name} for name in "pq"])
    histories = table.attach_histories(clean_review({"customer_id": 1, "product_id": "q", "text": "new"}), 3)
    assert [len(histories[name]) for name in ("customer_history", "product_history")] == [1, 1]
    table.remove({"customer_id": 1, "product_id": "p", "text": "works great"})
    assert [list_texts(table, "product", name) for name in "pq"] == [[], ["Works great."]]


def test_replace_moves_a_review_only_if_it_has_a_new_time(table):
    table.replace(create_dated_review(1, "three", 3), create_dated_review(1, "moved", 6))
    table.replace(create_dated_review(1, "one", 1), {"customer_id": 1, "product_id": "p", "text": "edited"})
    assert list_texts(table) == ["edited", "other", "anonymous", "moved"]


def test_replace_with_an_invalid_review_changes_nothing(table):
    with pytest.raises(UserInputError, match="needs a text"):
        table.replace(create_dated_review(2, "other", 4), create_dated_review(2, "", 4))
    assert "other" in list_texts(table)


def test_remove_deletes_one_review_and_raises_for_an_unknown_one(table):
    table.remove(create_dated_review(None, "anonymous", 5))
    with pytest.raises(KeyError):
        table.remove(create_dated_review(2, "one", 1))
    assert list_texts(table) == ["one", "three", "other"]


def test_remove_customer_deletes_from_the_products_histories_too(table):
    assert table.remove_customer(1) == 2
    assert list_texts(table) == ["other", "anonymous"] and table.list_ids("customer") == ["2"]


def test_concurrent_writers_and_readers_lose_no_review():
    def create_review(customer_id, index):
        return {"customer_id": customer_id, "product_id": "p", "text": f"review {index}", "time": 86400 * (index % 7)}

    def write_reviews(customer_id):
        for index in range(1000):
            table.add(create_review(customer_id, index))
            table.replace(create_review(customer_id, index), create_review(customer_id, index + 1000))
            if index % 10 == 9:
                assert table.remove_customer(customer_id) == 10

    def read_reviews():
        for _ in range(1000):
            assert len(table.attach_histories(query, 16)["product_history"]) == 16
            table.list_ids("customer")

    table = ReviewTable([create_review("other", index) for index in range(100)])
    query = clean_review(create_review("new", 6005))
    expected, switch_interval = table.reviews_of("product", "p"), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(6) as executor:
            futures = [executor.submit(write_reviews, customer_id) for customer_id in "abcd"]
            futures += [executor.submit(read_reviews) for _ in range(2)]
    finally:
        sys.setswitchinterval(switch_interval)
    assert [future.exception() for future in futures] == [None] * 6
    assert table.reviews_of("product", "p") == expected


def test_pickled_table_is_independent_of_its_original():
    reviews = generate_reviews(20)
    table = ReviewTable(reviews[1:])
    table.add(reviews[0])
    copy = pickle.loads(pickle.dumps(table))
    copy.remove(reviews[0])
    product_id = reviews[0]["product_id"]
    assert len(copy.reviews_of("product", product_id)) == len(table.reviews_of("product", product_id)) - 1


def test_anonymous_reviews_with_one_text_are_distinguished_by_time():
    def create_review(day):
        return {"product_id": "p", "text": "Good", "time": datetime(2020, 1, day)}

    table = ReviewTable([create_review(1), create_review(2) | {"customer_id": "c"}])
    for day in 2, 3, 3:
        table.add(create_review(day))
    table.remove(create_review(2))
    found = [(review["time"].day, review["customer_id"]) for review in table.reviews_of("product", "p")]
    assert found == [(1, None), (2, "c"), (3, None)]
