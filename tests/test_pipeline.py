import itertools

import pytest
from datasets import Dataset
from support.checkpoints import load_model
from support.factories import generate_reviews
from transformers import pipeline

from modeling_hhrrs import HHRRSPipeline, ReviewTable, UserInputError


@pytest.fixture(scope="module")
def summarize(trained):
    return HHRRSPipeline(load_model(trained), history=ReviewTable(generate_reviews(60)))


def get_outcomes(predictions):
    return [(p["summary"], p["rating"], pytest.approx(p["rating_scores"], abs=1e-4)) for p in predictions]


@pytest.mark.parametrize(
    "convert", [list, Dataset.from_list, iter, lambda reviews: Dataset.from_list(reviews).to_dict()]
)
def test_each_input_type_gives_the_output_of_generate(summarize, convert):
    reviews = generate_reviews(7)
    inputs = summarize.processor(reviews).to(summarize.device)
    summaries = summarize.processor.decode_summaries(summarize.model.generate(**inputs, use_rating=True))
    scores = summarize.model(**inputs).rating_logits.softmax(-1)
    expected = list(zip(summaries, (scores.argmax(-1) + 1).tolist(), scores.tolist(), strict=True))
    assert get_outcomes(summarize(convert(reviews), batch_size=3)) == expected


def test_a_string_is_a_review(summarize):
    assert summarize("good amp") == summarize({"text": "good<br>amp"})


def test_an_empty_list_gives_an_empty_list(summarize):
    assert summarize([]) == []


def test_a_batched_map_calls_the_pipeline(summarize):
    reviews = generate_reviews(5)
    mapped = Dataset.from_list(reviews).map(
        lambda batch: {"title": [row["summary"] for row in summarize(batch)]}, batched=True, new_fingerprint="titles"
    )
    assert list(mapped["title"]) == [row["summary"] for row in summarize(reviews)]


@pytest.mark.parametrize("options", [{"truncation": True}, {"num_workers": 2}])
def test_a_base_class_argument_changes_no_prediction(summarize, options):
    reviews = generate_reviews(40)
    expected = summarize(reviews, batch_size=1, max_length=4, return_attention=True)
    assert summarize(reviews, batch_size=1, max_length=4, return_attention=True, **options) == expected


def test_return_dict_in_generate_gives_predictions(summarize):
    (expected,) = summarize("good amp", use_cache=False)
    assert summarize("good amp", return_dict_in_generate=True)[0]["summary"] == expected["summary"]


def test_a_stop_string_ends_the_summary(summarize):
    options = {"num_beams": 1, "min_length": 8, "sequence_bias": [[summarize.tokenizer.encode(" amp")[1:-1], 100.0]]}
    assert summarize("good amp", **options)[0]["summary"].startswith("amp amp")
    assert summarize("good amp", stop_strings="amp", **options)[0]["summary"] == "amp"


@pytest.mark.parametrize(
    "options", [{"truncation": False}, {"output_scores": True}, {"num_return_sequences": 2, "num_beams": 1}]
)
def test_an_unsupported_argument_is_refused_by_name(summarize, options):
    with pytest.raises(UserInputError, match=next(iter(options))):
        summarize("good amp", **options)


def test_workers_are_refused_for_a_stream(summarize):
    with pytest.raises(UserInputError, match="num_workers=1"):
        summarize(iter(["good amp"]), num_workers=1)


def test_the_task_name_builds_a_pipeline_for_a_loaded_model(summarize):
    assert pipeline("review-summarization", model=summarize.model)("good amp") == summarize("good amp")


def test_an_infinite_stream_is_read_one_batch_ahead(summarize):
    counter = itertools.count()
    stream = summarize((f"amp {number}" for number in counter), batch_size=2)
    assert len(list(itertools.islice(stream, 3))) == 3
    assert next(counter) == 4


def test_an_empty_review_gets_nulls_at_its_index(summarize):
    first, empty, last = summarize(["good amp", " <br> ", "poor case"])
    assert empty == {
        "summary": None,
        "rating": None,
        "rating_scores": None,
        "confidence": None,
        "needs_review": None,
        "rating_used": False,
    }
    assert first["summary"] and last["summary"]


def test_generation_arguments_reach_generate(summarize):
    (prediction,) = summarize("good amp", num_return_sequences=3, max_length=4, consensus=False)
    assert len(prediction["alternatives"]) == 2 and len(prediction["summary"].split()) <= 1
    with pytest.raises(ValueError, match="num_beems"):
        summarize("good amp", num_beems=2)


def test_attention_is_shared_among_the_reviews_of_each_graph(summarize):
    (prediction,) = summarize({"text": "good amp", "customer_history": ["one", "two"]}, return_attention=True)
    customer = prediction["attention"]["customer"]
    assert [node["text"] for node in customer] == ["one", "two"]
    assert sum(node["attention"] for node in customer) == pytest.approx(1, abs=1e-4)
    assert prediction["attention"]["product"] == []


def test_a_change_to_the_table_affects_the_next_call(summarize):
    review, earlier = {"text": "good amp", "customer_id": "new"}, {"text": "awful", "rating": 1, "customer_id": "new"}
    before = summarize(review)
    summarize.processor.history.add(earlier)
    assert summarize(review) != before
    summarize.processor.history.remove_customer("new")
    assert summarize(review) == before
