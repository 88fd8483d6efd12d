import pytest
from support.review_files import create_rows, read_column, read_report, write_file

from modeling_hhrrs import ReviewTable, UserInputError
from modeling_hhrrs.data.reading import Reader


@pytest.mark.parametrize(
    ("field", "valid", "invalid"),
    [("time", "2024-03-04", "soon"), ("rating", 4, "great"), ("rating", 4, 4.5), ("rating", 4, 44), ("rating", 9, 44)],
)
def test_a_stray_unreadable_cell_is_missing_and_its_line_is_named(tmp_path, field, valid, invalid):
    lines = [f"Review {index},{invalid if index == 3 else valid}\n" for index in range(101)]
    report = read_report(write_file(tmp_path / "a.csv", "".join([f"text,{field}\n", *lines])))
    assert (report["kept"], report["kept_without"][field]) == (101, 1)
    assert report["warnings"] == [f"Unreadable cells in the column {field!r} were read as missing: 1 (a.csv, line 5)."]


@pytest.mark.parametrize(
    ("ratings", "message"),
    [
        ([4] * 99 + ["great"], "row 100: rating 'great'.*--columns rating="),
        ([4] * 150 + ["great"] * 2, "row 152: .*at least 2 .*row 151"),
        ([4, -1], "row 2: rating '-1'"),
        ([4, 8.7], "row 2: rating '8.7'.*--round_ratings"),
        ([4, 11], "--rating_scale"),
        ([4] * 50 + [7], "1 of 51 are above 5"),
        (["4/5", "4/5", "4/10"], "row 3: .*scale 1-10"),
    ],
)
def test_unreadable_ratings_in_one_percent_of_the_rows_are_an_error(ratings, message):
    with pytest.raises(UserInputError, match=message):
        read_report(create_rows(rating=ratings))


def test_round_ratings_keeps_fractional_ratings():
    assert read_column(create_rows(rating=["8,7", 4.5, 0.4, 10]), "rating", round_ratings=True) == [9, 5, 1, 10]


def test_ratings_that_state_their_scale_set_it():
    assert read_report(create_rows(rating=["4/10", "2 out of 10"]))["rating_scale"] == 10


def test_relative_dates_are_missing_and_counted():
    report = read_report(create_rows(date=["3 months ago", "Oct, 2020", "Today"]))
    assert report["kept_without"]["time"] == 2 and "Relative dates" in report["warnings"][0]


def test_reading_twice_does_not_double_the_counts():
    reader = Reader(create_rows(date=["3 months ago"]))
    assert list(reader) == list(reader)
    assert reader.get_warnings()[0].endswith("1 (the reviews, row 1).")


@pytest.mark.parametrize(
    "content",
    [
        "sku,text,rating\na,Fine,4\nb,Poor,2\nTotal,,6\n",
        "text,rating,date\nFine,4,2024-03-04\nPoor,2,2024-03-05\nGrand total:,6,2\n",
        "sku,text,rating\na,Fine,4\nb,Poor,2\nAverage,,3.5\n,,6\n",
    ],
)
def test_summary_rows_are_left_out(tmp_path, content):
    assert read_column(write_file(tmp_path / "a.csv", content), "rating") == [4, 2]


def test_a_review_of_a_product_named_total_is_kept():
    assert read_column([{"product": "Total", "text": "Minty"}], "text") == ["Minty"]


def test_a_reply_row_is_not_a_review():
    rows = create_rows(text=["It leaks", "Sorry to hear that"], comment_parent=["0", "17"])
    assert read_column(rows, "text") == ["It leaks"]


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("reviewer_name", ["John", "John S.", "John Smith", "john42"], [None, None, "John Smith", "john42"]),
        ("author", ["John", "Zoë", "John Smith"], [None, None, "John Smith"]),
        ("author", ["Wanderer", "ada_e", "bo77"], ["Wanderer", "ada_e", "bo77"]),
        ("reviewer_name", ["mike", "mike_r", "山田"], [None, "mike_r", "山田"]),
        ("user_id", ["John", "Mary"], ["John", "Mary"]),
    ],
)
def test_first_names_are_not_customer_ids(name, values, expected):
    assert read_column(create_rows(**{name: values}), "customer_id") == expected


def test_the_warning_about_first_names_has_the_flag_that_keeps_them():
    rows = create_rows(nickname=["John", "Mary"])
    assert "--columns customer_id=nickname" in read_report(rows)["warnings"][0]
    assert read_column(rows, "customer_id", columns="customer_id=nickname") == ["John", "Mary"]


def test_guests_share_no_history():
    assert ReviewTable(create_rows(user_id=[0, "0", 0.0])).reviews_of("customer", 0) == []


def test_a_json_key_that_first_appears_after_the_sample_is_read():
    rows = [{"body": f"Review {index}"} for index in range(1001)] + [{"text": "Last", "headline": "Late"}]
    assert read_column(rows, "summary")[-1] == "Late"
    assert read_column(rows, "text")[-2:] == ["Review 1000", "Last"]


def test_the_source_value_of_a_nested_column_is_not_cleaned():
    reader = Reader([{"review": {"text": "Fine", "title": "Tea &amp; toast"}}])
    assert [reader.get_source_value(row, "summary") for row, _ in reader] == ["Tea &amp; toast"]
