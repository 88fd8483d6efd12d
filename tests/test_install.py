"""The package works once installed in a new environment."""

import json
import os
import subprocess
import sys

import pytest
from support.factories import ROOT

pytestmark = pytest.mark.install


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_trains_and_summarizes_outside_the_checkout(source, bart, data, tmp_path):
    def run_command(*command):
        return subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True, check=True).stdout

    run_command(sys.executable, "-m", "venv", "env")
    pip, hhrrs = tmp_path / "env/bin/pip", tmp_path / "env/bin/hhrrs"
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run_command(pip, "wheel", "--no-deps", ROOT)
        (package,) = tmp_path.glob("hhrrs-*.whl")
    run_command(pip, "install", "--no-compile", os.environ.get("TORCH", "torch"), package)

    flags = ["--recipe", "paper", "--model_name_or_path", bart, "--max_steps", "2"]
    run_command(hhrrs, "train", data, "--output_dir", "run", *flags)
    card = (tmp_path / "run/README.md").read_text()
    assert "model-index" in card and "## Citation" in card
    assert "EndpointHandler" in (tmp_path / "run/handler.py").read_text()
    output = run_command(hhrrs, "summarize", "run", data, "--max_length", "5")
    rows = [json.loads(line) for line in output.splitlines()]
    assert len(rows) == 120 and all(1 <= row["predicted_rating"] <= 5 for row in rows)
    assert "ingrid" in run_command(hhrrs, "demo", "--model_name_or_path", bart, "--max_steps", "2")
