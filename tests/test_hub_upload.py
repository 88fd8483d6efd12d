"""What is uploaded to the Hub, by this package's routes and by those of other libraries."""

import shlex
import shutil
import time

import pytest
import safetensors.torch
from support.checkpoints import (
    CUSTOMER_DIGEST,
    REQUIRED_FILES,
    add_lora,
    assert_no_private_text,
    assert_same_predictions,
    load_model,
    push_with_stock_trainer,
    rewrite_as_version_2,
)
from support.factories import (
    PLANTED_CUSTOMER,
    PLANTED_SENTENCE,
    create_model,
    create_trainer,
    generate_reviews,
    write_jsonl,
)
from support.mock_hub import STALL_SECONDS, Repo
from transformers import TrainerCallback, pipeline

from modeling_hhrrs import HHRRSPipeline, ReviewTable

PRIVATE_CONTENT = b"digests of the trained texts"


def push_adapter_with_trainer(model, directory):
    create_trainer(add_lora(model), directory, hub_model_id="me/model").push_to_hub(private=False)


PUBLIC_ROUTES = {
    "model": lambda model, _: model.push_to_hub("me/model", private=False),
    "peft": lambda model, _: add_lora(model).push_to_hub("me/model"),
    "peft-pipeline": lambda model, _: HHRRSPipeline(add_lora(model)).push_to_hub("me/model", private=False),
    "peft-trainer": push_adapter_with_trainer,
    "stock-trainer": push_with_stock_trainer,
    "stock-trainer-peft": lambda model, directory: push_with_stock_trainer(add_lora(model), directory),
    "stock-trainer-checkpoints": lambda model, directory: push_with_stock_trainer(
        model, directory, push_to_hub=True, hub_strategy="all_checkpoints", save_steps=1
    ),
}


@pytest.mark.parametrize("format_version", [2, 3])
@pytest.mark.parametrize("route", PUBLIC_ROUTES)
def test_no_route_publishes_customer_ids_or_private_files(hub, trained, tmp_path, route, format_version):
    source = shutil.copytree(trained, tmp_path / "source", ignore=shutil.ignore_patterns("checkpoint-*"))
    (source / "_texts.npy").write_bytes(PRIVATE_CONTENT)
    if format_version == 2:
        rewrite_as_version_2(source)
    PUBLIC_ROUTES[route](load_model(source), tmp_path / "output")
    repo = hub.repos["me/model"]
    assert not repo.private and any(name.endswith("model.safetensors") for name in repo.files)
    for secret in CUSTOMER_DIGEST, PRIVATE_CONTENT, PLANTED_CUSTOMER.encode(), PLANTED_SENTENCE.encode():
        assert not any(secret in blob for blob in hub.received)


def test_private_repository_gets_the_customer_ids_but_no_other_private_file(hub, trained):
    model = load_model(trained)
    model.private_files = {"_texts.npy": PRIVATE_CONTENT}
    model.push_to_hub("me/model")
    assert_same_predictions(load_model("me/model"), model)
    assert not any(PRIVATE_CONTENT in blob for blob in hub.received)


def test_push_command_publishes_an_adapter_of_format_version_2_without_its_customers(cli, hub, trained, tmp_path):
    create_trainer(add_lora(load_model(trained)), tmp_path).save_model()
    cli("push", rewrite_as_version_2(tmp_path), "me/adapter", "--public")
    assert "adapter_model.safetensors" in hub.repos["me/adapter"].files
    assert not any(CUSTOMER_DIGEST in blob for blob in hub.received)


def test_push_deletes_the_files_that_it_supersedes_and_no_others(hub, trained, tmp_path):
    create_trainer(add_lora(load_model(trained)), tmp_path, hub_model_id="me/model").push_to_hub()
    files, model = hub.repos["me/model"].files, load_model(trained)
    files |= {"LICENSE": b"MIT", "handler.py": b"", "removed.py": b"", "modeling_hhrrs.py": b"from .removed import x"}
    model.push_to_hub("me/model")
    assert not {"adapter_config.json", "adapter_model.safetensors", "removed.py"} & files.keys()
    unsharded_names = set(files)
    assert unsharded_names >= {"LICENSE", "handler.py"}
    model.push_to_hub("me/model", max_shard_size="200KB")
    assert "model.safetensors" not in files and "model.safetensors.index.json" in files
    model.push_to_hub("me/model")
    assert files.keys() == unsharded_names


def test_adapter_pushed_to_its_base_repository_keeps_the_base_weights(hub, trained, tmp_path):
    load_model(trained).push_to_hub("me/model")
    create_trainer(add_lora(load_model("me/model")), tmp_path, hub_model_id="me/model").push_to_hub()
    assert_same_predictions(load_model("me/model"), load_model(trained))


@pytest.mark.parametrize(("is_private", "flags"), [(False, []), (True, ["--public"])])
def test_repository_of_the_other_visibility_is_refused(cli, hub, trained, is_private, flags):
    hub.repos["me/model"] = Repo(private=is_private)
    error = cli("push", trained, "me/model", *flags, fails=True).err
    assert f"is {'private' if is_private else 'public'}" in error and "To retry" not in error
    assert not hub.repos["me/model"].commits


def test_retry_command_keeps_the_revision_and_does_not_publish(cli, hub, bart, tmp_path):
    hub.refuses_commits = True
    trainer = create_trainer(
        create_model(bart), tmp_path, hub_model_id="me/model", hub_revision="dev", hub_private_repo=True
    )
    with pytest.raises(OSError, match="To retry") as error:
        trainer.push_to_hub()
    retry_command = shlex.split(str(error.value).rpartition("run: hhrrs ")[2])
    hub.refuses_commits, repo = False, hub.repos["me/model"]
    cli(*retry_command)
    assert "model.safetensors" in repo.branches["dev"] and not repo.files
    repo.private = False
    cli(*retry_command, fails=True)


