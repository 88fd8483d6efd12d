import pytest
from support.checkpoints import load_model
from support.factories import WORDS, generate_reviews, get_logged_values, write_jsonl

from modeling_hhrrs import UserInputError, load_reviews
from modeling_hhrrs.data.preparation import prepare_data
from modeling_hhrrs.data.reading import read_table
from modeling_hhrrs.data.trained_texts import get_trained_mask, read_trained_digests
from modeling_hhrrs.training.runner import TrainingJob, create_job_trainer, run_training


@pytest.fixture
def create_job(bart, tmp_path):
    def create_job(data, **flags):
        defaults = {"output_dir": str(tmp_path / "run"), "model_name_or_path": bart, "max_steps": 1, "bf16": False}
        return TrainingJob.from_flags(defaults | {"data": data, "max_eval_samples": 2, "save_strategy": "no"} | flags)

    return create_job


def list_history_texts(trainer, reviews):
    """The texts in the trainer's history, for the customers of `reviews`."""
    customer_ids = {review["customer_id"] for review in reviews}
    return {entry["text"] for name in customer_ids for entry in trainer.history.reviews_of("customer", name)}


def generate_newer_reviews(count):
    """Reviews by the customers of the `data` fixture, a year later."""
    return [
        review | {"text": f"new {review['text']} new", "product_id": "new", "time": "2021-06-01"}
        for review in generate_reviews(count)
    ]


@pytest.mark.parametrize("flags", [{}, {"eval_strategy": "steps", "eval_steps": 1}])
def test_the_metrics_and_the_card_describe_the_saved_weights(create_job, data, tmp_path, flags):
    trainer, metrics = run_training(create_job(data, **flags))
    assert get_logged_values(trainer, "eval_loss") == [metrics["eval_loss"]]
    assert f"| ROUGE-1 | {round(metrics['eval_rouge1'], 2)} |" in (tmp_path / "run/README.md").read_text()


def test_older_reviews_serve_as_history_but_not_as_targets(create_job, data):
    newer_reviews = generate_newer_reviews(30)
    trainer = create_job_trainer(create_job(newer_reviews, history=str(data), validation_size=0, test_size=0))
    examples = list(trainer.train_dataset)
    assert [example["text"] for example in examples] == [review["text"] for review in newer_reviews]
    assert all(any(not entry["text"].startswith("new") for entry in row["customer_history"]) for row in examples)


@pytest.mark.parametrize("has_own_splits", [False, True])
def test_reviews_that_the_trained_model_held_out_are_not_history(create_job, data, trained, has_own_splits):
    newer_reviews = generate_newer_reviews(30)
    newer_data = {"train": newer_reviews[:25], "test": newer_reviews[25:]} if has_own_splits else newer_reviews
    trainer = create_job_trainer(create_job(newer_data, history=str(data), model_name_or_path=str(trained)))
    older_texts = {text for text in list_history_texts(trainer, generate_reviews(120)) if not text.startswith("new")}
    assert older_texts == set(load_reviews(data, "train", validation_size=0.1)["text"])


def test_copies_of_held_out_reviews_are_not_history(create_job, tmp_path):
    reviews = [review | {"text": f"{review['text']} {' '.join(WORDS)}"} for review in generate_reviews(30)]
    splits = {"train": reviews[:20], "validation": reviews[20:23], "test": reviews[23:26]}
    copies = [
        reviews[20],
        reviews[21] | {"text": reviews[21]["text"].upper(), "time": "2019-01-01"},
        reviews[23] | {"text": reviews[23]["text"] + " Update: still fine."},
        reviews[24] | {"customer_id": reviews[0]["customer_id"]},
    ]
    history = write_jsonl(tmp_path / "history.jsonl", [*copies, *reviews[26:]])
    trainer = create_job_trainer(create_job(splits, history=str(history)))
    assert list_history_texts(trainer, reviews) == {review["text"] for review in reviews[:20] + reviews[26:]}


def test_the_model_records_its_history_as_training_data(create_job, data, tmp_path):
    run_training(create_job(generate_newer_reviews(30), history=str(data)))
    digests = read_trained_digests(load_model(tmp_path / "run").private_files)
    assert get_trained_mask(read_table(load_reviews(data, "train")), digests).all()
    assert not get_trained_mask(read_table(load_reviews(data, "test")), digests).any()


def test_a_history_on_another_rating_scale_is_refused(create_job, data, tmp_path):
    history = write_jsonl(tmp_path / "history.jsonl", [review | {"rating": 9} for review in generate_reviews(9)])
    with pytest.raises(UserInputError, match=r"history\.jsonl is on the rating scale 1-10"):
        run_training(create_job(data, history=str(history)))


def test_the_warnings_of_the_reader_are_logged(create_job, tmp_path, capfd):
    rows = [{"text": review["text"], "summary": review["summary"], "brand": "Acme"} for review in generate_reviews(20)]
    export = write_jsonl(tmp_path / "export.jsonl", rows)
    (warning,) = prepare_data(export).report["warnings"]
    create_job_trainer(create_job(export))
    assert warning in capfd.readouterr().err


def test_fine_tuning_reads_the_columns_that_the_model_was_trained_with(create_job, tmp_path):
    rows = [{"Alpha": review["text"], "Beta": review["summary"]} for review in generate_reviews(20)]
    export = write_jsonl(tmp_path / "export.jsonl", rows)
    run_training(create_job(export, columns="text=Alpha,summary=Beta"))
    trainer = create_job_trainer(create_job(export, model_name_or_path=str(tmp_path / "run")))
    assert trainer.train_dataset[0]["summary"] in {row["Beta"] for row in rows}
    assert trainer.model.config.data_columns == "text=Alpha,summary=Beta"


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"max_eval_samples": -1}, "max_eval_samples must be >= 0, got -1"),
        ({"per_device_eval_batch_size": 0}, "per_device_eval_batch_size must be >= 1, got 0"),
        ({"learning_rate": -1}, "learning_rate must be >= 0, got -1"),
        ({"epochs": 1}, "epochs is not a flag"),
        ({"eval_strategy": "often"}, "often"),
        ({"eval_strategy": "epoch", "validation_size": 0}, "eval_strategy"),
        ({"optim": "lomo"}, "optim=lomo needs another package"),
    ],
)
def test_an_invalid_flag_is_a_user_input_error(create_job, data, flags, expected):
    with pytest.raises(UserInputError, match=expected):
        run_training(create_job(data, **flags))
