"""Loading refuses a damaged checkpoint and runs no untrusted code; saving leaves exactly one complete checkpoint."""

import json
import shutil

import pytest
import torch
from support.checkpoints import (
    REVIEWS,
    assert_same_predictions,
    compute_rating_logits,
    load_model,
    rewrite_as_version_2,
    update_json,
    update_weights,
)
from support.factories import create_model, generate_reviews
from torch import distributed
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard
from transformers import AutoModel, pipeline

from modeling_hhrrs import HHRRSProcessor, UserInputError


@pytest.fixture
def checkpoint(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "model", ignore=shutil.ignore_patterns("checkpoint-*", "run.json"))


@pytest.fixture
def backbone(bart, tmp_path):
    return shutil.copytree(bart, tmp_path / "bart")


def list_names(directory):
    return {path.name for path in directory.iterdir()}


def add_tokenizer_module(directory):
    """Makes the tokenizer a custom class, and returns the file that importing its module creates."""
    marker = directory / "imported"
    code = f"from transformers import BartTokenizer\nopen({str(marker)!r}, 'w').close()\n"
    (directory / "custom.py").write_text(code + "class CustomTokenizer(BartTokenizer): pass\n")
    auto_map = {"AutoTokenizer": ["custom.CustomTokenizer", "custom.CustomTokenizer"]}
    update_json(directory / "tokenizer_config.json", auto_map=auto_map, tokenizer_class="CustomTokenizer")
    return marker


@pytest.mark.parametrize("arguments", [{}, {"trust_remote_code": False}])
def test_tokenizer_module_runs_only_with_trust_remote_code(checkpoint, arguments, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda prompt: "y")
    marker = add_tokenizer_module(checkpoint)
    with pytest.raises(ValueError, match="custom code"):
        AutoModel.from_pretrained(checkpoint, **arguments)
    assert not marker.exists()
    AutoModel.from_pretrained(checkpoint, trust_remote_code=True)
    assert marker.exists()


def test_no_command_runs_a_tokenizer_module(cli, checkpoint, backbone, data, tmp_path, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda prompt: "y")
    markers = [add_tokenizer_module(directory) for directory in (checkpoint, backbone)]
    cli("summarize", checkpoint, data, fails=True)
    cli("train", data, "--model_name_or_path", backbone, "--output_dir", tmp_path / "run", "--max_steps", 1)
    assert not any(marker.exists() for marker in markers)


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:40])


def remove_weight(path, name="model.decoder.layers.0.fc1.weight"):
    update_weights(path, lambda weights: weights.pop(name))


def insert_nan(path):
    update_weights(path, lambda weights: weights["model.decoder.layers.0.fc1.bias"].fill_(torch.nan))


@pytest.mark.parametrize(
    ("filename", "corrupt_file", "message"),
    [
        ("tokenizer.json", lambda path: path.unlink(), "tokenizer.json"),
        ("generation_config.json", lambda path: path.unlink(), "generation_config.json"),
        ("processor_config.json", lambda path: path.unlink(), "processor_config.json"),
        ("generation_config.json", truncate_file, "generation_config.json"),
        ("config.json", truncate_file, "config.json"),
        ("model.safetensors", remove_weight, "fc1.weight"),
        ("model.safetensors", lambda path: remove_weight(path, "fusion.gate.output.weight"), "gate.output"),
        ("model.safetensors", insert_nan, "diverged"),
        ("_customer_ids.npy", truncate_file, "_customer_ids.npy"),
    ],
)
def test_damaged_checkpoint_is_refused(cli, checkpoint, data, filename, corrupt_file, message):
    corrupt_file(checkpoint / filename)
    with pytest.raises((ValueError, OSError), match=message):
        pipeline(model=str(checkpoint), trust_remote_code=True)
    assert message in cli("summarize", checkpoint, data, fails=True).err


def test_backbone_without_a_weight_is_refused(backbone):
    remove_weight(backbone / "model.safetensors")
    with pytest.raises(ValueError, match=r"fc1\.weight"):
        load_model(backbone)


def test_backbone_without_a_vocabulary_is_refused(backbone):
    for name in "tokenizer.json", "vocab.json", "merges.txt":
        (backbone / name).unlink()
    with pytest.raises(ValueError, match=r"tokenizer\.json"):
        create_model(str(backbone))