def test_trainer_opens_a_pull_request_and_refuses_unknown_arguments(hub, bart, tmp_path):
    trainer = create_trainer(create_model(bart), tmp_path, hub_model_id="me/model")
    commit = trainer.push_to_hub(create_pr=True, blocking=False)
    assert commit.result().pr_url and not hub.repos["me/model"].files
    with pytest.raises(TypeError, match="crate_pr"):
        trainer.push_to_hub(crate_pr=True)


def test_stalled_hub_delays_neither_training_nor_the_manifest(hub, bart, tmp_path):
    hub.is_responsive.clear()
    start_time, manifests = time.monotonic(), []

    class RecordManifests(TrainerCallback):
        def on_train_end(self, *args, **kwargs):
            assert time.monotonic() - start_time < STALL_SECONDS
            manifests.extend(tmp_path.glob("checkpoint-*/manifest.json"))
            hub.is_responsive.set()

    arguments = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1, "push_to_hub": True}
    create_trainer(
        create_model(bart), tmp_path, callbacks=[RecordManifests()], hub_model_id="me/model", **arguments
    ).train()
    assert len(manifests) == 2 and not list(tmp_path.glob(".*"))


def test_push_to_a_stalled_hub_times_out(hub, trained, monkeypatch):
    monkeypatch.setattr("modeling_hhrrs.checkpoint_upload.REQUEST_TIMEOUT_SECONDS", 0.1)
    hub.is_responsive.clear()
    with pytest.raises(OSError, match="timed out"):
        load_model(trained).push_to_hub("me/model")


def test_pipeline_of_a_lora_model_pushes_privately_by_default(hub, trained):
    HHRRSPipeline(add_lora(load_model(trained))).push_to_hub("me/model")
    assert hub.repos["me/model"].private


@pytest.fixture(params=["model", "save", "pipeline", "trainer", "flag", "command"])
def push_model(request, cli, bart, data, trained, tmp_path):
    """Pushes by one of the routes, from a directory that also holds private files."""
    directory = tmp_path / "run"
    if request.param in ("trainer", "flag"):
        directory.mkdir()
    else:
        shutil.copytree(trained, directory)
    for name in "predictions.jsonl", "notes.py", "customers.json":
        write_jsonl(directory / name, generate_reviews(20))

    def push_by_route(public=False):
        private = {"private": False} if public else {}
        if request.param == "command":
            cli("push", directory, "me/model", *["--public"] * public)
        elif request.param == "flag":
            flags = ["--max_steps", 3, "--save_steps", 2, "--hub_strategy", "all_checkpoints", "--max_eval_samples", 2]
            flags += ["--customer_embedding", "true"]
            flags += ["--push_to_hub", "--hub_model_id", "me/model", *["--hub_private_repo", "false"] * public]
            cli("train", data, "--output_dir", directory, "--model_name_or_path", bart, *flags)
        elif request.param == "trainer":
            model = create_model(bart, customer_embedding=True)
            trainer = create_trainer(model, directory, max_steps=1, hub_model_id="me/model")
            trainer.train()
            trainer.push_to_hub(**private)
        else:
            summarize = pipeline(model=str(directory), trust_remote_code=True, history=ReviewTable(data))
            summarize.model.processor = summarize.processor
            if request.param == "save":
                summarize.model.save_pretrained(directory, push_to_hub=True, repo_id="me/model", **private)
            else:
                (summarize if request.param == "pipeline" else summarize.model).push_to_hub("me/model", **private)

    return push_by_route


@pytest.mark.parametrize("public", [False, True])
def test_every_route_uploads_a_complete_model_and_nothing_else(hub, push_model, public):
    push_model(public)
    repo = hub.repos["me/model"]
    assert repo.private != public
    for commit in repo.commits:
        assert commit.keys() >= REQUIRED_FILES
        other_names = {
            name for name in commit.keys() - REQUIRED_FILES if not name.endswith(".py") or name == "notes.py"
        }
        assert other_names - {"_customer_ids.npy"} == {"generation_config.json", "tokenizer_config.json"}
    assert_no_private_text(hub.received)
    assert any(CUSTOMER_DIGEST in blob for blob in hub.received) != public


def test_public_model_has_no_customer_ids_and_still_uses_histories(cli, hub, trained):
    cli("push", trained, "me/open", "--public")
    weights = safetensors.torch.load(hub.repos["me/open"].files["model.safetensors"])
    assert not weights["model.encoder.graphs.ids.customer.rows"].any()
    assert weights["model.encoder.graphs.ids.product.rows"].count_nonzero() == 8

    public, local = (pipeline(model=source, trust_remote_code=True) for source in ("me/open", str(trained)))
    review = {"text": "good amp", "product_id": "p0-1", "customer_history": generate_reviews(3)}
    scores = pytest.approx(public(review | {"customer_id": PLANTED_CUSTOMER})[0]["rating_scores"], abs=1e-5)
    assert local(review)[0]["rating_scores"] == scores != local(review | {"customer_history": []})[0]["rating_scores"]


def test_failed_push_reports_a_retry_command_that_works(cli, hub, bart, data, tmp_path):
    hub.refuses_commits = True
    flags = ["--model_name_or_path", bart, "--max_steps", 2, "--save_steps", 1, "--max_eval_samples", 0]
    failed = cli("train", data, "--output_dir", tmp_path, "--push_to_hub", "--hub_model_id", "me/m", *flags, fails=True)
    hub.refuses_commits = False
    cli(*failed.err.strip().rpartition("run: hhrrs ")[2].split())
    assert hub.repos["me/m"].files["model.safetensors"] == (tmp_path / "model.safetensors").read_bytes()
