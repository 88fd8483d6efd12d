"""Checkpoints and prepared data work across releases of this package and of transformers."""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from huggingface_hub import hf_hub_download
from support.checkpoints import assert_same_predictions, load_model, remove_private_files, rewrite_as_version_2
from support.factories import create_model, generate_reviews, rewrite_as_version_1, run_python
from support.releases import extract_release, require_commits
from transformers import AutoModel, __version__, pipeline

from modeling_hhrrs import HHRRSPipeline, ReviewTable, load_reviews

SNAPSHOTS = {
    1: [-1.3487, -0.9074, -1.0375, -1.3455, 2.559, -4.9391, 3.0855, -9.8064, 3.0161],
    2: [-1.3408, -0.9236, -1.0411, -1.3419, 2.5694, -4.584, 2.7006, -9.5337, 2.7816],
}
# Version 3 only moves the customer digests out of the weights, and later ones add or change optional modules.
SNAPSHOTS |= dict.fromkeys(range(3, 9), SNAPSHOTS[2])
RESAVE_SCRIPT = """
import json, sys
sys.modules["modeling_hhrrs"] = None
import transformers
summarize = transformers.pipeline(model=sys.argv[1], trust_remote_code=True)
summarize.save_pretrained(sys.argv[2])
print(json.dumps([transformers.__version__, summarize(json.loads(sys.argv[3]))]))
"""
# Each commit, with the format version of its checkpoints.
RELEASES = {"bc2ead0": 1, "2ecb273": 2, "1557c28": 3, "3a4a389": 4, "ad14d9a": 5}
# Runs in an extracted release. It prepares data, trains a model on them, and records that model's predictions.
RELEASE_SCRIPT = """
import json, os, sys
import torch
import modeling_hhrrs
from modeling_hhrrs import HHRRSForConditionalGeneration, HHRRSPipeline, ReviewTable, load_reviews
from modeling_hhrrs.cli import main
assert modeling_hhrrs.__file__.startswith(os.getcwd())
data, bart = sys.argv[1:]
assert main(["prepare", data, "--output_dir", "prepared"]) == 0
flags = ["--max_steps", "40", "--learning_rate", "5e-3", "--bf16", "false", "--max_eval_samples", "0"]
assert main(["train", "prepared", "--output_dir", "run", "--model_name_or_path", bart, *flags]) == 0
flags = ["--history", "prepared", "--dtype", "float32", "--output", "summaries.jsonl"]
assert main(["summarize", "run", data, *flags]) == 0
model = HHRRSForConditionalGeneration.from_pretrained("run")
summarize = HHRRSPipeline(model, history=ReviewTable(load_reviews("prepared", "train")))
reviews = load_reviews("prepared", "test")
model.processor.history = summarize.processor.history
outputs = model(**model.processor(list(reviews)))
torch.save({name: outputs[name].detach() for name in ("logits", "rating_logits", "loss")}, "outputs.pt")
model.config.consensus = False  # later releases choose among the beams differently
print(json.dumps(summarize(reviews)))
"""


def run_release(commit, directory, data, bart):
    """Extracts `commit` into `directory`, runs `RELEASE_SCRIPT` there, and returns its predictions."""
    extract_release(commit, directory)
    output = run_python("-c", RELEASE_SCRIPT, data, bart, cwd=directory, PYTHONPATH=directory, CUDA_VISIBLE_DEVICES="")
    assert json.loads((directory / "run/config.json").read_text())["format_version"] == RELEASES[commit]
    return json.loads(output.splitlines()[-1])


@pytest.fixture(scope="module")
def release_runs(bart, data, tmp_path_factory):
    """Each release's directory and predictions, by commit. The releases run concurrently."""
    require_commits(*RELEASES)
    directories = {commit: tmp_path_factory.mktemp(commit) for commit in RELEASES}
    with ThreadPoolExecutor() as executor:
        futures = {commit: executor.submit(run_release, commit, directories[commit], data, bart) for commit in RELEASES}
    return {commit: (directories[commit], futures[commit].result()) for commit in RELEASES}


def select_keys(rows, keys):
    """Past releases kept the incomplete character at the end of a truncated summary."""
    return [{key: str(row[key]).rstrip("\ufffd").strip() for key in keys} for row in rows]


@pytest.mark.parametrize("commit", RELEASES)
def test_pipeline_reproduces_the_predictions_of_a_past_release(release_runs, commit):
    directory, expected = release_runs[commit]
    model = AutoModel.from_pretrained(directory / "run")
    reviews = load_reviews(directory / "prepared", "test")
    history = ReviewTable(load_reviews(directory / "prepared", "train"))
    actual = HHRRSPipeline(model, history=history, device="cpu")(reviews, consensus=False)
    assert select_keys(actual, ["summary", "rating"]) == select_keys(expected, ["summary", "rating"])
    assert len({row["summary"] for row in expected}) > 3, "a constant output would prove nothing"

    expected_scores = [pytest.approx(row["rating_scores"], abs=1e-5) for row in expected]
    assert [row["rating_scores"] for row in actual] == expected_scores
    without_history = HHRRSPipeline(model, history=ReviewTable(), device="cpu")(reviews)
    assert [row["rating_scores"] for row in without_history] != expected_scores


