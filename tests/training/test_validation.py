import numpy as np
import pytest
from support.checkpoints import load_model
from support.factories import (
    assert_same_weights,
    create_trainer,
    create_training_arguments,
    generate_partly_labelled_reviews,
    generate_reviews,
)

from modeling_hhrrs import HHRRSTrainer, UserInputError


@pytest.fixture
def model(trained):
    return load_model(trained)


def test_predictions_are_in_the_order_of_the_data_set(model, tmp_path):
    reviews = generate_partly_labelled_reviews(11)
    output = create_trainer(model, tmp_path, per_device_eval_batch_size=3).predict(reviews)
    labels = np.where(output.label_ids == -100, model.config.pad_token_id, output.label_ids)
    assert model.processor.decode_summaries(labels) == [review["summary"] or "" for review in reviews]
    assert output.rating_labels.tolist() == [review["rating"] - 1 if review["rating"] else -100 for review in reviews]
    assert output.rating_logits.shape == (11, 5)


def test_metrics_do_not_depend_on_the_batch_size(model, tmp_path):
    reviews = generate_partly_labelled_reviews(11)
    small, large = (
        create_trainer(model, tmp_path, per_device_eval_batch_size=size).evaluate(reviews) for size in (3, 16)
    )
    for name in "eval_loss", "eval_rouge1", "eval_macro_f1":
        assert small[name] == pytest.approx(large[name], abs=1e-4)


def test_summaries_do_not_depend_on_the_reviews_own_ratings(model, tmp_path):
    trainer, reviews = create_trainer(model, tmp_path), generate_reviews(8, seed=1)
    negative, positive = (trainer.predict([review | {"rating": rating} for review in reviews]) for rating in (1, 5))
    np.testing.assert_array_equal(negative.predictions, positive.predictions)


def test_compute_metrics_decodes_predictions_and_labels_as_in_the_summarization_tutorial(model, tmp_path):
    tokenizer, reviews, references = model.processor.tokenizer, generate_reviews(6), []

    def compute_metrics(eval_pred):
        predictions, labels = eval_pred
        summaries = tokenizer.batch_decode(predictions, skip_special_tokens=True)
        labels = np.where(labels != -100, labels, tokenizer.pad_token_id)
        references.extend(tokenizer.batch_decode(labels, skip_special_tokens=True))
        return {"words": np.mean([len(summary.split()) for summary in summaries]), "rouge1": 0.123}

    args = create_training_arguments(tmp_path, predict_with_generate=True, per_device_eval_batch_size=4)
    trainer = HHRRSTrainer(model, args, None, None, reviews, tokenizer, compute_metrics=compute_metrics)
    metrics = trainer.evaluate()
    assert references == [review["summary"] for review in reviews]
    assert metrics["eval_words"] == metrics["eval_summary_words"]
    assert metrics["eval_rouge1"] == 0.123
    trainer.save_model()
    assert "| ROUGE-1 | 0.12 |" not in (tmp_path / "README.md").read_text()


def test_generation_arguments_apply_to_each_data_set_of_a_dict(model, tmp_path):
    trainer = create_trainer(model, tmp_path, validation={"a": generate_reviews(2), "b": generate_reviews(3)})
    metrics = trainer.evaluate(min_length=0, max_length=3)  # the start token, <s> and </s>
    assert (metrics["eval_a_summaries_scored"], metrics["eval_b_summaries_scored"]) == (2, 3)
    assert metrics["eval_a_summary_words"] == metrics["eval_b_summary_words"] == 0


@pytest.mark.parametrize(
    "arguments", [{"num_return_sequences": 2}, {"return_dict_in_generate": True}, {"ignore_keys": ["logits"]}]
)
def test_an_unsupported_argument_of_predict_is_refused_by_name(model, tmp_path, arguments):
    with pytest.raises(UserInputError, match=next(iter(arguments))):
        create_trainer(model, tmp_path).predict(generate_reviews(2), **arguments)


@pytest.mark.parametrize(
    "arguments",
    [
        {"batch_eval_metrics": True},
        {"eval_do_concat_batches": False},
        {"include_for_metrics": ["loss"]},
        {"enable_jit_checkpoint": True},
    ],
)
def test_an_unsupported_training_argument_is_refused_by_name(model, tmp_path, arguments):
    with pytest.raises(UserInputError, match=next(iter(arguments))):
        create_trainer(model, tmp_path, **arguments)


def test_dataloader_drop_last_drops_no_validation_review(model, tmp_path):
    trainer = create_trainer(model, tmp_path, dataloader_drop_last=True, per_device_eval_batch_size=2)
    assert trainer.evaluate(generate_reviews(3))["eval_summaries_scored"] == 3


def test_bf16_full_eval_leaves_the_weights_unrounded(model, trained, tmp_path):
    create_trainer(model, tmp_path, bf16_full_eval=True).evaluate(generate_reviews(3))
    assert_same_weights(model.cpu(), load_model(trained))
