import csv
import json
import shutil

import pyarrow.parquet as pq
import pytest
from support.factories import PLANTED_CUSTOMER, create_model, generate_reviews, write_jsonl
from support.mock_pipeline import MockPipeline, install_mock_pipeline

from modeling_hhrrs import load_reviews
from modeling_hhrrs.data.reading import Reader

PREDICTION_COLUMNS = {
    "predicted_summary",
    "predicted_rating",
    "rating_scores",
    "summary_confidence",
    "needs_review",
    "rating_used",
}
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


def test_the_default_dtype_is_fp32_as_in_evaluate_also_where_the_hardware_has_bf16(summarize, monkeypatch):
    monkeypatch.setattr("modeling_hhrrs.evaluation.inference.has_fast_bf16", lambda: True)
    reviews = generate_reviews(3)
    fp32_rows, bf16_rows = (summarize(reviews, "--max_length", 4, "--dtype", name).rows for name in ("float32", "auto"))
    assert summarize(reviews, "--max_length", 4).rows == fp32_rows != bf16_rows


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
    reviews, flags = [*generate_reviews(2), {"text": ""}], ["--num_return_sequences", 3, "--consensus", "false"]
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


def test_min_confidence_alone_predicts_every_row_but_replaces_no_title(summarize, mock_pipeline):
    rows = summarize(SHOP_ROWS, "--min_confidence", 0.6).rows
    assert rows[0]["predicted_summary"] == "first"
    assert get_column(rows, "final_summary") == [" Good &amp; cheap", "second", None, None, None, "Title only"]


@pytest.mark.parametrize("row_count", [0, 1200], ids=["in the first row", "in a late row"])
def test_only_missing_refuses_titles_in_a_column_that_is_not_recognised(summarize, mock_pipeline, row_count):
    rows = [*[{"text": "a"}] * row_count, {"text": "b", "Titel": "Sehr gut"}]
    assert "'Titel'" in summarize(rows, "--only_missing", fails=True).err


@pytest.mark.parametrize(("columns", "expected"), [("summary=Titel", "Sehr gut"), ("summary=", "b")])
def test_only_missing_follows_an_explicit_summary_column(summarize, mock_pipeline, columns, expected):
    (row,) = summarize([{"text": "b", "Titel": "Sehr gut"}], "--only_missing", "--columns", columns).rows
    assert row["final_summary"] == expected


def test_only_missing_publishes_no_product_name(summarize, mock_pipeline):
    rows = [{"text": f"good {index}", "sku": index % 2, "title": ["Mug", "Jug"][index % 2]} for index in range(6)]
    for further_columns in {}, {"Review Title": ""}:
        output_rows = summarize([row | further_columns for row in rows], "--only_missing").rows
        assert get_column(output_rows, "final_summary") == ["good"] * 6


@pytest.mark.parametrize(("name", "flags"), [("out.jsonl", []), ("out.csv", ["--escape_formulas", "false"])])
def test_a_title_is_published_exactly(summarize, mock_pipeline, tmp_path, name, flags):
    titles = ["+1 for these", "@seller thanks", "Not what I expected..."]
    rows = [{"text": "Not what I expected at all", "title": title} for title in titles]
    summarize(rows, "--only_missing", "--output", tmp_path / name, *flags)
    text = (tmp_path / name).read_text()
    output_rows = read_csv(tmp_path / name) if flags else list(map(json.loads, text.splitlines()))
    assert get_column(output_rows, "final_summary") == titles


def test_generated_titles_are_not_read_back_as_the_customers(summarize, mock_pipeline, tmp_path):
    summarize(SHOP_ROWS, "--only_missing", "--output", tmp_path / "out.csv")
    reviews = load_reviews(tmp_path / "out.csv", columns="summary=final_summary")
    assert list(reviews["summary"]) == ["Good & cheap", None, None, None]


def test_a_model_that_was_trained_without_summaries_writes_none(cli, bart, data, tmp_path):
    flags = ["--model_name_or_path", bart, "--max_steps", 1, "--max_eval_samples", 0, "--bf16", "false"]
    cli("train", data, "--columns", "summary=", "--output_dir", tmp_path / "model", *flags)
    assert "predicts only ratings" in cli("summarize", tmp_path / "model", data, "--only_missing", fails=True).err
    row = cli("summarize", tmp_path / "model", data, "--max_length", 4).rows[0]
    assert row["predicted_summary"] is None and row["predicted_rating"] in range(1, 6)


