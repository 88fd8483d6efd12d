from collections import Counter
from datetime import datetime

from hypothesis import given
from hypothesis import strategies as st

from modeling_hhrrs import ReviewTable
from modeling_hhrrs.data.preparation import prepare_data
from modeling_hhrrs.data.splits import Split
from modeling_hhrrs.history_timelines import find_inline_history
from modeling_hhrrs.review_cleaning import clean_review
from modeling_hhrrs.reviews import ENTITY_TYPES

# Few values, so that copies, shared dates and missing ids are common.
review_strategy = st.fixed_dictionaries(
    {
        "customer_id": st.sampled_from(["a", "b", "c", None, "Anonymous"]),
        "product_id": st.sampled_from(["x", "y", None]),
        "text": st.sampled_from([*"ABCDEFGH", "A<br>"]),
        "time": st.integers(1, 6).map(lambda day: datetime(2020, 1, day)),
    }
)
rule_strategy = st.builds(
    Split, st.sampled_from(["random", "time", "customer"]), st.integers(0, 9), st.just(0.2), st.just(0.3)
)


def get_identity(review):
    return review["text"], review["customer_id"] or review["time"]


@given(st.lists(review_strategy, min_size=1, max_size=40), rule_strategy)
def test_splits_are_disjoint_and_histories_hold_no_later_held_out_or_copied_review(rows, rule):
    prepared = prepare_data(rows, rule=rule)
    splits = {name: table.to_pylist() for name, table in prepared.splits.items()}
    all_reviews = [review for split in splits.values() for review in split]
    assert Counter(map(get_identity, all_reviews)) == Counter({get_identity(clean_review(row)) for row in rows})
    assert prepared.report["kept"] + sum(prepared.report["left_out"].values()) == len(rows)

    table, train_identities = ReviewTable(prepared.splits["train"]), set(map(get_identity, splits["train"]))
    for review in all_reviews:
        for entity_type in ENTITY_TYPES:
            history = table.attach_histories(review, 3)[f"{entity_type}_history"]
            eligible_times = [
                other["time"]
                for other in splits["train"]
                if review[f"{entity_type}_id"] and other[f"{entity_type}_id"] == review[f"{entity_type}_id"]
                if other["time"] <= review["time"] and other["text"] != review["text"]
            ]
            assert [earlier["time"] for earlier in history] == sorted(eligible_times)[-3:]
            assert all(
                get_identity(earlier) in train_identities and earlier["text"] != review["text"] for earlier in history
            )


@given(st.lists(review_strategy, max_size=30), review_strategy, st.booleans())
def test_inline_and_looked_up_histories_agree(rows, review, is_dated):
    rows, review = [clean_review(row if is_dated else row | {"time": None}) for row in rows], clean_review(review)
    with_histories = ReviewTable(rows).attach_histories(review, 3)
    for entity_type in ENTITY_TYPES:
        inline = [
            row
            for row in rows
            if review[f"{entity_type}_id"] and row[f"{entity_type}_id"] == review[f"{entity_type}_id"]
        ]
        selected = find_inline_history(review | {f"{entity_type}_history": inline}, entity_type, 3, False)
        assert list(map(get_identity, selected)) == list(map(get_identity, with_histories[f"{entity_type}_history"]))
