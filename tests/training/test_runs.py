import json
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.checkpoints import assert_same_predictions, load_model
from support.factories import (
    assert_same_weights,
    create_model,
    create_trainer,
    generate_reviews,
    rewrite_as_version_1,
    write_jsonl,
)

from modeling_hhrrs import HHRRSTrainer, UserInputError
from modeling_hhrrs.cli.train import parse_job
from modeling_hhrrs.configuration_hhrrs import get_earlier_settings
from modeling_hhrrs.training import saving
from modeling_hhrrs.training.runner import run_training

TERMINATED_DURING_SAVE = """
import os, signal, sys
from modeling_hhrrs.cli import main
replace = os.replace
def terminate_at_manifest(source, target):
    if str(target).endswith("manifest.json"):
        signal.raise_signal(signal.SIGTERM)
    replace(source, target)
os.replace = terminate_at_manifest
main(sys.argv[1:])
"""


FLAGS = ["--num_train_epochs", 3, "--save_steps", 4, "--save_total_limit", 1, "--dropout", 0.1, "--learning_rate", 1e-3]
FLAGS += ["--max_eval_samples", 0, "--bf16", "false", "--per_device_train_batch_size", 10]
FLAGS += ["--gradient_accumulation_steps", 2]


class Killed(BaseException):
    pass


@pytest.fixture
def train(cli, bart, data):
    def run_command(directory, *flags, data=data, **kwargs):
        return cli("train", data, "--output_dir", directory, "--model_name_or_path", bart, *FLAGS, *flags, **kwargs)

    return run_command


