import shlex

import pytest
from support.review_files import create_rows, read_report

from modeling_hhrrs import load_reviews


@pytest.mark.parametrize(
    ("name", "values", "field"),
    [
        ("Date of Stay", ["March 2024", "May 2024"], "time"),
        ("Datum", ["04.03.2024", "15.03.2024"], "time"),
        ("Service Rating", [3, 4], "rating"),
        ("label", [5, 2], "rating"),
        ("Bewertung", ["4/5", "3/5"], "rating"),
        ("Contact", ["ada@example.com", "bo@example.com"], "customer_id"),
        ("Guest Account ID", ["g1", "g2"], "customer_id"),
        ("Tour Name", ["Old town", "Harbour"], "product_id"),
        ("brand", ["Acme", "Acme"], "product_id"),
    ],
)
def test_a_warning_has_the_flag_that_uses_a_similar_column(name, values, field):
    rows = create_rows(**{name: values})
    (warning,) = (warning for warning in read_report(rows)["warnings"] if f"as {field}," in warning)
    flag, columns = shlex.split(warning.partition(" pass ")[2].removesuffix("."))
    assert flag == "--columns" and read_report(rows, columns=columns)["kept_without"][field] == 0


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("Review ID", ["r1", "r2"]),
        ("Order ID", ["o1", "o1"]),
        ("Reviewer Language", ["en", "de"]),
        ("Reply Date", ["2024-03-04", "2024-03-05"]),
        ("helpful_votes", [5, 2]),
        ("predicted_rating", [5, 2]),
        ("published", [1, 0]),
        ("Age", [34, 51]),
        ("Date of Stay", ["", ""]),
    ],
)
def test_unrelated_columns_get_no_warning(name, values):
    assert read_report(create_rows(**{name: values}))["warnings"] == []


def test_a_column_that_is_named_like_a_field_but_is_unreadable_gets_a_warning():
    (warning,) = read_report(create_rows(review_stars=["bubble_40", "bubble_50"]))["warnings"]
    assert "not valid" in warning and "--columns rating=review_stars" in warning


def test_an_unreadable_rating_column_that_yields_to_another_gets_a_warning():
    (warning,) = read_report(create_rows(Rating=["PG", "R"], score=[4, 2]))["warnings"]
    assert "'score' is read as rating" in warning


def test_a_disabled_field_gets_no_warning():
    assert read_report(create_rows(date=["2024-03-04"]), columns="time=")["warnings"] == []


def test_a_field_that_only_the_model_disables_gets_a_warning():
    (warning,) = read_report(create_rows(Headline=["Sturdy"]), model_columns="summary=")["warnings"]
    assert "--columns summary=Headline" in warning


@pytest.mark.parametrize(("name", "field"), [("title", "summary"), ("author", "customer_id")])
def test_a_column_that_describes_the_product_is_not_read(name, field):
    report = read_report(create_rows(book_id=["a", "b"] * 3, **{name: ["Ada Marlow", "The Glass Jug"] * 3}))
    (warning,) = report["warnings"]
    assert field not in report["columns"] and f"--columns {field}={name}" in warning


@pytest.mark.parametrize(
    "rows",
    [
        pytest.param(create_rows(book_id=["a", "b"], title=["The Jug", "Salt"], author=["Ada Marlow", "Bo Kim"])),
        pytest.param(
            create_rows(title=["The Jug", "Salt"] * 3, author=["Ada Marlow", "Bo Kim"] * 3, rating=[1, 1, 5, 5, 4, 4])
        ),
    ],
    ids=["each book once", "no product column"],
)
def test_a_books_title_and_author_are_not_read(rows):
    assert not {"summary", "customer_id"} & read_report(rows)["columns"].keys()


@pytest.mark.parametrize("template", ["{} Employee - {}", "{1} ({0} Employee)"])
def test_job_titles_are_not_read_as_customers(template):
    roles = [template.format(*words) for words in [("Current", "Chef"), ("Former", "Waiter"), ("Current", "Chef")]]
    report = read_report(create_rows(authorInfo=roles))
    assert "customer_id" not in report["columns"] and len(report["warnings"]) == 1
    assert read_report(create_rows(author=["By Ada Marlow", "By Bo Kim"]))["columns"]["customer_id"] == "author"


def test_a_sparse_email_column_gets_a_warning_that_names_a_fuller_one():
    rows = create_rows(email=["a@x", "", "", ""], full_name=["Ada Marlow", "Bo Kim", "Bo Kim", "Cy Dunn"])
    (warning,) = read_report(rows)["warnings"]
    assert "only 1 of the first 4 rows" in warning and "customer_id=full_name" in warning


@pytest.mark.parametrize(
    ("values", "field"), [(["Ada Marlow", "Bo", "Cy"], "customer_id"), (["Kettle K200, 1.7 l"] * 3, "product_id")]
)
def test_a_column_called_name_is_suggested_for_one_field(values, field):
    (warning,) = read_report(create_rows(name=values))["warnings"]
    assert f"--columns {field}=name" in warning


def test_load_reviews_logs_the_warnings(caplog):
    load_reviews(create_rows(Datum=["2024-03-04"]))
    assert "--columns time=Datum" in caplog.text
