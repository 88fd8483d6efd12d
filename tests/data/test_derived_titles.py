import pytest
from support.review_files import create_rows, read_column, read_report


def test_a_title_that_equals_the_products_name_is_a_filler():
    rows = create_rows(sku=["a", "b"], product_name=["Cork mat", "Tin mug"], title=["CORK MAT", "Keeps tea hot"])
    assert read_column(rows, "summary") == [None, "Keeps tea hot"]


def test_a_products_default_title_is_found_without_a_name_column_also_after_the_sample():
    titles = [f"Own title {index}" if index % 5 == 0 else f"Product {index // 5}" for index in range(1200)]
    rows = create_rows(sku=[index // 5 for index in range(1200)], title=titles)
    assert read_report(rows)["generated_titles"]["product_name"] == 960


def test_a_sites_score_words_are_fillers_even_where_each_occurs_once():
    rows = create_rows(score=[10, 8, 4, 2, 9], title=["Exceptional", "Very good", "Disappointing", "Lumpy bed", "Wow"])
    assert read_column(rows, "summary") == [None, None, None, "Lumpy bed", "Wow"]


@pytest.mark.parametrize(
    "words", [{9: "Hervorragend", 7: "Gut", 4: "Enttäuschend"}, {5: "五つ星", 3: "三つ星", 1: "一つ星"}]
)
def test_score_words_of_any_language_are_found_by_their_distribution(words):
    ratings = [*words] * 12
    titles = [words[rating] if index % 2 else f"Own title {index}" for index, rating in enumerate(ratings)]
    rows = create_rows(rating=ratings, title=titles)
    report = read_report(rows)
    assert report["generated_titles"]["score_word"] == 18
    assert "--columns summary=title keeps them" in report["warnings"][0]
    assert read_column(rows, "summary", columns="summary=title") == titles


@pytest.mark.parametrize(
    ("ratings", "titles"),
    [
        pytest.param([9, 7, 3] * 9, ["Superb", "Good", "Poor", *map("Own title {}".format, range(24))], id="rare"),
        pytest.param([5, 3, 1] * 9, ["Love it", "It is fine", "Avoid"] * 9, id="the only titles"),
    ],
)
def test_customers_own_short_titles_are_kept(ratings, titles):
    assert read_column(create_rows(rating=ratings, title=titles), "summary") == titles
