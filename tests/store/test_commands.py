"""`--store` in the commands that read data."""

import pytest
from support.factories import PLANTED_CUSTOMER, generate_reviews, write_jsonl
from support.mock_pipeline import install_mock_pipeline
from support.stores import create_review, list_values, open_store

from modeling_hhrrs import load_reviews
from modeling_hhrrs.cli.train import parse_job
from modeling_hhrrs.training.runner import create_job_trainer

REVIEWS = generate_reviews(120)
KEPT_REVIEWS = [review for review in REVIEWS if review["customer_id"] != PLANTED_CUSTOMER]


@pytest.fixture
def store_path(tmp_path):
    """A store that a server has open, with an erasure, a new title for the first kept review, and a new review."""
    with open_store(tmp_path / "store.sqlite", REVIEWS) as store:
        store.delete_customer(PLANTED_CUSTOMER)
        store.add_reviews([create_review(**KEPT_REVIEWS[0] | {"summary": "Edited"}), create_review("new", "Posted")])
        yield store.path


@pytest.mark.parametrize("has_history", [False, True])
def test_train_uses_no_erased_review_as_a_target_or_as_history(bart, data, store_path, tmp_path, has_history):
    flags = ["--output_dir", tmp_path / "run", "--model_name_or_path", bart, "--validation_size", 0, "--test_size", 0]
    flags += ["--store", store_path, *(["--history", data] if has_history else [])]
    trainer = create_job_trainer(parse_job([str(word) for word in (data, *flags)]))
    summaries = trainer.train_dataset.reviews["summary"].to_pylist()
    assert len(summaries) == len(KEPT_REVIEWS) + (not has_history) and summaries[0] == "Edited"
    assert [len(trainer.history.reviews_of("customer", name)) for name in (PLANTED_CUSTOMER, "new")] == [0, 1]


@pytest.mark.parametrize("has_history", [False, True])
def test_summarize_neither_writes_nor_reads_an_erased_review(cli, trained, data, store_path, tmp_path, has_history):
    clean_path = write_jsonl(tmp_path / "clean.jsonl", [KEPT_REVIEWS[0] | {"summary": "Edited"}, *KEPT_REVIEWS[1:]])
    flags = ["--max_length", 3, "--num_beams", 1]
    rows = cli("summarize", trained, data, "--store", store_path, *flags, *(["--history", data] * has_history)).rows
    assert [row["text"] for row in rows] == [review["text"] for review in KEPT_REVIEWS]
    expected_rows = cli("summarize", trained, clean_path, *flags).rows
    assert [row["rating_scores"] for row in rows] == [pytest.approx(row["rating_scores"]) for row in expected_rows]


def test_only_missing_publishes_a_title_that_was_posted(cli, trained, data, store_path, monkeypatch):
    install_mock_pipeline(monkeypatch)
    assert cli("summarize", trained, data, "--store", store_path, "--only_missing").rows[0]["final_summary"] == "Edited"


def test_only_missing_keeps_an_exported_title_that_a_post_omits(cli, trained, data, tmp_path, monkeypatch):
    install_mock_pipeline(monkeypatch)
    with open_store(tmp_path / "store.sqlite", REVIEWS) as store:
        store.add_reviews([create_review(**REVIEWS[0] | {"summary": None})])
    rows = cli("summarize", trained, data, "--store", store.path, "--only_missing").rows
    assert rows[0]["final_summary"] == REVIEWS[0]["summary"]


def test_prepare_counts_the_erased_rows(cli, data, store_path, tmp_path):
    report = cli("prepare", data, "--store", store_path, "--output_dir", tmp_path / "prepared").json
    assert report["left_out"]["deleted"] == len(REVIEWS) - len(KEPT_REVIEWS)
    assert report["rows"] == report["kept"] + sum(report["left_out"].values())


def test_prepared_data_keep_what_identifies_a_review(cli, tmp_path):
    rows = [
        {"reviewer_name": name, "review_id": name, "sku": "amp", "text": name, "title": ""} for name in ("Al", "Bo")
    ]
    flags = ["--output_dir", tmp_path / "prepared", "--validation_size", 0, "--test_size", 0]
    cli("prepare", write_jsonl(tmp_path / "export.jsonl", rows), *flags)
    with open_store(tmp_path / "store.sqlite", tmp_path / "prepared") as store:
        assert store.delete_customer("Al") == 1 and list_values(store, "review_id") == ["Bo"]


def test_a_missing_store_is_refused_and_not_created(data, tmp_path):
    with pytest.raises(ValueError, match="does not exist"):
        load_reviews(data, store=str(tmp_path / "typo.sqlite"))
    assert not list(tmp_path.iterdir())