def test_a_missing_product_column_is_reported(summarize, mock_pipeline):
    assert "is read as product_id" in summarize([{"text": "a", "Artikel": "p0-1"}]).err
    assert "is read as product_id" not in summarize([{"text": "a", "sku": "p0-1"}]).err


def test_min_confidence_is_refused_without_the_scorer(summarize):
    flags = ["--min_confidence", 0.5, "--consensus", "false"]
    assert "min_confidence=0.5 needs the scorer" in summarize(SHOP_ROWS, *flags, fails=True).err


def test_a_summary_that_needs_review_is_not_final_by_default(summarize):
    (row,) = summarize([{"text": "good" + " amp" * 50}], "--only_missing", "--summary_style", "quote").rows
    assert row["predicted_summary"].startswith("Good amp")
    assert (row["needs_review"], row["final_summary"], row["summary_generated"]) == (True, None, False)


def test_an_input_column_with_the_name_of_an_added_one_is_renamed(summarize, mock_pipeline):
    result = summarize(
        [{"text": "new", "final_summary": "a", "input_final_summary": "b", "title": ""}], "--only_missing"
    )
    (row,) = result.rows
    assert (row["final_summary"], row["input_final_summary"], row["input_input_final_summary"]) == ("new", "b", "a")
    assert "final_summary is written as input_input_final_summary" in result.err


@pytest.fixture
def interrupted_run(summarize, mock_pipeline, tmp_path, monkeypatch):
    """The reviews and the output path of a run that failed after 96 rows, and the texts that are predicted later."""
    reviews, predicted_texts = [*generate_reviews(100), {"text": "last"}], []
    output = tmp_path / "output" / "out.jsonl"
    output.parent.mkdir()
    output.write_text("old")
    predict = MockPipeline.__call__

    def fail_on_last_review(pipeline, reviews):
        if reviews[-1]["text"] == "last":
            raise OSError("disk full")
        return predict(pipeline, reviews)

    def record_texts(pipeline, reviews):
        predicted_texts.extend(get_column(reviews, "text"))
        return predict(pipeline, reviews)

    monkeypatch.setattr(MockPipeline, "__call__", fail_on_last_review)
    assert "disk full" in summarize(reviews, "--output", output, fails=True).err
    monkeypatch.setattr(MockPipeline, "__call__", record_texts)
    return reviews, output, predicted_texts


def test_a_failure_keeps_the_earlier_output(interrupted_run):
    _, output, _ = interrupted_run
    assert output.read_text() == "old"


def test_the_same_command_resumes_and_leaves_only_its_output(summarize, interrupted_run):
    reviews, output, predicted_texts = interrupted_run
    with output.with_name(".out.jsonl.partial").open("ab") as journal:
        journal.write(b'{"summary": "cut sh')
    assert "Resuming after 96 of 101 rows" in summarize(reviews, "--output", output).err
    assert len(predicted_texts) == 5 and list(output.parent.iterdir()) == [output]
    assert output.read_text() == summarize(reviews).out


@pytest.mark.parametrize("change", ["data", "options", "model"])
def test_another_job_does_not_resume(summarize, interrupted_run, trained, change):
    reviews, output, predicted_texts = interrupted_run
    if change == "data":
        reviews[0]["text"] = "edited"
    if change == "model":
        (trained / "model.safetensors").touch()
    summarize(reviews, "--output", output, *(["--num_beams", 2] if change == "options" else []))
    assert len(predicted_texts) == len(reviews)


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


def test_a_model_without_customer_embeddings_reports_a_missing_customer_column(cli, bart, tmp_path):
    create_model(bart).save_pretrained(tmp_path / "model")
    data = write_jsonl(tmp_path / "new.jsonl", [{"text": "good amp", "product_id": "amp"}])
    messages = cli("summarize", tmp_path / "model", data, "--max_length", 4).err
    assert "--columns customer_id=NAME" in messages and "known customer" not in messages
