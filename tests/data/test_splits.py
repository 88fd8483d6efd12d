import pytest
from support.factories import generate_reviews

from modeling_hhrrs import load_reviews
from modeling_hhrrs.data.preparation import prepare_data
from modeling_hhrrs.data.splits import Split


@pytest.mark.parametrize("rule", [Split(), Split("customer"), Split(validation_size=20, test_size=30), Split("time")])
def test_larger_export_moves_no_review_to_another_split(rule):
    rows = generate_reviews(600, customers=80)
    smaller = prepare_data(rows[:300], rule=rule)
    larger = prepare_data(rows[::-1], rule=smaller.rule)
    for name, table in smaller.splits.items():
        assert len(table) and set(table["text"].to_pylist()) < set(larger.splits[name]["text"].to_pylist())


def test_split_by_time_holds_out_the_newest_reviews():
    splits = prepare_data(generate_reviews(400), rule=Split("time")).splits
    train, validation, test = (table["time"].to_pylist() for table in splits.values())
    assert max(train) < min(validation) and max(validation) < min(test)


def test_split_by_customer_keeps_each_customer_in_one_split():
    rows = generate_reviews(400, customers=60)
    tables = prepare_data(rows, rule=Split("customer")).splits.values()
    customer_counts = [len(set(table["customer_id"].to_pylist())) for table in tables]
    assert sum(customer_counts) == len({row["customer_id"] for row in rows})


def test_sizes_from_one_up_are_row_counts():
    prepared = prepare_data(generate_reviews(400), rule=Split(validation_size=7, test_size=9))
    assert prepared.report["splits"] == {"train": 384, "validation": 7, "test": 9}


def test_split_seed_changes_the_test_split():
    rows = generate_reviews(400)
    assert load_reviews(rows, "test")["text"] != load_reviews(rows, "test", split_seed=1)["text"]


def test_copy_across_fixed_splits_is_kept_in_the_held_out_one():
    rows = generate_reviews(5)
    prepared = prepare_data({"train": rows, "test": rows[:2]}, rule=Split())
    assert prepared.report["splits"] == {"train": 3, "validation": 0, "test": 2}


def test_length_filter_counts_a_final_full_stop():
    def create_review(word_count, summary):
        return {"text": " ".join(["word"] * word_count), "summary": summary, "customer_id": summary}

    kept = [create_review(16, "just three words"), create_review(800, "two, words")]
    dropped = [
        create_review(15, "just three words"),
        create_review(801, "just three words"),
        create_review(20, "two words."),
        create_review(20, None),
    ]
    assert load_reviews(kept + dropped, length_filter=True)["text"] == [row["text"] for row in kept]
