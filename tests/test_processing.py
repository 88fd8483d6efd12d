import pytest
import torch
from datasets import Dataset
from support.factories import create_model, generate_reviews

from modeling_hhrrs import ReviewTable, UserInputError
from modeling_hhrrs.reviews import compute_digest


@pytest.fixture
def processor(bart):
    return create_model(bart).processor


def test_an_id_is_the_same_as_a_number_or_a_string_and_a_placeholder_is_none(processor):
    ids = [123, "123", 123.0, "123.0", "0123", "Amazon Customer", None, float("nan")]
    digests = processor([{"text": "x", "customer_id": value} for value in ids])["id_digests"][:, 0].tolist()
    assert digests == [compute_digest("123")] * 4 + [compute_digest("0123"), 0, 0, 0]


def test_a_lone_surrogate_in_an_id_is_replaced(processor):
    assert processor({"text": "x", "customer_id": "a\ud83d"})["id_digests"][0, 0] == compute_digest("a?")


def test_earlier_summaries_follow_the_review_newest_first(processor):
    history = [{"text": "a", "summary": "old", "rating": 2}, {"text": "b"}, {"text": "c", "summary": "new"}]
    batch = processor([{"text": "good amp", "customer_history": history}])
    assert processor.decode(batch["input_ids"][0]) == "<s>good amp</s><s>new</s> 2<s>old</s>"
    assert processor.decode(batch["input_ids"][0][batch["review_mask"][0].bool()]) == "<s>good amp</s>"
    assert batch["history_ratings"].tolist() == [[[2, 0, 0], [0, 0, 0]]]


def test_inline_and_looked_up_histories_give_the_same_batch(processor):
    table = generate_reviews(150, customers=4, products=3)
    table += [review | {"time": "2020-03-15"} for review in table[:20]]  # later copies
    reviews = table[:30]

    def attach_inline_histories(review):
        return review | {
            f"{entity_type}_history": [row for row in table[::-1] if row[id_field] == review[id_field]]
            for entity_type, id_field in (("customer", "customer_id"), ("product", "product_id"))
        }

    expected = processor([attach_inline_histories(review) for review in reviews])
    assert expected["history_ratings"].any()
    processor.history = ReviewTable(table)
    torch.testing.assert_close(dict(processor(reviews)), dict(expected))


def test_the_long_histories_hold_the_latest_summaries_and_count_their_ratings(bart):
    processor = create_model(bart, long_history_size=3).processor
    labels = [("a", 1), ("b", 5), (None, 5), ("c", None)]
    history = [
        {"text": f"{index}", "summary": summary, "rating": rating} for index, (summary, rating) in enumerate(labels)
    ]
    batch = processor([{"text": "amp", "product_history": history}])
    assert processor.decode(batch["history_summary_ids"][0, 1]) == "<s>b</s><s>c</s>"
    assert batch["history_rating_counts"].tolist() == [[[0] * 5, [0, 0, 0, 0, 2]]]


@pytest.mark.parametrize("dataset_format", [None, "numpy"])
def test_a_columnar_batch_of_dataset_map_gives_the_tensors_of_its_rows(processor, dataset_format):
    reviews = [review | {"customer_history": generate_reviews(2, seed=1)} for review in generate_reviews(5)]
    dataset = Dataset.from_list(reviews).with_format(dataset_format)
    mapped = dataset.map(processor, batched=True, remove_columns=dataset.column_names, new_fingerprint="test")
    assert mapped.to_dict() == {name: tensor.tolist() for name, tensor in processor(reviews).items()}


@pytest.mark.parametrize(
    ("ratings", "message"), [([5], "rating has 1 values, but text has 2"), (5, "rating must be a list .* got int")]
)
def test_a_column_that_does_not_match_the_texts_is_refused(processor, ratings, message):
    with pytest.raises(UserInputError, match=message):
        processor({"text": ["amp", "case"], "rating": ratings})


@pytest.mark.parametrize(
    "change", [{"max_history_length": 5}, {"max_summary_length": 3}, {"summaries_in_nodes": False}]
)
def test_a_tables_cached_tokens_follow_the_processors_settings(processor, change):
    reviews = generate_reviews(40)
    processor.history = ReviewTable(reviews)
    processor(reviews)
    vars(processor).update(change)
    actual = processor(reviews)
    processor.history = ReviewTable(reviews)
    torch.testing.assert_close(dict(actual), dict(processor(reviews)))


