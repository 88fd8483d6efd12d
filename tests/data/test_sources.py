import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Dataset, DatasetDict
from support.mock_hub import serve_directory
from support.review_files import REVIEWS, ROWS, format_csv, read_column, read_report, write_file

from modeling_hhrrs import load_reviews


@pytest.mark.parametrize("convert", [list, iter, Dataset.from_list, pd.DataFrame, pa.Table.from_pylist])
def test_objects_in_memory_give_the_same_reviews(convert):
    assert load_reviews(convert(REVIEWS)).to_list() == REVIEWS


@pytest.mark.parametrize("index", ["customer_id", ["product_id", "time"]])
def test_the_index_of_a_data_frame_is_read_as_columns(index):
    assert load_reviews(pd.DataFrame(REVIEWS).set_index(index)).to_list() == REVIEWS


def test_a_range_index_is_read_from_parquet_metadata(tmp_path):
    pd.DataFrame({"text": ["a", "b"]}, pd.RangeIndex(7, 9, name="user_id")).to_parquet(tmp_path / "a.parquet")
    assert read_column(tmp_path / "a.parquet", "customer_id") == ["7", "8"]


def test_a_saved_dataset_is_read(tmp_path):
    Dataset.from_list(REVIEWS).save_to_disk(tmp_path)
    assert load_reviews(tmp_path).to_list() == REVIEWS


def test_a_saved_dataset_dict_keeps_its_splits(tmp_path):
    dataset = Dataset.from_list(REVIEWS)
    DatasetDict(train=dataset.select([0, 1]), test=dataset.select([2])).save_to_disk(tmp_path)
    assert load_reviews(tmp_path, "test").to_list() == REVIEWS[2:]


def test_hive_partitions_are_columns_and_not_splits(tmp_path):
    product_ids = ["0042", "test kit/2", "train", None]
    table = pa.table({"text": list("abcd"), "product_id": product_ids})
    pq.write_to_dataset(table, tmp_path, partition_cols=["product_id"])
    assert dict(zip(read_column(tmp_path, "text"), read_column(tmp_path, "product_id"), strict=True)) == dict(
        zip("abcd", product_ids, strict=True)
    )


def test_files_outside_the_splits_are_reported(tmp_path):
    for name, row in zip(["train.csv", "test.csv", "extra.csv"], ROWS, strict=True):
        write_file(tmp_path / name, format_csv(rows=[row]))
    report = read_report(tmp_path)
    assert (report["splits"], report["ignored_files"]) == ({"train": 1, "validation": 0, "test": 1}, ["extra.csv"])


def test_a_url_is_downloaded_again_when_it_changes(tmp_path):
    with serve_directory(tmp_path) as url:
        for row_count in 2, 3:
            write_file(tmp_path / "a.csv", format_csv(rows=ROWS[:row_count]))
            assert load_reviews(f"{url}/a.csv?key=1").to_list() == REVIEWS[:row_count]


def test_a_missing_url_is_an_error(tmp_path):
    with serve_directory(tmp_path) as url, pytest.raises(OSError, match="404"):
        load_reviews(f"{url}/missing.csv")


@pytest.mark.parametrize("name", ["exports/missing.csv", "exports/2024/march", "missing"])
def test_a_missing_path_is_not_requested_from_the_hub(name):
    with pytest.raises(FileNotFoundError, match="no file or directory"):
        load_reviews(name)
