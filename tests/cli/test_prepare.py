import pyarrow.parquet as pq
import pytest
from support.factories import generate_reviews, write_jsonl

from modeling_hhrrs import UserInputError, load_reviews


def test_the_report_counts_every_row_and_the_output_matches_load_reviews(cli, tmp_path):
    reviews = generate_reviews(100)
    extra = [reviews[0] | {"product_id": "variant"}, {"text": " "}, {"text": "new", "summary": "Five Stars"}]
    data = write_jsonl(tmp_path / "a.jsonl", [review | {"votes": 1} for review in reviews + extra])
    report = cli("prepare", data, "--output_dir", tmp_path / "out").json
    assert (report["rows"], report["left_out"], report["kept"]) == (103, {"no_text": 1, "copy": 1}, 101)
    assert report["generated_titles"] == {"stars": 1, "excerpt": 0} and report["unused_columns"] == ["votes"]
    assert max(report["most_frequent_customers"].values()) > 10
    assert 0 < report["with_history"]["customer"]["train"] < report["splits"]["train"]
    for split, count in report["splits"].items():
        stored = load_reviews(tmp_path / "out", split).to_list()
        assert stored == load_reviews(data, split).to_list() and len(stored) == count


def test_a_model_or_foreign_data_in_the_output_directory_is_refused(cli, data, trained, tmp_path):
    assert "holds a model" in cli("prepare", data, "--output_dir", trained, fails=True).err
    (tmp_path / "test.parquet").write_text("mine")
    assert "not written by" in cli("prepare", data, "--output_dir", tmp_path, fails=True).err


def test_prepared_data_of_a_newer_format_are_refused(cli, data, tmp_path):
    cli("prepare", data, "--output_dir", tmp_path)
    for path in tmp_path.iterdir():
        pq.write_table(pq.read_table(path).replace_schema_metadata({"hhrrs": '{"format_version": 2}'}), path)
    with pytest.raises(UserInputError, match="Upgrade"):
        load_reviews(tmp_path)
