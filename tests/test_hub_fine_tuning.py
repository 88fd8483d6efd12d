"""The routes by which a user without the package gives histories, and fine-tunes."""

import pytest
import torch
from datasets import Dataset
from hypothesis import assume, given
from hypothesis import strategies as st
from support.checkpoints import load_model
from support.factories import (
    assert_same_weights,
    create_model,
    create_training_arguments,
    generate_reviews,
    run_without_project,
)
from transformers import DataCollatorForSeq2Seq, Seq2SeqTrainer, Seq2SeqTrainingArguments

from modeling_hhrrs import HHRRSPipeline, HHRRSTrainer, ReviewTable, UserInputError
from modeling_hhrrs.history_timelines import ReviewIndex
from modeling_hhrrs.review_cleaning import clean_review

REVIEWS = generate_reviews(24)
# Few values, so that copies, reposts and equal dates are frequent.
SIMILAR_REVIEWS = st.fixed_dictionaries(
    {
        "text": st.sampled_from(["good amp", "Good amp!", "good amp, loud", "poor case", "a long text " * 6]),
        "customer_id": st.sampled_from(["a", "b", None]),
        "product_id": st.sampled_from(["p", "q", None]),
        "rating": st.sampled_from([1, 5]),
        "time": st.sampled_from(["2020-01-01", "2020-01-02", None]),
    }
)


@given(st.lists(SIMILAR_REVIEWS, min_size=1, max_size=12))
def test_a_list_gives_the_histories_of_a_table(reviews):
    assume(any(review["customer_id"] or review["product_id"] for review in reviews))
    index, table = ReviewIndex(reviews), ReviewTable(reviews)
    for review in map(clean_review, reviews):
        assert index.attach_histories(review, 3) == table.attach_histories(review, 3)


@pytest.mark.parametrize("convert", [list, Dataset.from_list, lambda rows: Dataset.from_list(rows)[:]])
def test_the_pipeline_takes_a_list_or_a_dataset_as_history(trained, convert):
    expected = HHRRSPipeline(load_model(trained), history=ReviewTable(REVIEWS))(REVIEWS)
    assert HHRRSPipeline(load_model(trained), history=convert(REVIEWS))(REVIEWS) == expected
    assert HHRRSPipeline(load_model(trained), history=[])(REVIEWS) != expected


def test_a_history_without_ids_is_refused(bart):
    with pytest.raises(UserInputError, match="has a customer_id or a product_id"):
        create_model(bart).processor.history = [{"text": "amp", "user": "ann"}]


def test_the_packages_trainer_takes_a_list_as_history(trained, tmp_path):
    args = create_training_arguments(tmp_path, prediction_loss_only=True)
    from_list, from_table, from_nothing = (
        HHRRSTrainer(load_model(trained), args, history=history).evaluate(REVIEWS)["eval_loss"]
        for history in (REVIEWS, ReviewTable(REVIEWS), [])
    )
    assert from_list == from_table != from_nothing


def test_a_path_as_history_is_refused(bart):
    with pytest.raises(UserInputError, match=r"ReviewTable\(path\)"):
        create_model(bart).processor.history = "reviews.jsonl"


@pytest.mark.parametrize("recipe", [None, "memattr"])
@pytest.mark.parametrize("map_arguments", [{}, {"batched": True, "batch_size": 5}])
@pytest.mark.parametrize("row_format", [None, "torch"])
def test_mapped_rows_collate_to_the_batch_of_their_reviews(bart, recipe, map_arguments, row_format):
    processor = create_model(bart, recipe).processor
    processor.history = REVIEWS
    mapped = Dataset.from_list(REVIEWS).map(processor, **map_arguments, remove_columns=list(REVIEWS[0]))
    indices = [0, 7, 13]
    actual = processor([mapped.with_format(row_format)[index] for index in indices])
    torch.testing.assert_close(dict(actual), dict(processor([REVIEWS[index] for index in indices])))


def train_with_stock_trainer(model, directory, dataset, collator, **arguments):
    args = Seq2SeqTrainingArguments(str(directory), max_steps=2, save_strategy="no", use_cpu=True, **arguments)
    Seq2SeqTrainer(model, args, train_dataset=dataset, data_collator=collator).train()
    return model


def test_a_mapped_dataset_trains_as_its_reviews_do(trained, tmp_path):
    dataset, first, second = Dataset.from_list(REVIEWS), load_model(trained), load_model(trained)
    first.processor.history = second.processor.history = dataset
    train_with_stock_trainer(first, tmp_path, dataset.map(first.processor, batched=True), first.processor)
    train_with_stock_trainer(second, tmp_path, dataset, second.processor, remove_unused_columns=False)
    assert_same_weights(first, second)


def test_a_dataset_that_was_mapped_without_histories_is_refused_with_advice_that_needs_no_package(trained, tmp_path):
    model = load_model(trained)
    mapped = Dataset.from_list(REVIEWS).map(model.processor, batched=True)
    with pytest.raises(UserInputError, match="as a list or a Dataset") as error:
        train_with_stock_trainer(model, tmp_path, mapped, model.processor)
    assert "ReviewTable" not in str(error.value) and "HHRRSTrainer" not in str(error.value)


def test_the_tokenizers_route_says_what_it_does_not_train(trained, tmp_path):
    model = load_model(trained)
    tokenizer = model.processor.tokenizer
    rows = [tokenizer(review["text"], text_target=review["summary"]) for review in REVIEWS]
    with pytest.warns(UserWarning, match="neither the history graphs nor the rating head"):
        train_with_stock_trainer(model, tmp_path, rows, DataCollatorForSeq2Seq(tokenizer, model))


def test_a_list_as_history_trains_the_graphs_and_the_rating_head_without_the_project(trained, tmp_path):
    script = f"""
from transformers import AutoModel, Seq2SeqTrainer, Seq2SeqTrainingArguments
model = AutoModel.from_pretrained(sys.argv[1], trust_remote_code=True)
model.processor.history = reviews = {REVIEWS!r}
args = Seq2SeqTrainingArguments("tuned", remove_unused_columns=False, max_steps=2, save_strategy="no", use_cpu=True)
trainer = Seq2SeqTrainer(model, args, train_dataset=reviews, data_collator=model.processor)
trainer.train()
trainer.save_model()
"""
    run_without_project(script, tmp_path, trained)
    old, new = load_model(trained).state_dict(), load_model(tmp_path / "tuned").state_dict()
    for name in "graphs.rgcns.0.0.relations.weight", "sentiment.classifier.0.weight":
        assert not torch.equal(old[f"model.encoder.{name}"], new[f"model.encoder.{name}"])