def kill_training(train, directory, *flags, step, owner=HHRRSTrainer, function_name="compute_loss"):
    """Trains until the first call of `owner`'s function once `step` optimizer steps are done."""
    original, trainers, initialize = getattr(owner, function_name), [], HHRRSTrainer.__init__

    def record_trainer(trainer, *args, **kwargs):
        trainers.append(trainer)
        initialize(trainer, *args, **kwargs)

    def raise_at_step(*args, **kwargs):
        if trainers[0].state.global_step >= step:
            raise Killed
        return original(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        patch.setattr(HHRRSTrainer, "__init__", record_trainer)
        patch.setattr(owner, function_name, raise_at_step)
        train(directory, *flags)


@pytest.fixture(scope="module")
def uninterrupted_run(bart, data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("uninterrupted")
    flags = [data, "--output_dir", directory, "--model_name_or_path", bart, *FLAGS]
    run_training(parse_job(list(map(str, flags))))
    return directory


@pytest.mark.parametrize(
    ("step", "owner", "function_name"),
    [
        pytest.param(1, HHRRSTrainer, "compute_loss", id="before the first checkpoint"),
        pytest.param(9, HHRRSTrainer, "compute_loss", id="in the second epoch"),
        pytest.param(12, HHRRSTrainer, "_save_rng_state", id="during a save"),
        pytest.param(13, saving, "write_manifest", id="before a manifest"),
        pytest.param(8, saving, "rotate_checkpoints", id="before rotation"),
    ],
)
def test_a_killed_run_resumes_to_the_same_weights(train, uninterrupted_run, tmp_path, step, owner, function_name):
    kill_training(train, tmp_path, step=step, owner=owner, function_name=function_name)
    assert not (tmp_path / "model.safetensors").exists()
    train(tmp_path)
    assert_same_weights(tmp_path, uninterrupted_run)


def test_a_run_killed_during_the_final_save_resumes(train, uninterrupted_run, tmp_path, monkeypatch):
    replace_checkpoint = saving.replace_checkpoint

    def raise_for_output_directory(staging, directory):
        if directory == tmp_path:
            raise Killed
        replace_checkpoint(staging, directory)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(saving, "replace_checkpoint", raise_for_output_directory)
        train(tmp_path)
    train(tmp_path)
    assert_same_weights(tmp_path, uninterrupted_run)


def test_a_run_of_format_version_1_resumes_with_its_own_settings(train, tmp_path, caplog):
    version_1_settings = get_earlier_settings(1) | {"rating_weight": 1}
    version_1_flags = [word for name, value in version_1_settings.items() for word in (f"--{name}", value)]
    train(tmp_path / "expected", *version_1_flags)
    kill_training(train, tmp_path / "killed", *version_1_flags, step=5)
    rewrite_as_version_1(tmp_path / "killed")
    assert "Resuming" in train(tmp_path / "killed").err + caplog.text
    assert_same_weights(tmp_path / "killed", tmp_path / "expected")


def test_a_damaged_checkpoint_is_skipped_and_a_finished_run_takes_no_further_step(train, tmp_path):
    flags = ["--save_total_limit", 3, "--max_steps", 9, "--lr_scheduler_type", "constant"]
    train(tmp_path / "expected", *flags)
    directory = shutil.copytree(tmp_path / "expected", tmp_path / "damaged")
    (directory / "checkpoint-9/optimizer.pt").write_bytes(b"truncated")
    assert (
        "not a complete"
        in train(directory, *flags, "--resume_from_checkpoint", directory / "checkpoint-9", fails=True).err
    )
    for _ in range(2):
        train(directory, *flags, "--resume_from_checkpoint")
        assert_same_weights(directory, tmp_path / "expected")


def test_an_interrupted_run_is_neither_resumed_with_other_settings_nor_overwritten(train, tmp_path):
    directory = tmp_path / "run"
    kill_training(train, directory, step=5)
    reviews = generate_reviews(120)
    other = write_jsonl(tmp_path / "other.jsonl", [r | {"summary": "new"} if r["rating"] == 1 else r for r in reviews])
    for resume in [], ["--resume_from_checkpoint", "true"], ["--resume_from_checkpoint", directory / "checkpoint-4"]:
        assert "history have changed" in train(directory, *resume, data=other, fails=True).err
    assert "already holds a run" in train(directory, "--learning_rate", 0.5, fails=True).err
    assert "rgcn_layers" in train(directory, "--rgcn_layers", 1, "--resume_from_checkpoint", fails=True).err
    assert json.loads((directory / "run.json").read_text())["training"]["learning_rate"] == 1e-3


def test_a_directory_with_a_finished_or_foreign_run_is_not_overwritten(train, bart, trained, tmp_path):
    assert "already holds a model" in train(trained, fails=True).err
    with pytest.raises(UserInputError, match="already holds a run"):
        create_trainer(create_model(bart), trained).train()
    (tmp_path / "checkpoint-5").mkdir()
    assert "already holds a run" in train(tmp_path, "--resume_from_checkpoint", fails=True).err
    assert (tmp_path / "checkpoint-5").exists()


def test_a_resume_takes_the_customer_ids_and_private_files_of_its_checkpoint(bart, trained, tmp_path):
    first, second = load_model(trained), create_model(bart, customer_embedding=True)
    first.private_files = {"_texts.npy": b"digests"}
    reviews, arguments = generate_reviews(40, seed=1), {"max_steps": 1, "save_strategy": "steps"}
    create_trainer(first, tmp_path, reviews, **arguments).train()
    create_trainer(second, tmp_path, reviews, **arguments).train(resume_from_checkpoint=True)
    assert_same_predictions(second, first)
    assert second.private_files["_texts.npy"] == b"digests"


def test_a_run_is_resumed_only_with_the_same_history(train, tmp_path):
    histories = [write_jsonl(tmp_path / f"{seed}.jsonl", generate_reviews(20, seed)) for seed in (1, 2)]
    kill_training(train, tmp_path / "run", "--history", histories[0], "--max_steps", 6, step=5)
    for flags in [], ["--history", histories[1]]:
        assert "history have changed" in train(tmp_path / "run", *flags, "--resume_from_checkpoint", fails=True).err
    assert train(tmp_path / "run", "--history", histories[0], "--max_steps", 6).json["train_loss"] > 0


@pytest.fixture
def train_command(bart, data, tmp_path):
    flags = ["--model_name_or_path", bart, "--bf16", "false", "--max_steps", "2", "--max_eval_samples", "3"]
    return ["train", str(data), "--output_dir", str(tmp_path / "run"), *flags]


def test_an_output_directory_is_locked_until_its_model_is_saved(bart, tmp_path):
    first, second = (create_trainer(create_model(bart), tmp_path, max_steps=1) for _ in range(2))
    first.train()
    with ThreadPoolExecutor(1) as other_thread:
        for method in second.train, second.save_model:
            with pytest.raises(UserInputError, match="in use by another training run"):
                other_thread.submit(method).result()
        first.save_model()
        with pytest.raises(UserInputError, match="already holds a run"):
            other_thread.submit(second.train).result()
    assert_same_weights(load_model(tmp_path), first.model.cpu())


def test_sigterm_during_a_save_leaves_no_temporary_file(train_command, tmp_path):
    process = subprocess.run([sys.executable, "-c", TERMINATED_DURING_SAVE, *train_command], capture_output=True)
    assert process.returncode == -signal.SIGTERM, process.stderr
    assert not list(tmp_path.rglob(".*"))


@pytest.mark.parametrize("filename", ["checkpoint-2/manifest.json", "run.json"])
def test_an_empty_record_does_not_block_a_resume(cli, train_command, tmp_path, filename):
    cli(*train_command, "--save_steps", 1)
    expected = shutil.copytree(tmp_path / "run", tmp_path / "expected")
    (tmp_path / "run/model.safetensors").unlink()
    (tmp_path / "run" / filename).write_bytes(b"")
    (tmp_path / "run/.saving-killed").mkdir()
    cli(*train_command, "--save_steps", 1)
    assert_same_weights(tmp_path / "run", expected)
    assert not (tmp_path / "run/.saving-killed").exists()
