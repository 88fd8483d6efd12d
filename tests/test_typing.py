import re
import subprocess
import sys

from support.factories import ROOT

PROGRAM = """
from transformers import GenerationConfig

from modeling_hhrrs import HHRRSForConditionalGeneration, HHRRSProcessor


def use_api(hhrrs: HHRRSForConditionalGeneration, processor: HHRRSProcessor, settings: GenerationConfig) -> None:
    encoded = hhrrs.get_encoder()(**processor("text"))
    config = hhrrs.config
    review = processor.prepare("text")
    print(encoded.node_memory, encoded.node_memroy)
    print(settings.num_beams, settings.num_beems)
    print(hhrrs.get_encoder(), hhrrs.get_encodr())
    print(processor.collate, processor.colate)
    print(config.isolated_review, config.isolated_reveiw)
    print(review["rating"], review["ratign"])
"""


def test_mypy_reports_misspelt_attributes_and_keys(tmp_path):
    path = tmp_path / "typos.py"
    path.write_text(PROGRAM)
    # From the repository root, so that it has the settings and the cache of `make lint`.
    result = subprocess.run([sys.executable, "-m", "mypy", path], cwd=ROOT, capture_output=True, text=True)
    errors = re.findall(r"typos\.py:\d+: error: (.*)", result.stdout)
    reported_names = [re.sub(r'.* has no (?:attribute|key) "(\w+)".*', r"\1", error) for error in errors]
    expected_names = ["node_memroy", "num_beems", "get_encodr", "colate", "isolated_reveiw", "ratign"]
    assert reported_names == expected_names, result.stdout + result.stderr
