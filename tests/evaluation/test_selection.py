"""`hhrrs evaluate` scores held-out reviews only, and counts those that it leaves out."""

import json

import pytest
from support.checkpoints import remove_private_files
from support.factories import PLANTED_CUSTOMER, PLANTED_SENTENCE, generate_reviews, write_jsonl

from modeling_hhrrs import load_reviews
from modeling_hhrrs.data.reading import read_table
from modeling_hhrrs.data.trained_texts import compute_review_digests


@pytest.fixture
def evaluate(cli, tmp_path):
    """Returns the metrics and the scored rows."""

    def run_evaluate(model, data, *flags):
        output = tmp_path / "predictions.jsonl"
        metrics = cli("evaluate", model, data, "--max_length", 4, "--num_beams", 1, "--output", output, *flags).json
        return metrics, [json.loads(line) for line in output.read_text().splitlines()]

    return run_evaluate


@pytest.fixture(scope="module")
def trained_texts(data):
    return set(load_reviews(data, "train", validation_size=0.1)["text"])


def get_texts(rows):
    return {row["text"] for row in rows}


@pytest.mark.parametrize("export_id", [str.upper, "shop-{}".format])
def test_training_rows_are_left_out_after_ids_change(evaluate, trained, trained_texts, tmp_path, export_id):
    reviews = [review | {"customer_id": export_id(review["customer_id"])} for review in generate_reviews(120)]
    export = write_jsonl(tmp_path / "export.jsonl", reviews + generate_reviews(40, seed=1))
    metrics, rows = evaluate(trained, export)
    test_texts = get_texts(load_reviews(export, "test"))
    assert get_texts(rows) == test_texts - trained_texts
    assert metrics["left_out"]["trained"] == len(test_texts & trained_texts) > 0


@pytest.mark.parametrize("has_digests", [True, False])
def test_training_rows_are_left_out_of_data_split_by_another_rule(
    cli, evaluate, trained, data, trained_texts, tmp_path, has_digests
):
    model = trained if has_digests else remove_private_files(trained, tmp_path / "model")
    cli("prepare", data, "--output_dir", tmp_path / "prepared", "--split_seed", 1, "--test_size", 0.3)
    _, rows = evaluate(model, tmp_path / "prepared")
    assert get_texts(rows) == get_texts(load_reviews(tmp_path / "prepared", "test")) - trained_texts


def test_fine_tuning_keeps_the_digests_of_earlier_training(cli, evaluate, bart, data, tmp_path):
    flags = ["--max_steps", 1, "--max_eval_samples", 0, "--split_by", "time", "--save_strategy", "no"]
    older = [review | {"time": review["time"].replace("2020", "2016")} for review in generate_reviews(40, seed=1)]
    cli("train", data, "--model_name_or_path", bart, "--output_dir", tmp_path / "first", *flags)
    older_data = write_jsonl(tmp_path / "older.jsonl", older)
    cli("train", older_data, "--model_name_or_path", tmp_path / "first", "--output_dir", tmp_path / "second", *flags)
    _, rows = evaluate(tmp_path / "second", data)
    assert get_texts(rows) == get_texts(load_reviews(data)) - get_texts(load_reviews(data, "train", split_by="time"))


def test_data_with_only_training_rows_are_refused(cli, evaluate, trained, data, tmp_path):
    export = write_jsonl(tmp_path / "export.jsonl", load_reviews(data, "train", validation_size=0.1))
    assert "nothing to score" in cli("evaluate", trained, export, "--split", "all", fails=True).err
    assert evaluate(trained, export, "--split", "train")[0]["left_out"] == {"near_copy": 0, "trained": 0}


def test_reposts_of_training_rows_are_left_out_and_counted(evaluate, trained, data, trained_texts, tmp_path):
    reposts = [review | {"text": review["text"] + " EDIT: it broke"} for review in generate_reviews(120)]
    export = write_jsonl(tmp_path / "export.jsonl", generate_reviews(120) + reposts)
    for flags in [], ["--split", "all"]:
        metrics, rows = evaluate(trained, export, *flags)
        assert not {text.removesuffix(" EDIT: it broke") for text in get_texts(rows)} & trained_texts
        assert sum(metrics["left_out"].values()) > 0


def test_another_customer_with_the_same_short_text_is_scored(evaluate, trained, trained_texts, tmp_path):
    review = {"customer_id": "new", "text": min(trained_texts, key=len), "summary": "Mine"}
    assert evaluate(trained, write_jsonl(tmp_path / "new.jsonl", [review]), "--split", "all")[0]["rows"] == 1


def test_split_all_uses_earlier_rows_as_summarize_does(cli, evaluate, trained, tmp_path):
    export = write_jsonl(tmp_path / "new.jsonl", generate_reviews(30, seed=1))
    metrics, rows = evaluate(trained, export, "--split", "all")
    expected = cli("summarize", trained, export, "--max_length", 4, "--num_beams", 1, "--dtype", "float32").rows
    assert metrics["coverage"]["customer_history"] > 0
    assert [row["rating_scores"] for row in rows] == [pytest.approx(row["rating_scores"], abs=1e-5) for row in expected]


def test_the_digests_hold_no_text_and_a_corrupt_file_is_refused(cli, trained, data, tmp_path):
    model = remove_private_files(trained, tmp_path / "model")
    content = (trained / "_trained_texts.npy").read_bytes()
    assert PLANTED_CUSTOMER.encode() not in content and PLANTED_SENTENCE.encode() not in content
    (model / "_trained_texts.npy").write_bytes(content[:-10])
    assert "truncated or corrupt" in cli("evaluate", model, data, fails=True).err


def test_stored_digests_never_change():
    short = {"customer_id": "Ann", "text": "Très bien…", "summary": "Good", "rating": 5, "time": "2020-01-02"}
    assert compute_review_digests(read_table([short, {"text": "long " * 20}])).tolist() == [
        [-7834673206243537680, -301399498601840647],
        [8124738473748720623, 4271459186261170949],
    ]


def test_fine_tuning_does_not_validate_on_earlier_training_rows(cli, trained, data, trained_texts, tmp_path):
    flags = ["--max_steps", 1, "--split_seed", 1, "--validation_size", 0.3, "--save_strategy", "no"]
    metrics = cli("train", data, "--model_name_or_path", trained, "--output_dir", tmp_path, *flags).json
    validation_texts = get_texts(load_reviews(data, "validation", split_seed=1, validation_size=0.3))
    assert metrics["eval_summaries_scored"] == len(validation_texts - trained_texts)
