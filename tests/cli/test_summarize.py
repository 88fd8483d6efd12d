import csv
import json
import shutil

import pyarrow.parquet as pq
import pytest
from support.factories import PLANTED_CUSTOMER, generate_reviews, write_jsonl
from support.mock_pipeline import MockPipeline, install_mock_pipeline

from modeling_hhrrs.data.reading import Reader

PREDICTION_COLUMNS = {"predicted_summary", "predicted_rating", "rating_scores", "summary_confidence", "rating_used"}
SHOP_ROWS = [
    {"text": "first 90", "title": " Good &amp; cheap", "rating": 5},
    {"text": "second 90", "title": "", "rating": 1},
    {"text": "third 10", "title": "Five Stars", "rating": 5},
    {"text": "fourth 50"},
    {"text": "", "title": ""},
    {"text": "", "title": "Title only"},
]


@pytest.fixture
def summarize(cli, trained, tmp_path):
    def run_summarize(rows, *flags, **kwargs):
        return cli("summarize", trained, write_jsonl(tmp_path / "input.jsonl", rows), *flags, **kwargs)

    return run_summarize


@pytest.fixture
def mock_pipeline(monkeypatch):
    install_mock_pipeline(monkeypatch)


def get_column(rows, name):
    return [row[name] for row in rows]


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_every_row_is_written_in_order_with_its_own_fields(summarize):
    reviews = [review | {"note": {"id": index}} for index, review in enumerate(generate_reviews(40))]
    reviews[3:3] = [{"text": ""}, {}, reviews[0]]
    rows = summarize(reviews, "--batch_size", 1, "--num_beams", 1, "--max_length", 5).rows
    assert [{name: row[name] for name in row.keys() - PREDICTION_COLUMNS} for row in rows] == reviews
    assert [row["predicted_summary"] is None for row in rows] == [index in (3, 4) for index in range(43)]
    assert rows[0] == rows[5] and sum(rows[0]["rating_scores"]) == pytest.approx(1)


def test_the_coverage_message_counts_the_predicted_reviews(summarize, mock_pipeline):
    rows = [{"text": "a", "customer_id": PLANTED_CUSTOMER}, {"text": "b", "customer_id": "new"}, {"text": ""}]
    assert "a known customer 50%" in summarize(rows).err


def test_histories_come_from_the_history_file_or_else_from_earlier_rows(summarize, tmp_path):
    earlier = {"customer_id": "z", "text": "awful", "rating": 1, "time": 1}
    later = {"customer_id": "z", "text": "amp", "rating": 1, "time": 2}

    def get_rating_scores(rows, *flags):
        return summarize(rows, "--dtype=float32", "--max_length", 4, *flags).rows[0]["rating_scores"]

    expected = get_rating_scores([later], "--history", write_jsonl(tmp_path / "history.jsonl", [earlier]))
    assert get_rating_scores([later, earlier]) == pytest.approx(expected, abs=1e-5)
    assert get_rating_scores([later]) != pytest.approx(expected, abs=1e-5)


def test_columns_apply_to_the_history_only_where_they_fit(summarize, mock_pipeline, data):
    rows = [{"Prose": "good amp", "customer_id": PLANTED_CUSTOMER}]
    result = summarize(rows, "--history", data, "--columns", "text=Prose,summary=")
    assert "text=text, summary=summary" in result.err and "a customer history 100%" in result.err


def test_the_columns_that_the_model_stores_are_recognised(cli, trained, mock_pipeline, tmp_path):
    model = shutil.copytree(trained, tmp_path / "model", ignore=shutil.ignore_patterns("checkpoint-*"))
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"data_columns": "text=Prose"}))
    rows = cli("summarize", model, write_jsonl(tmp_path / "a.jsonl", [{"Prose": "good amp"}])).rows
    assert get_column(rows, "predicted_summary") == ["good"]


def test_the_readers_warnings_are_printed(summarize, mock_pipeline, monkeypatch):
    monkeypatch.setattr(Reader, "get_warnings", lambda reader: ["The column Stars2 is not used."])
    assert "The column Stars2 is not used." in summarize([{"text": "a"}]).err


@pytest.mark.parametrize("has_bf16", [False, True])
def test_the_default_dtype_is_bf16_where_the_hardware_has_it(summarize, monkeypatch, has_bf16):
    monkeypatch.setattr("modeling_hhrrs.evaluation.inference.has_fast_bf16", lambda: has_bf16)
    reviews = generate_reviews(3)
    by_dtype = [summarize(reviews, "--max_length", 4, "--dtype", dtype).rows for dtype in ("float32", "bfloat16")]
    assert summarize(reviews, "--max_length", 4).rows == by_dtype[has_bf16] != by_dtype[not has_bf16]


def test_a_formula_stays_text_in_csv(summarize, mock_pipeline, tmp_path):
    rows = [{"text": "=1+1 café", "n": "-5"}, {"text": "@good\namp", "+late": 2.5}]
    assert summarize(rows, "--output", tmp_path / "out.csv").out == ""
    first, second = read_csv(tmp_path / "out.csv")
    assert (first["text"], first["n"], second["text"], second["'+late"]) == ("'=1+1 café", "-5", "'@good\namp", "2.5")


