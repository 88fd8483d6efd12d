"""Past releases, extracted from the git history."""

import io
import shutil
import subprocess
import zipfile

import pytest
from support.factories import ROOT


def require_commits(*commits):
    command = ["git", "show", "--quiet", *commits]
    if not shutil.which("git") or subprocess.run(command, cwd=ROOT, capture_output=True).returncode:
        pytest.skip(f"the git history lacks one of {commits}")


def extract_release(commit, directory):
    paths = ["modeling_hhrrs", "configuration", "model_cards"]
    archive = subprocess.check_output(["git", "archive", "--format=zip", commit, *paths], cwd=ROOT)
    zipfile.ZipFile(io.BytesIO(archive)).extractall(directory)
