"""A command's output replaces no input."""

import shutil

import pytest

from modeling_hhrrs import load_reviews
from modeling_hhrrs.cli import main
from modeling_hhrrs.data.formats import read_rows
from modeling_hhrrs.data.read_options import ReadOptions

FAST_GENERATION_FLAGS = ["--max_length", 4, "--num_beams", 1]


@pytest.fixture
def workspace(trained, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    shutil.copytree(trained, "model", ignore=shutil.ignore_patterns("checkpoint-*"))
    assert main(["prepare", str(data), "--output_dir", "prepared"]) == 0
    for directory in "exports/2020", "linked", "study":
        (tmp_path / directory).mkdir(parents=True)
    for path in "exports/2020/reviews.jsonl", "prepared/unread.jsonl", "study/tables.json":
        shutil.copy(data, path)
    (tmp_path / "linked/2020").symlink_to(tmp_path / "exports/2020")
    (tmp_path / "study.yaml").write_text("tables: {t: {rows: {a: {reference: first-words}}}}")
    return tmp_path


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "command",
    [
        "evaluate model exports --output exports/2020/reviews.jsonl",
        "evaluate model linked --output exports/2020/reviews.jsonl",
        "evaluate model prepared --output prepared/unread.jsonl",
        "evaluate model prepared --output model/generation_config.json",
        "summarize model prepared --output prepared/train.parquet",
        "summarize model exports --history prepared --output prepared/test.parquet",
        "summarize model exports --output model/config.json",
        "summarize model ~/exports/2020/reviews.jsonl --output exports/2020/reviews.jsonl",
        "prepare prepared/train.parquet --output_dir prepared",
        "prepare prepared --output_dir prepared --length_filter",
        "study study.yaml study/tables.json --output_dir study",
    ],
)
def test_an_output_that_would_replace_an_input_is_refused(cli, workspace, command):
    files = read_files(workspace)
    assert "is an input" in cli(*command.split(), fails=True).err
    assert read_files(workspace) == files


@pytest.mark.parametrize("output", ["model/predictions.jsonl", "prepared/predictions.csv"])
def test_earlier_predictions_beside_an_input_are_replaced(cli, workspace, output):
    for split in "validation", "test":
        cli("evaluate", "model", "prepared", "--split", split, "--output", output, *FAST_GENERATION_FLAGS)
        texts = [row["text"] for _, row in read_rows(workspace / output, ReadOptions())]
        assert sorted(texts) == sorted(load_reviews("prepared", split)["text"])
