import json
import shutil
from dataclasses import replace

import pytest
import torch
from support.factories import PLANTED_CUSTOMER, PLANTED_SENTENCE, generate_reviews, write_jsonl

from modeling_hhrrs import HHRRSTrainer, load_reviews
from modeling_hhrrs.reviews import UserInputError
from modeling_hhrrs.study import runner
from modeling_hhrrs.study.runner import StudyJob, run_study
from modeling_hhrrs.training import arguments

STUDY = """
flags: {max_steps: 1, max_eval_samples: 0, max_summary_length: 4, hub_token: hf_secret}
tables:
  one:
    rows:
      base: {recipe: bart-senti, seed: [42, 43]}
      lead: {reference: first-words}
  two:
    rows:
      duplicate: {recipe: bart-senti}
      ours: {history_size: 1}
"""


@pytest.fixture(scope="module")
def finished_job(bart, data, tmp_path_factory):
    """A study that ran its first table, and then the rest."""
    directory = tmp_path_factory.mktemp("study")
    (directory / "study.yaml").write_text(STUDY)
    job = StudyJob(
        str(directory / "study.yaml"), str(data), directory / "output", overrides={"model_name_or_path": [bart]}
    )
    run_study(replace(job, only=["one"]))
    shutil.copy(job.output_dir / "tables.md", directory / "partial.md")
    run_study(job)
    return job


@pytest.fixture
def copied_job(finished_job, output_directory):
    shutil.copytree(finished_job.output_dir, output_directory)
    return replace(finished_job, output_dir=output_directory)


def get_model_modification_times(job):
    return {path.parent.name: path.stat().st_mtime_ns for path in job.output_dir.glob("*/model.safetensors")}


def set_fast_bf16(monkeypatch, has_fast_bf16):
    for module in arguments, runner:
        monkeypatch.setattr(module, "has_fast_bf16", lambda: has_fast_bf16)


def test_only_runs_the_named_table_and_reports_every_result(finished_job):
    partial_report = (finished_job.output_dir.parent / "partial.md").read_text()
    assert "Not run yet: ours." in partial_report
    assert "| duplicate |" in partial_report


def test_rows_with_equal_settings_share_a_model(finished_job):
    labels = sorted(name.rsplit("-", 1)[0] for name in get_model_modification_times(finished_job))
    assert labels == ["bart-senti", "bart-senti", "default"]


def test_finished_study_needs_no_models(copied_job):
    expected_report = (copied_job.output_dir / "tables.md").read_text()
    for name in get_model_modification_times(copied_job):
        shutil.rmtree(copied_job.output_dir / name)
    assert run_study(copied_job) == expected_report
    assert not get_model_modification_times(copied_job)


def test_another_split_is_scored_with_the_same_model(copied_job):
    modification_times = get_model_modification_times(copied_job)
    run_study(replace(copied_job, only=["ours"], split="validation"))
    assert len(list(copied_job.output_dir.glob("results/default-*-validation-*.json"))) == 1
    assert get_model_modification_times(copied_job) == modification_times


def test_results_of_other_data_are_not_reused(copied_job, tmp_path):
    other_data = write_jsonl(tmp_path / "other.jsonl", generate_reviews(50, seed=1))
    report = run_study(replace(copied_job, data=str(other_data), only=["lead"]))
    assert "Not run yet: duplicate, ours." in report


def test_metrics_equal_those_of_hhrrs_evaluate(finished_job, cli, data):
    (model_path,) = finished_job.output_dir.glob("default-*")
    expected = cli("evaluate", model_path, data).json
    estimates = json.loads((finished_job.output_dir / "tables.json").read_text())["two"]["runs"]["ours"]
    for metric in "rouge1", "macro_f1_balanced":
        assert estimates[metric]["value"] == pytest.approx(expected[metric], abs=1e-3)


def test_output_holds_no_review_text_or_customer_id(finished_job):
    for path in finished_job.output_dir.rglob("*"):
        if path.is_file():
            content = path.read_bytes()
            assert PLANTED_CUSTOMER.encode() not in content and PLANTED_SENTENCE.encode() not in content, path


def test_result_holds_no_hub_token_or_true_rating(finished_job):
    (path,) = finished_job.output_dir.glob("results/default-*.json")
    assert "hf_secret" not in path.read_text()
    scores = json.loads(path.read_text())["scores"]
    assert scores.keys() == {"reviews", "samples"}
    assert {type(rating) for rating in scores["samples"]["macro_f1"]} == {int}