def test_later_reviews_enter_a_history_only_with_allow_later_reviews(processor):
    history = [{"text": day, "time": day} for day in ("2020-01-01", "2020-01-02", "2020-01-03", "2999-01-01")]

    def select_dates(**fields):
        review = processor.prepare({"text": "x", "customer_history": history, **fields})
        return [entry["text"] for entry in review["customer_history"]]

    assert select_dates(time="2020-01-02") == ["2020-01-01", "2020-01-02"]
    assert select_dates() == ["2020-01-01", "2020-01-02", "2020-01-03"]
    processor.allow_later_reviews = True
    assert len(select_dates(time="2020-01-02")) == 4


def test_an_undated_review_keeps_its_position_in_an_inline_history(processor):
    times = [None, "2020-01-01", None, "2020-01-02", None]
    history = [{"text": f"amp {rating}", "rating": rating, "time": time} for rating, time in enumerate(times, 1)]
    batch = processor({"text": "x", "customer_history": history})
    assert batch["history_ratings"][0, 0].tolist() == [3, 4, 5] and batch["history_order"][0, 0].tolist() == [0, 1, 2]


def test_long_input_fits_the_backbone_and_special_tokens_stay_text(processor):
    history = [{"text": f"{index} " * 500, "summary": "amp " * 500} for index in range(9)]
    batch = processor([{"text": "<pad> <mask> " * 5000, "summary": "amp " * 500, "customer_history": history}])
    assert batch["input_ids"].shape == (1, 128) and batch["labels"].shape == (1, 32)
    assert not set(batch["input_ids"][0, 1:-1].tolist()) & set(processor.tokenizer.all_special_ids)


@pytest.mark.parametrize(
    ("review", "message"),
    [
        ({"body": "x"}, "'text' field"),
        ({"text": "x", "rating": 6}, "outside the scale"),
        ({"text": "x", "customer_history": [{"text": "y", "rating": 4.5}]}, "whole number"),
        ({"text": "x", "customer_history": "y"}, "list of reviews"),
        ({"text": "x", "time": "01/02/2024"}, "ISO 8601"),
        ({"text": "x" * 1_000_001}, "limit"),
        (7, "string or a dict"),
    ],
)
def test_bad_input_gets_a_clear_error(processor, review, message):
    with pytest.raises(UserInputError, match=message):
        processor([review])


def test_a_processor_without_its_vocabulary_is_refused(processor, tmp_path):
    processor.save_pretrained(tmp_path)
    (tmp_path / "tokenizer.json").unlink()
    with pytest.raises(UserInputError, match=r"lacks tokenizer\.json"):
        type(processor).from_pretrained(tmp_path, trust_remote_code=False)


def test_a_looked_up_rating_outside_the_scale_is_refused(processor):
    processor.history = ReviewTable([{"text": "amp", "customer_id": "a", "rating": 9}])
    with pytest.raises(UserInputError, match="outside the scale"):
        processor({"text": "case", "customer_id": "a"})


@pytest.mark.parametrize(("name", "value"), [("history_size", -1), ("max_summary_length", 2)])
def test_a_setting_below_its_minimum_is_refused_by_name(processor, name, value):
    with pytest.raises(UserInputError, match=f"{name} must be at least {value + 1}, got {value}"):
        type(processor)(processor.tokenizer, **{name: value})


@pytest.mark.parametrize("max_summary_length", range(5, 12))
def test_a_text_is_never_cut_inside_a_character(bart, max_summary_length):
    title = "音が静かで使いやすい"
    processor = create_model(bart, max_summary_length=max_summary_length).processor
    labels = processor({"text": "a", "summary": title})["labels"]
    assert title.startswith(processor.decode(labels[0], skip_special_tokens=True))
    assert max_summary_length - 3 < labels.shape[1] <= max_summary_length


@pytest.mark.parametrize(
    ("generated", "expected"),
    [
        ("Positive: Wifi did not work", "Wifi did not work"),
        ("Pros: Light. Cons: loud", "Light, loud"),
        ("Pros and Cons: a list", "Pros and Cons: a list"),
        ("Update: it broke.", "Update: it broke."),
    ],
)
def test_a_summary_has_no_label_of_a_joined_text(processor, generated, expected):
    assert processor.decode_summaries(processor.tokenizer([generated], return_tensors="pt")["input_ids"]) == [expected]
