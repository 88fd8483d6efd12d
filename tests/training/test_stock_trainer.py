"""What `HHRRSTrainer` fitted is not used once another trainer has changed the weights."""

import pytest
import torch
from support.checkpoints import load_model
from support.factories import generate_reviews, write_jsonl
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments

from modeling_hhrrs import HHRRSPipeline, ReviewTable, UserInputError

TRAINING_REVIEWS = generate_reviews(16, seed=1)


@pytest.fixture(scope="module")
def fine_tuned(trained, tmp_path_factory):
    directory, model = tmp_path_factory.mktemp("stock"), load_model(trained)
    model.processor.history = ReviewTable(TRAINING_REVIEWS)
    args = Seq2SeqTrainingArguments(str(directory), remove_unused_columns=False, max_steps=1, use_cpu=True)
    trainer = Seq2SeqTrainer(model, args, train_dataset=TRAINING_REVIEWS, data_collator=model.processor)
    trainer.train()
    trainer.save_model()
    return directory


def test_the_scorer_remains_and_the_rating_prior_does_not(fine_tuned):
    summarize = HHRRSPipeline(load_model(fine_tuned))
    (prediction,) = summarize({"text": "good amp", "rating": 5})
    assert prediction["confidence"] is not None and prediction["rating_used"]
    with pytest.raises(UserInputError, match="balance_ratings=True needs"):
        summarize("good amp", balance_ratings=True)


def test_evaluate_scores_none_of_its_training_reviews(cli, fine_tuned, tmp_path):
    data = write_jsonl(tmp_path / "data.jsonl", TRAINING_REVIEWS + generate_reviews(10, seed=2))
    command = ["evaluate", fine_tuned, data, "--split", "all", "--max_length", 4]
    assert "no record of its training reviews" in cli(*command, fails=True).err
    report = cli(*command, "--history", write_jsonl(tmp_path / "train.jsonl", TRAINING_REVIEWS)).json
    assert (report["rows"], report["left_out"]["trained"]) == (10, 16)


def test_a_pass_that_cannot_train_discards_nothing(trained):
    model = load_model(trained)
    inputs = model.processor("good amp")
    model(**inputs)
    with torch.no_grad():
        model.train()(**inputs)
    assert model.config.rating_prior is not None and not model.config.has_unrecorded_training


def test_a_loop_in_evaluation_mode_discards_the_fitted_state_too(trained):
    model = load_model(trained)
    loss = model(**model.processor({"text": "good amp", "summary": "good"})).loss
    assert model.config.rating_prior is not None
    loss.backward()
    assert model.config.rating_prior is None and model.config.has_unrecorded_training
