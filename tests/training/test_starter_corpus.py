import shutil
from collections import Counter
from pathlib import Path

import pytest
from support.factories import generate_reviews

from modeling_hhrrs import UserInputError
from modeling_hhrrs.study.plan import read_study
from modeling_hhrrs.training import starter_corpus
from modeling_hhrrs.training.runner import TrainingJob, create_job_trainer, run_training
from modeling_hhrrs.training.starter_corpus import read_starter_corpus

CORPUS_SIZE = len(read_starter_corpus())


@pytest.fixture
def create_job(bart, tmp_path):
    backbone = Path(shutil.copytree(bart, tmp_path / "backbone"))
    (backbone / "README.md").write_text("---\nlanguage: en\n---\n")

    def create_job(data, recipe=None, name="run", **flags):
        defaults = {"output_dir": str(tmp_path / name), "model_name_or_path": str(backbone), "max_steps": 1}
        defaults |= {"bf16": False, "max_eval_samples": 0, "save_strategy": "no", "data": data}
        return TrainingJob.from_flags(defaults | flags, recipe)

    return create_job


def generate_untitled_reviews(omitted_fields=("summary",)):
    return [{name: row[name] for name in row if name not in omitted_fields} for row in generate_reviews(60)]


def has_corpus(job):
    return len(create_job_trainer(job).train_dataset) > CORPUS_SIZE


def test_the_corpus_has_distinct_titled_reviews_of_every_rating_and_no_ids():
    corpus = read_starter_corpus()
    assert len(set(corpus["copy_digest"].to_pylist())) == CORPUS_SIZE >= 2500
    assert [corpus[name].null_count for name in ("summary", "customer_id", "product_id")] == [0, *[CORPUS_SIZE] * 2]
    assert min(Counter(corpus["rating"].to_pylist()).values()) > 0.1 * CORPUS_SIZE


@pytest.mark.parametrize(("scale", "expected"), [(5, {1, 2, 3, 4, 5}), (10, {1, 3, 5, 8, 10}), (2, {1, 2})])
def test_the_ratings_span_the_models_scale(scale, expected):
    assert set(read_starter_corpus(scale)["rating"].to_pylist()) == expected


def test_data_without_a_summary_column_give_a_model_that_writes_summaries(create_job, tmp_path, capfd):
    reviews = [review | {"rating": 5} for review in generate_untitled_reviews()]
    trainer, _ = run_training(create_job(reviews, max_eval_samples=100))
    assert "also trains on the starter corpus" in capfd.readouterr().err
    assert not trainer.model.config.is_rating_only and trainer.model.config.rating_prior == [0, 0, 0, 0, 1]
    assert len(trainer.eval_dataset) < len(reviews)
    assert "model-written" in (tmp_path / "run/README.md").read_text()
    corpus_review = trainer.train_dataset._read_review(len(trainer.train_dataset) - 1)
    assert corpus_review["customer_history"] == corpus_review["product_history"] == []


def test_data_without_ratings_get_a_rating_head_from_the_corpus(create_job):
    trainer, _ = run_training(create_job(generate_untitled_reviews(("summary", "rating"))))
    assert trainer.model.config.rating_task and min(trainer.model.config.rating_prior) > 0.1


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, True),
        ({"starter_corpus": False}, False),
        ({"recipe": "paper"}, False),
        ({"recipe": "bart"}, False),
        ({"language": "pt"}, False),
        ({"language": "pt", "starter_corpus": True}, True),
    ],
)
def test_few_english_summaries_add_the_corpus_by_default(create_job, flags, expected):
    assert has_corpus(create_job(generate_reviews(60), **flags)) == expected


def test_a_model_without_any_summary_is_announced(create_job, capfd):
    create_job_trainer(create_job(generate_untitled_reviews(), starter_corpus=False))
    assert "will predict only ratings" in capfd.readouterr().err


def test_fine_tuning_adds_the_corpus_until_the_summaries_of_all_runs_suffice(create_job, tmp_path, monkeypatch):
    monkeypatch.setattr(starter_corpus, "SUFFICIENT_SUMMARY_COUNT", 100)
    flags = {"validation_size": 0, "test_size": 0}
    run_training(create_job(generate_reviews(60), name="first", **flags))
    flags["model_name_or_path"] = str(tmp_path / "first")
    assert has_corpus(create_job(generate_reviews(30), **flags))
    run_training(create_job(generate_reviews(50), name="second", **flags))
    assert "model-written" not in (tmp_path / "second/README.md").read_text()
    assert not has_corpus(create_job(generate_reviews(30), model_name_or_path=str(tmp_path / "second")))


def test_a_resumed_run_keeps_its_choice(create_job, tmp_path):
    create_job_trainer(create_job(generate_reviews(60), starter_corpus=False, save_strategy="epoch")).train()
    assert not has_corpus(create_job(generate_reviews(60)))


def test_a_study_refuses_the_corpus():
    with pytest.raises(UserInputError, match="sets starter_corpus"):
        read_study("paper", {"starter_corpus": ["true"]})
