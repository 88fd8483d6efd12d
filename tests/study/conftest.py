import json

import pytest

from modeling_hhrrs.study.plan import read_study


@pytest.fixture
def write_study(tmp_path):
    """Writes a study with one table, named t, and returns its path. `rows` is a YAML mapping without its braces."""

    def write(rows):
        path = tmp_path / "study.yaml"
        path.write_text(f"tables: {{t: {{rows: {{{rows}}}}}}}")
        return str(path)

    return write


@pytest.fixture
def create_run(write_study):
    def create(flags=""):
        (run,) = read_study(write_study(f"a: {{{flags}}}"))["t"]
        return run

    return create


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "output"


@pytest.fixture
def run_rows(cli, bart, data, write_study, output_directory):
    """Runs `hhrrs study` on `rows`. Unless a row or `flags` say otherwise, each run trains for one step."""

    def run(rows, *flags, fails=False):
        defaults = ["--model_name_or_path", bart, "--max_steps", 1, "--max_eval_samples", 0, "--max_summary_length", 4]
        return cli("study", write_study(rows), data, "--output_dir", output_directory, *defaults, *flags, fails=fails)

    return run


@pytest.fixture
def read_results(output_directory):
    def read():
        return [json.loads(path.read_text()) for path in (output_directory / "results").iterdir()]

    return read
