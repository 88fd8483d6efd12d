import signal
import subprocess
import sys
from datetime import UTC, datetime

import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.review_files import load_file

from modeling_hhrrs import UserInputError
from modeling_hhrrs.data.csv_escaping import escape_formula, unescape_formula
from modeling_hhrrs.data.reading import Reader
from modeling_hhrrs.data.writers import write_rows

TOKYO_TIME = datetime.fromisoformat("2024-05-01T08:00+09:00")
WRITE_UNTIL_TERMINATED = """
import pathlib, signal, sys
from modeling_hhrrs.data.writers import write_rows

def generate_rows():
    yield {"text": "first"}
    signal.raise_signal(signal.SIGTERM)

write_rows(generate_rows(), pathlib.Path(sys.argv[1]))
"""


@pytest.mark.parametrize("name", ["a.csv", "a.parquet", "a.jsonl"])
@pytest.mark.parametrize("text", ["- cheap", "=1+1", "'- quoted", "'Tis fine"])
def test_an_output_reads_back_unchanged(tmp_path, name, text):
    row = {"text": text, "customer_id": "@ada", "customer_history": [{"text": text}], "predicted_summary": text}
    write_rows([row], tmp_path / name)
    ((loaded_row, review),) = Reader(tmp_path / name)
    assert (review["text"], review["customer_history"][0]["text"], loaded_row["predicted_summary"]) == (text,) * 3
    assert review["customer_id"] == "@ada"


def test_other_csv_files_keep_their_leading_apostrophes(tmp_path):
    assert load_file(tmp_path / "a.csv", "text\n'@home' is its name\n")[0]["text"] == "'@home' is its name"


@given(st.text("'=-@ \t1a", max_size=5))
def test_formula_escaping_is_reversible(cell):
    assert unescape_formula(escape_formula(cell)) == cell


@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
def test_a_table_output_refuses_a_new_column_in_each_row(tmp_path, name):
    with pytest.raises(UserInputError, match=r"use a \.jsonl output"):
        write_rows(({"text": "a", f"key{index}": 1} for index in range(1100)), tmp_path / name)


def test_sigterm_leaves_no_temporary_file(tmp_path):
    process = subprocess.run([sys.executable, "-c", WRITE_UNTIL_TERMINATED, tmp_path / "out.jsonl"])
    assert not list(tmp_path.iterdir())
    assert process.returncode == -signal.SIGTERM


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([2**53 + 1, 1.5], ["9007199254740993", "1.5"]),
        ([2**53 + 1, 1], [2**53 + 1, 1]),
        ([2, 1.5], [2.0, 1.5]),
        ([TOKYO_TIME, TOKYO_TIME.astimezone(UTC)], ["2024-05-01T08:00:00+09:00", "2024-04-30T23:00:00+00:00"]),
        ([TOKYO_TIME, datetime(2024, 5, 1)], ["2024-05-01T08:00:00+09:00", "2024-05-01T00:00:00"]),
    ],
)
def test_parquet_holds_each_value_exactly(tmp_path, values, expected):
    write_rows([{"value": value} for value in values], tmp_path / "a.parquet")
    assert pq.read_table(tmp_path / "a.parquet")["value"].to_pylist() == expected


def test_parquet_keeps_a_time_zone(tmp_path):
    write_rows([{"time": TOKYO_TIME}, {"time": None}], tmp_path / "a.parquet")
    assert pq.read_table(tmp_path / "a.parquet")["time"][0].as_py().isoformat() == TOKYO_TIME.isoformat()
