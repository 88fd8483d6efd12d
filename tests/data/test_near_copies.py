import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.factories import generate_reviews

from modeling_hhrrs import ReviewTable, load_reviews
from modeling_hhrrs.data.preparation import prepare_data
from modeling_hhrrs.data.reading import read_table
from modeling_hhrrs.data.splits import Split
from modeling_hhrrs.data.tables import compute_table_fingerprint, get_review
from modeling_hhrrs.history_timelines import find_inline_history
from modeling_hhrrs.review_cleaning import clean_review
from modeling_hhrrs.reviews import ENTITY_TYPES

VARIANTS = {
    "case": str.upper,
    "full stop": lambda text: f"{text}.",
    "ellipsis": lambda text: f"{text}…",
    "zero-width space": lambda text: f"{text[:2]}\u200b{text[2:]}",
    "appended edit": lambda text: f"{text}. EDIT: it broke",
    "prepended edit": lambda text: f"Update - it broke. {text}",
}
for_each_variant = pytest.mark.parametrize("create_variant", VARIANTS.values(), ids=VARIANTS)


def create_pairs(create_variant, count=200):
    """Each review and a near copy of it, with a summary that only these two have."""
    reviews = [review | {"summary": f"title {index}"} for index, review in enumerate(generate_reviews(count))]
    return reviews + [review | {"text": create_variant(review["text"])} for review in reviews]


@for_each_variant
def test_near_copies_are_never_in_two_splits(create_variant):
    prepared = prepare_data(create_pairs(create_variant), rule=Split(validation_size=0.3, test_size=0.3))
    train, validation, test = (table["summary"].to_pylist() for table in prepared.splits.values())
    assert validation and test and len(set(train)) + len(validation) + len(test) == 200
    assert prepared.report["kept"] + prepared.report["left_out"]["near_copy"] == 400


@for_each_variant
@pytest.mark.parametrize("text", ["Sturdy and cheap", "Прочный и дешёвый", "结实又便宜"])
def test_no_history_holds_a_near_copy(create_variant, text):
    original = clean_review({"customer_id": "c", "product_id": "p", "text": text, "time": "2020-01-01"})
    copy, other = original | {"text": create_variant(text)}, original | {"text": "Another review"}
    for review, earlier in (original, [copy, other]), (copy, [original, other]):
        for entity_type in ENTITY_TYPES:
            for query in review, get_review(read_table([review]), 0):
                assert ReviewTable(earlier).attach_histories(query, 3)[f"{entity_type}_history"] == [other]
            assert find_inline_history(review | {f"{entity_type}_history": earlier}, entity_type, 3, False) == [other]
            assert ReviewTable(earlier).count_history_lengths(read_table([review]), entity_type, 3) == [1]


@pytest.mark.parametrize(
    "changes",
    [
        {"text": "Good value, and sturdy", "product_id": "other"},
        {"text": "Good value, and sturdy", "customer_id": "other"},
        {"text": "Good values"},
    ],
)
def test_a_similar_review_is_not_a_near_copy(changes):
    review = clean_review({"customer_id": "c", "product_id": "p", "text": "Good value"})
    attached = ReviewTable([review | changes]).attach_histories(review, 3)
    assert attached["customer_history"] or attached["product_history"]
    assert prepare_data({"train": [review], "test": [review | changes]}).report["kept"] == 2


def test_the_training_split_is_that_of_release_0_2():
    """Stored models are evaluated by their rule, and interrupted runs are resumed by this fingerprint."""
    assert (
        compute_table_fingerprint(prepare_data(create_pairs(str.upper), rule=Split()).splits["train"])[:16]
        == "182cb337a06a0585"
    )


def test_prepared_data_keep_their_near_copies(tmp_path):
    reviews = [clean_review(review) for review in create_pairs(str.upper, 5)]
    metadata = {"hhrrs": '{"format_version": 1, "rating_scale": 5, "split": null}'}
    for split, rows in ("train", reviews[:5]), ("test", reviews[5:]):
        pq.write_table(pa.Table.from_pylist(rows, metadata=metadata), tmp_path / f"{split}.parquet")
    assert load_reviews(tmp_path, "test").to_list() == reviews[5:]
