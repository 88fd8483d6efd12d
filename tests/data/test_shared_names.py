from itertools import product

import pytest
from support.review_files import create_rows, read_column, read_report

NAMES = [f"{first}a {last}sen" for first, last in product("bcdfghjklmnpqrstvwxz", repeat=2)]


def test_a_repeated_lower_case_word_among_names_is_no_customer_even_in_a_named_column():
    names = ["Ines Varela", "cliente", "Rui", "cliente", "Rui"]
    expected = ["Ines Varela", None, "Rui", None, "Rui"]
    assert read_column(create_rows(nome=names), "customer_id", columns="customer_id=nome") == expected


@pytest.mark.parametrize(
    ("column", "product_ids", "is_shared"),
    [
        pytest.param("author", range(12), True, id="an outlier"),
        pytest.param("author", [0, 0, 1, 1], True, id="the same products again"),
        pytest.param("author", range(4), False, id="a regular customer"),
        pytest.param("author_id", range(12), False, id="an id"),
    ],
)
def test_a_name_is_judged_by_its_reviews_where_most_customers_review_once(column, product_ids, is_shared):
    names = ["bezoeker van de site"] * len(product_ids) + NAMES
    rows = create_rows(**{column: names}, sku=[*product_ids, *range(len(NAMES))])
    assert (read_column(rows, "customer_id")[0] is None) == is_shared


def test_a_site_of_regular_customers_keeps_them_all():
    names = NAMES[:25] * 12
    assert read_column(create_rows(author=names, sku=[index % 4 for index in range(300)]), "customer_id") == names


@pytest.mark.parametrize(("product_ids", "is_shared"), [(range(20), False), ([*range(19), 0], True)])
def test_a_prolific_customer_of_a_small_catalogue_reviews_no_product_twice(product_ids, is_shared):
    rows = create_rows(author=["Ada Marlow"] * 20 + NAMES, sku=[*product_ids, *(index % 20 for index in range(400))])
    assert (read_column(rows, "customer_id")[0] is None) == is_shared


def test_the_flag_in_the_warning_keeps_a_shared_name():
    rows = create_rows(author=["Ada Marlow"] * 12 + NAMES)
    assert "--columns customer_id=author keeps them" in read_report(rows)["warnings"][0]
    assert read_column(rows, "customer_id", columns="customer_id=author")[0] == "Ada Marlow"
