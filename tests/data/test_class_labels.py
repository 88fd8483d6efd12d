import pytest
from datasets import ClassLabel, Dataset, Features, List, Value

from modeling_hhrrs import load_reviews


def save_as_parquet(dataset, directory):
    dataset.to_parquet(directory / "a.parquet")
    return directory / "a.parquet"


@pytest.mark.parametrize(
    "convert",
    [
        lambda dataset, directory: dataset,
        lambda dataset, directory: dataset.to_iterable_dataset(),
        lambda dataset, directory: dataset.data.table,
        lambda dataset, directory: {"train": dataset},
        save_as_parquet,
    ],
)
@pytest.mark.parametrize("names", [list("12345"), ["1 star", "2 star", "3 stars", "4 stars", "5 stars"]])
def test_class_labels_are_read_by_name(tmp_path, convert, names):
    fields = {"text": Value("string"), "rating": ClassLabel(names=names), "product_id": ClassLabel(names=["x", "y"])}
    rows = [{"text": f"t{index}", "rating": label, "product_id": 1} for index, label in enumerate([0, 4, -1])]
    features = Features(fields | {"customer_history": List(fields)})
    dataset = Dataset.from_list([row | {"customer_history": rows} for row in rows], features)
    reviews = load_reviews(convert(dataset, tmp_path)).to_list()
    for loaded in reviews, reviews[0]["customer_history"]:
        assert [(review["rating"], review["product_id"]) for review in loaded] == [(1, "y"), (5, "y"), (None, "y")]