def test_a_column_of_mixed_types_becomes_json_text_in_parquet(summarize, mock_pipeline, tmp_path):
    summarize([{"text": "=1+1", "extra": 1}, {"text": "b", "extra": {"a": [1]}}], "--output", tmp_path / "out.parquet")
    first, second = pq.read_table(tmp_path / "out.parquet").to_pylist()
    assert (first["text"], first["extra"], second["extra"]) == ("=1+1", "1", '{"a": [1]}')
    assert first["rating_scores"] == [0.2] * 5


def test_alternatives_are_the_same_in_every_format(summarize, tmp_path):
    reviews, flags = [*generate_reviews(2), {"text": ""}], ["--num_return_sequences", 3, "--max_length", 6]
    expected = get_column(summarize(reviews, *flags).rows, "alternatives")
    assert [len(alternatives) for alternatives in expected] == [2, 2, 0]
    for name in "out.csv", "out.parquet":
        summarize(reviews, *flags, "--output", tmp_path / name)
    for rows in read_csv(tmp_path / "out.csv"), pq.read_table(tmp_path / "out.parquet").to_pylist():
        assert [json.loads(cell) for cell in get_column(rows, "alternatives")] == expected


def test_ratings_are_used_by_default(summarize, mock_pipeline):
    assert get_column(summarize(SHOP_ROWS).rows, "rating_used") == [True, True, True, False, False, False]


def test_use_rating_false_reaches_the_pipeline(summarize, mock_pipeline):
    assert not any(get_column(summarize(SHOP_ROWS, "--use_rating", "false").rows, "rating_used"))


def test_only_missing_generates_for_blank_and_filler_summaries(summarize, mock_pipeline):
    rows = summarize(SHOP_ROWS, "--only_missing").rows
    assert get_column(rows, "predicted_summary") == [None, "second", "third", "fourth", None, None]
    assert get_column(rows, "final_summary") == [" Good &amp; cheap", "second", "third", "fourth", None, "Title only"]
    assert get_column(rows, "summary_generated") == [False, True, True, True, False, False]


def test_min_confidence_empties_only_generated_summaries_below_it(summarize, mock_pipeline):
    rows = summarize(SHOP_ROWS, "--only_missing", "--min_confidence", 0.5).rows
    assert get_column(rows, "final_summary") == [" Good &amp; cheap", "second", None, "fourth", None, "Title only"]
    assert get_column(rows, "summary_generated") == [False, True, False, True, False, False]
    assert (rows[2]["predicted_summary"], rows[2]["summary_confidence"]) == ("third", 0.1)


def test_min_confidence_alone_applies_to_every_row(summarize, mock_pipeline):
    rows = summarize(SHOP_ROWS, "--min_confidence", 0.6).rows
    assert get_column(rows, "final_summary") == ["first", "second", None, None, None, None]


def test_min_confidence_is_refused_for_a_model_without_a_confidence(summarize, monkeypatch):
    install_mock_pipeline(monkeypatch, has_confidence=False)
    assert "--min_confidence needs a model" in summarize(SHOP_ROWS, "--min_confidence", 0.5, fails=True).err


def test_min_confidence_is_refused_for_a_summary_without_a_confidence(summarize, mock_pipeline):
    assert "--min_confidence needs each" in summarize([{"text": "a"}], "--min_confidence", 0.5, fails=True).err


def test_an_input_column_with_the_name_of_an_added_one_is_renamed(summarize, mock_pipeline):
    result = summarize([{"text": "new", "final_summary": "a", "input_final_summary": "b"}], "--only_missing")
    (row,) = result.rows
    assert (row["final_summary"], row["input_final_summary"], row["input_input_final_summary"]) == ("new", "b", "a")
    assert "final_summary is written as input_input_final_summary" in result.err


def test_a_failure_keeps_the_earlier_output(summarize, mock_pipeline, tmp_path, monkeypatch):
    output = tmp_path / "output" / "out.jsonl"
    output.parent.mkdir()
    output.write_text("old")
    predict = MockPipeline.__call__

    def fail_on_last_review(pipeline, reviews):
        if reviews[-1]["text"] == "last":
            raise OSError("disk full")
        return predict(pipeline, reviews)

    monkeypatch.setattr(MockPipeline, "__call__", fail_on_last_review)
    assert "disk full" in summarize([*generate_reviews(100), {"text": "last"}], "--output", output, fails=True).err
    assert [path.read_text() for path in output.parent.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("row", "flags", "expected"),
    [
        ({"text": "a", "rating": 9}, [], "rating 9 is outside the scale 1-5"),
        ({"text": "a"}, ["--output", "out.docx"], ".parquet"),
        ({"text": "a"}, ["--output", "input.jsonl"], "is an input"),
        ({"text": "a"}, ["--min_confidence", 50], "between 0 and 1, got 50"),
        ({"text": "a"}, ["--num_return_sequences", 0], "num_return_sequences"),
        ({"text": "a"}, ["--cuda_graphs", "--dtype", "int8"], "--cuda_graphs"),
    ],
)
def test_bad_input_gives_one_line_and_no_output(summarize, tmp_path, monkeypatch, row, flags, expected):
    monkeypatch.chdir(tmp_path)
    result = summarize([row], *flags, fails=True)
    assert expected in result.err and len(result.err.strip().splitlines()) == 1 and not result.out


def test_a_missing_model_is_refused(cli, data, tmp_path):
    assert "is not a model" in cli("summarize", tmp_path / "missing", data, fails=True).err


def test_a_plain_bart_is_refused(cli, bart, data):
    assert "plain BART" in cli("summarize", bart, data, fails=True).err