def test_saving_over_a_checkpoint_deletes_its_superseded_files(bart, checkpoint, tmp_path):
    for name in "_stale.npy", "vocab.json", "adapter_config.json", "notes.txt":
        (checkpoint / name).write_text("{}")
    model = create_model(bart, history_size=5)
    for directory in checkpoint, tmp_path / "empty":
        model.save_pretrained(directory, max_shard_size="200KB")
    assert list_names(checkpoint) - {"_train.lock"} == list_names(tmp_path / "empty") | {"notes.txt", "README.md"}
    assert load_model(checkpoint).processor.history_size == 5
    assert "ROUGE" not in (checkpoint / "README.md").read_text()


@pytest.mark.parametrize("content", [b"---\nlicense: [\n---\n", b"---\nnotes\n---\n", b"caf\xe9"])
def test_malformed_card_neither_stops_a_save_nor_is_replaced(trained, tmp_path, content):
    (tmp_path / "README.md").write_bytes(content)
    load_model(trained).save_pretrained(tmp_path)
    assert (tmp_path / "README.md").read_bytes() == content


def test_processor_saved_before_the_model_is_kept(trained, tmp_path):
    HHRRSProcessor.from_pretrained(trained, history_size=5).save_pretrained(tmp_path)
    load_model(trained).save_pretrained(tmp_path)
    assert load_model(tmp_path).processor.history_size == 5


@pytest.mark.parametrize("subfolder", ["nested", "checkpoint-3"])
def test_private_files_and_customer_ids_load_from_a_subfolder(trained, tmp_path, subfolder):
    model = load_model(trained)
    model.private_files = {"_texts.npy": b"digests"}
    model.save_pretrained(tmp_path / subfolder)
    loaded = load_model(tmp_path, subfolder=subfolder)
    assert loaded.private_files == model.private_files
    assert_same_predictions(loaded, model)


def test_format_version_2_keeps_its_customer_ids_when_saved_again(trained, checkpoint):
    load_model(rewrite_as_version_2(checkpoint)).save_pretrained(checkpoint)
    assert_same_predictions(load_model(checkpoint), load_model(trained))


def test_customers_are_unknown_without_the_customer_ids_file(trained, checkpoint):
    model = load_model(trained)
    (checkpoint / "_customer_ids.npy").unlink()
    is_equal = (compute_rating_logits(load_model(checkpoint)) == compute_rating_logits(model)).all(-1)
    known_ids = {review["customer_id"] for review in generate_reviews(120)}
    assert is_equal.tolist() == [review["customer_id"] not in known_ids for review in REVIEWS]


def assert_is_complete_checkpoint(directory, trained):
    code_names = [{path.name for path in source.glob("*.py")} for source in (directory, trained)]
    assert code_names[0] == code_names[1]
    assert json.loads((directory / "config.json").read_text())["auto_map"]["AutoModel"].startswith("modeling_hhrrs.")
    assert_same_predictions(load_model(directory), load_model(trained))


def test_model_sharded_by_fsdp2_saves_the_remote_code(trained, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        model = fully_shard(load_model(trained), mesh=distributed.init_device_mesh("cpu", (1,)))
        state_dict = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
        model.save_pretrained(tmp_path, state_dict=state_dict)
    finally:
        distributed.destroy_process_group()
    assert_is_complete_checkpoint(tmp_path, trained)


def test_pipeline_saves_its_own_processor_over_a_checkpoint(checkpoint):
    summarize = pipeline(model=str(checkpoint), trust_remote_code=True)
    summarize.processor.history_size = 5
    summarize.save_pretrained(checkpoint)
    assert load_model(checkpoint).processor.history_size == 5


def test_a_rating_prior_with_nan_is_refused(checkpoint):
    update_json(checkpoint / "config.json", rating_prior=[float("nan")] * 5)
    with pytest.raises(Exception, match="rating_prior must be finite"):
        load_model(checkpoint)


def test_another_models_customer_ids_are_refused_although_their_number_is_equal(bart, tmp_path):
    for name in "first", "second":
        model = create_model(bart, customer_embedding=True)
        model.add_ids([{"customer_id": name}] * 2)
        model.save_pretrained(tmp_path / name)
    shutil.copy(tmp_path / "second/_customer_ids.npy", tmp_path / "first")
    with pytest.raises(UserInputError, match="was saved with another model"):
        load_model(tmp_path / "first")


def test_hub_kernels_stay_off_in_training(bart, trained):
    for model in create_model(bart), AutoModel.from_pretrained(trained):
        assert not model.train().use_kernels
