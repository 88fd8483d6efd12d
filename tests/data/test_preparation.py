import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.review_files import create_rows, read_report

from modeling_hhrrs import ReviewTable, UserInputError, load_reviews

LONG_TEXT = "The kettle boils a litre in three minutes, and the handle stays cool."


@pytest.mark.parametrize(
    ("columns", "kept_count"),
    [
        ({"text": ["Good"] * 2, "sku": ["a", "b"]}, 2),
        ({"text": ["Good"] * 2, "sku": ["a", "a"]}, 2),
        ({"text": ["Good"] * 2, "rating": [4, 5], "date": ["2024-03-04"] * 2}, 2),
        ({"text": ["Good"] * 2, "rating": [4, 4], "date": ["2024-03-04"] * 2}, 1),
        ({"text": ["Good"] * 2, "sku": ["a", "b"], "user_id": ["c", "c"]}, 1),
        ({"text": [LONG_TEXT] * 2, "sku": ["a", "b"]}, 1),
        ({"text": [LONG_TEXT] * 2, "date": ["2024-03-04", "2024-03-05"]}, 2),
    ],
)
def test_a_short_text_without_a_customer_does_not_identify_a_copy(columns, kept_count):
    assert read_report(create_rows(**columns))["kept"] == kept_count


def test_short_equal_texts_are_not_near_copies_in_a_held_out_split():
    rows = create_rows(text=["Good", "good!", "Good"], sku=["a", "b", "c"])
    assert len(load_reviews({"train": rows[:1], "test": rows[1:]}, "test")) == 2


def test_short_equal_texts_are_in_the_history_of_each_product():
    table = ReviewTable(create_rows(text=["Good"] * 2, sku=["a", "b"]))
    assert [len(table.reviews_of("product", product_id)) for product_id in "ab"] == [1, 1]


def test_filler_titles_are_counted_by_kind():
    report = read_report(create_rows(title=["5 stars", "Two Stars", "N/A", "Sturdy"]))
    assert report["generated_titles"] == {"stars": 2, "excerpt": 0, "placeholder": 1}


def write_version_1(path, reviews):
    metadata = {"hhrrs": '{"format_version": 1, "rating_scale": 10, "split": null}'}
    pq.write_table(pa.Table.from_pylist(reviews, metadata=metadata), path)
    return path


def test_prepared_data_are_not_cleaned_again(tmp_path):
    review = {"customer_id": "0", "product_id": None, "text": "Fine", "summary": "5 stars", "rating": 4, "time": None}
    assert load_reviews(write_version_1(tmp_path / "train.parquet", [review])).to_list() == [review]
    assert read_report(tmp_path)["rating_scale"] == 10


def test_prepared_ratings_are_checked_against_an_explicit_scale(tmp_path):
    with pytest.raises(UserInputError, match="row 1: rating 9 is outside the scale 1-5"):
        load_reviews(write_version_1(tmp_path / "train.parquet", [{"text": "Fine", "rating": 9}]), rating_scale=5)


@pytest.mark.parametrize("options", [{"split": "dev"}, {"split_by": "product"}, {"date_order": "ymd"}])
def test_an_invalid_option_is_refused_by_name(options):
    ((name, value),) = options.items()
    with pytest.raises(UserInputError, match=f"{name} must be .* got '{value}'"):
        load_reviews(["Fine"], **options)