@pytest.mark.parametrize("commit", RELEASES)
def test_model_reproduces_the_logits_and_the_loss_of_a_past_release(release_runs, commit):
    directory, _ = release_runs[commit]
    model = AutoModel.from_pretrained(directory / "run")
    model.processor.history = ReviewTable(load_reviews(directory / "prepared", "train"))
    outputs = model(**model.processor(load_reviews(directory / "prepared", "test")))
    expected = torch.load(directory / "outputs.pt")
    torch.testing.assert_close({name: outputs[name] for name in expected}, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("commit", RELEASES)
def test_summarize_command_reproduces_the_output_of_a_past_release(release_runs, commit, cli, data):
    directory, _ = release_runs[commit]
    expected = [json.loads(line) for line in (directory / "summaries.jsonl").read_text().splitlines()]
    actual = cli("summarize", directory / "run", data, "--history", directory / "prepared", "--dtype", "float32").rows
    is_scored = RELEASES[commit] > 1
    keys = ["text", "predicted_rating"] if is_scored else ["text", "predicted_rating", "predicted_summary"]
    assert select_keys(actual, keys) == select_keys(expected, keys)
    assert all(row["predicted_summary"] and (row["summary_confidence"] is not None) == is_scored for row in actual)


def test_the_statistics_of_a_past_release_are_not_published(release_runs, cli, hub, tmp_path):
    directory, _ = release_runs["ad14d9a"]
    assert b"summary_statistics" in (directory / "run/model.safetensors").read_bytes()
    cli("push", directory / "run", "me/model", "--public")
    for name in "model.safetensors", "config.json":
        assert b"summary_statistics" not in Path(hf_hub_download("me/model", name)).read_bytes()
    assert_same_predictions(
        load_model("me/model"), load_model(remove_private_files(directory / "run", tmp_path / "old"))
    )


@pytest.mark.skipif("HHRRS_OTHER_PYTHON" not in os.environ, reason="make test-oldest runs it")
def test_checkpoint_round_trips_through_another_transformers_release(trained, tmp_path):
    reviews = [
        review | {"time": None, "customer_history": generate_reviews(4, seed=1)} for review in generate_reviews(5)
    ]
    command = [
        os.environ["HHRRS_OTHER_PYTHON"],
        "-c",
        RESAVE_SCRIPT,
        trained,
        tmp_path / "resaved",
        json.dumps(reviews),
    ]
    version, predictions = json.loads(subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, check=True).stdout)
    assert version != __version__
    expected = [row | {"rating_scores": pytest.approx(row["rating_scores"], abs=1e-5)} for row in predictions]
    for directory in trained, tmp_path / "resaved":
        assert pipeline(model=str(directory), trust_remote_code=True)(reviews) == expected


@pytest.mark.parametrize("version", SNAPSHOTS)
def test_format_version_outputs_match_snapshot(bart, tmp_path, version):
    """If this fails, stored checkpoints would load wrongly or predict differently: add a version and a migration."""
    model = create_model(bart, customer_embedding=True, rating_prompt=False, copy_head=False)
    model.add_ids([{"customer_id": "a", "product_id": "b"}] * 2)
    for name, parameter in model.named_parameters():
        indices = torch.arange(parameter.numel(), dtype=torch.float64).view_as(parameter)
        values = 0.3 * torch.sin(indices * indices * 0.37 + sum(name.encode()))  # the name decides the values
        parameter.data = (values + ("norm" in name and name.endswith("weight"))).float()
    model.save_pretrained(tmp_path)
    if version < 3:
        rewrite_as_version_2(tmp_path)
    if version == 1:
        rewrite_as_version_1(tmp_path)
    AutoModel.from_pretrained(tmp_path).save_pretrained(tmp_path / "resaved")
    model = AutoModel.from_pretrained(tmp_path / "resaved")
    output = model(
        input_ids=torch.tensor([[0, 10, 11, 2, 12, 0, 13, 2]]),
        review_mask=torch.tensor([[1, 1, 1, 1, 0, 0, 0, 0]]),
        history_input_ids=torch.tensor([[[[0, 20, 2], [0, 21, 2], [0, 22, 2]], [[0, 23, 2], [0, 24, 2], [1, 1, 1]]]]),
        history_ratings=torch.tensor([[[5, 2, 5], [0, 3, 0]]]),
        history_order=torch.tensor([[[0, 2, 4], [1, 3, 0]]]),
        id_digests=model.processor({"text": "x", "customer_id": "a", "product_id": "b"})["id_digests"],
        history_summary_ids=torch.tensor([[[0, 20, 21, 2, 0, 20, 2], [0, 21, 2, 1, 1, 1, 1]]]),
        history_rating_counts=torch.tensor([[[0, 1, 0, 0, 4], [0, 0, 1, 0, 0]]]),
        decoder_input_ids=torch.tensor([[2, 0, 20]]),
    )
    assert model.config.format_version == max(SNAPSHOTS)
    assert model.config.consensus == (version > 1)
    actual = output.rating_logits[0].tolist() + output.logits[0, -1, [2, 5, 20, 21]].tolist()
    assert actual == pytest.approx(SNAPSHOTS[version], abs=2e-3)