def test_result_records_the_training_device(finished_job):
    (path,) = finished_job.output_dir.glob("results/default-*.json")
    expected_device = torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"
    assert json.loads(path.read_text())["training"]["device"] == expected_device


@pytest.mark.parametrize("bf16", [True, False])
def test_precision_is_kept_on_other_hardware(run_rows, read_results, output_directory, monkeypatch, bf16):
    rows = f"explicit: {{seed: 1, bf16: {not bf16}}}, a: {{seed: 2}}, b: {{seed: 3}}"
    set_fast_bf16(monkeypatch, bf16)
    assert "keeps its precision" not in run_rows(rows, "--max_samples", 2, "--only", "explicit", "a").err
    for model_path in output_directory.glob("default-*"):
        shutil.rmtree(model_path)
    set_fast_bf16(monkeypatch, not bf16)
    assert "keeps its precision" in run_rows(rows, "--max_samples", 2).err
    precisions = {result["flags"]["seed"][0]: result["training"]["precision"] for result in read_results()}
    inherited, explicit = ("bf16", "fp32") if bf16 else ("fp32", "bf16")
    assert precisions == {"1": explicit, "2": inherited, "3": inherited}


def test_interrupted_run_resumes_from_a_timed_checkpoint_on_other_hardware(run_rows, monkeypatch):
    steps, training_step = [], HHRRSTrainer.training_step

    def fail_once_at_step_2(trainer, *args):
        steps.append(trainer.state.global_step)
        if steps == [0, 1, 2]:
            raise OSError("simulated failure")
        return training_step(trainer, *args)

    monkeypatch.setattr(HHRRSTrainer, "training_step", fail_once_at_step_2)
    monkeypatch.setattr(runner, "estimate_training_seconds", lambda *args: 0)
    monkeypatch.setattr(runner, "CHECKPOINT_INTERVAL_SECONDS", 0)
    set_fast_bf16(monkeypatch, False)
    run_rows("a: {max_steps: 4}", "--max_samples", 2, fails=True)
    set_fast_bf16(monkeypatch, True)
    run_rows("a: {max_steps: 4}", "--max_samples", 2)
    assert steps == [0, 1, 2, 2, 3]


def test_a_table_starts_with_the_time_estimate_of_its_distinct_models(run_rows, monkeypatch):
    monkeypatch.setattr(runner, "estimate_training_seconds", lambda *args: 45 * 60)
    rows = "a: {seed: [1, 2]}, duplicate: {seed: 2}, lead: {reference: first-words}, unselected: {seed: 3}"
    log = run_rows(rows, "--max_samples", 2, "--only", "a", "duplicate", "lead").err
    assert log.index(": 1.5 h (") < log.index("Run 1 of") and log.count("45.0 min") == 2


def test_reviews_that_a_fine_tuned_checkpoint_was_trained_on_are_not_scored(run_rows, read_results, trained, data):
    rows = f"a: {{reference: first-words}}, b: {{model_name_or_path: {trained}}}"
    run_rows(rows, "--only", "a", "--split_seed", 1, "--test_size", 0.3)
    test_texts = set(load_reviews(data, "test", split_seed=1, test_size=0.3)["text"])
    trained_texts = set(load_reviews(data, "train", validation_size=0.1)["text"])
    (result,) = read_results()
    assert result["figures"]["rows"] == len(test_texts - trained_texts)


@pytest.mark.parametrize("flag", ["learning_rat", "frozen_encoder_share"])
def test_invalid_flag_in_a_later_row_is_reported_before_training(run_rows, output_directory, flag):
    assert flag in run_rows(f"a: {{}}, b: {{{flag}: 2}}", fails=True).err
    assert not output_directory.exists()


def test_several_processes_are_refused(monkeypatch, output_directory):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(UserInputError, match="WORLD_SIZE is 2"):
        run_study(StudyJob("paper", "reviews.csv", output_directory))


@pytest.mark.parametrize(("name", "value"), [("max_samples", 0), ("split", "train")])
def test_job_refuses_an_invalid_value(name, value):
    with pytest.raises(UserInputError, match=f"{name} must be .*{value}"):
        StudyJob("paper", "reviews.csv", "output", **{name: value})
