"""Cost grows linearly with the input. benchmarks/scaling.py has the timings; these tests count work instead."""

import gzip
import io
import json
import sys
import tracemalloc
import unicodedata
from datetime import datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.factories import write_jsonl

from modeling_hhrrs import ReviewTable, UserInputError, load_reviews
from modeling_hhrrs.data.json_stream import JsonStream
from modeling_hhrrs.data.reading import read_table
from modeling_hhrrs.evaluation.metrics import compute_rouge_scores
from modeling_hhrrs.evaluation.prediction_files import match_predictions
from modeling_hhrrs.review_cleaning import MAX_FIELD_LENGTH, clean_review, clean_text

json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(st.text(max_size=3), values, max_size=3),
)


def count_executed_lines(function):
    line_count = 0

    def count_line(frame, event, argument):
        nonlocal line_count
        line_count += 1
        return count_line

    previous_trace = sys.gettrace()
    sys.settrace(count_line)
    try:
        function()
    finally:
        sys.settrace(previous_trace)
    return line_count


def assert_linear(create_task, size):
    small_count, large_count = (count_executed_lines(create_task(count)) for count in (size, 4 * size))
    assert large_count < 5 * small_count


def test_an_unclosed_tag_at_the_length_limit_stays_text():
    """A pattern that backtracks needs hours for this."""
    assert clean_text("<a x=" + " " * (MAX_FIELD_LENGTH - 5)) == "<a x="


def test_combining_marks_reach_unicodedata_in_canonical_order(monkeypatch):
    text, normalize, arguments = "a" + "\u0301\u0316\u0f73\u0344" * 1000 + " e\u0301", unicodedata.normalize, []
    monkeypatch.setattr(unicodedata, "normalize", lambda form, value: arguments.append(value) or normalize(form, value))
    assert clean_text(text) == normalize("NFC", text)
    assert max(arguments, key=len) == normalize("NFD", text)


def test_json_lines_with_a_new_key_in_each_row(tmp_path):
    def create_task(row_count):
        rows = [{"text": f"review {index}", f"key{index}": 1} for index in range(row_count)]
        path = write_jsonl(tmp_path / f"{row_count}.jsonl", [{"text": "first"}] * 1000 + rows)
        return lambda: read_table(path)

    assert_linear(create_task, 100)


def test_too_many_spellings_of_one_field_are_refused():
    with pytest.raises(UserInputError, match="named like a field; the limit is 200"):
        load_reviews([{"text": "a", "text" + "_" * index: "b"} for index in range(1, 300)])


def test_a_csv_file_with_very_many_columns(tmp_path):
    """Comparing each name with every other needs minutes for this."""
    (tmp_path / "a.csv").write_text("text," + ",".join(f"c{index}" for index in range(100_000)) + "\na" + "," * 100_000)
    assert load_reviews(tmp_path / "a.csv")["text"] == ["a"]


def test_predictions_with_equal_texts(tmp_path):
    def create_task(row_count):
        rows = [
            {"text": "Good", "customer_id": f"c{index}", "predicted_summary": f"s{index}"} for index in range(row_count)
        ]
        path, reviews = write_jsonl(tmp_path / f"{row_count}.jsonl", rows), list(map(clean_review, rows))
        return lambda: match_predictions(reviews, str(path))

    assert_linear(create_task, 100)


@pytest.mark.parametrize("customer_id", [None, "one customer"])
@pytest.mark.parametrize("text", ["review {}", "Good"])
def test_adding_reviews_to_one_timeline(customer_id, text):
    def create_task(row_count):
        table, shared = ReviewTable(), {"customer_id": customer_id, "product_id": "p"}
        reviews = [
            shared | {"text": text.format(index), "time": datetime(2020, 1, 1) + timedelta(hours=index)}
            for index in range(row_count)
        ]
        return lambda: list(map(table.add, reviews))

    assert_linear(create_task, 100)


@pytest.mark.parametrize("prefix", ["[\n", '{\n"reviews": ['])
def test_a_compressed_json_document_is_refused_before_it_is_in_memory(tmp_path, prefix):
    path = tmp_path / "a.json.gz"
    path.write_bytes(gzip.compress(f'{prefix}{{"text": "'.encode()) + gzip.compress(b"x" * 10**6) * 150)
    tracemalloc.start()
    try:
        with pytest.raises(UserInputError, match="line 2 has a value over the limit"):
            read_table(path)
        assert tracemalloc.get_traced_memory()[1] < 80e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("wrap", [list, lambda rows: {"count": 1.5, "reviews": rows, "data": [1], "next": None}])
def test_a_large_json_document_is_read_completely(tmp_path, wrap):
    rows = [{"text": f"café {index} " + "x" * 4000} for index in range(300)]
    (tmp_path / "a.json").write_text(json.dumps(wrap(rows), indent=1))
    assert load_reviews(tmp_path / "a.json").select_columns("text").to_list() == rows


@pytest.mark.parametrize("value", ["NaN", "-Infinity", "1e400", "0.1", str(10**30), r'"a\ud83d b"', r'"a\ude00"'])
def test_streamed_json_has_the_values_of_json_loads(value):
    document = f"[{value}]"
    assert repr(list(JsonStream(io.StringIO(document), 100).iterate_array())) == repr(json.loads(document))


@pytest.mark.parametrize("ending", ["", ",]", "] []", ' {"text": "b"}]', ', {"text": tru}]'])
def test_an_error_in_a_large_json_document_names_its_line(tmp_path, ending):
    (tmp_path / "a.json").write_text("[" + ",".join([f'\n{{"text": "{"x" * 4000}"}}'] * 300) + ending)
    with pytest.raises(UserInputError, match="line 301 is not valid JSON"):
        load_reviews(tmp_path / "a.json")


@given(st.lists(json_values, max_size=5), st.integers(1, 9), st.sampled_from([None, 1]))
def test_streamed_json_does_not_depend_on_chunk_boundaries(values, chunk_length, indent):
    class ShortReads(io.StringIO):
        def read(self, size):
            return super().read(min(size, chunk_length))

    assert list(JsonStream(ShortReads(json.dumps(values, indent=indent)), 10**6).iterate_array()) == values


def test_rouge_refuses_two_summaries_over_the_limit():
    with pytest.raises(UserInputError, match="limit of 1024 words"):
        compute_rouge_scores(["word " * 1025], ["word " * 1025])
