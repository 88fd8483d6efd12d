"""A user's subclass is saved as remote code, and is never loaded as its base class."""

import importlib
import json
import sys

import pytest
import torch
from support.checkpoints import REVIEWS, add_lora, assert_same_predictions, compute_rating_logits, load_model
from support.factories import run_python, run_without_project
from support.releases import extract_release, require_commits
from transformers import AutoModel

from modeling_hhrrs import HHRRSForConditionalGeneration, UserInputError, initialize_model
from modeling_hhrrs.runtime.loading import load_trained_model

SUBCLASS_SOURCE = """
import torch

from modeling_hhrrs import HHRRSConfig, HHRRSForConditionalGeneration


class ShiftedConfig(HHRRSConfig):
    shift_scale: float = 1.0


class ShiftedModel(HHRRSForConditionalGeneration):
    config: ShiftedConfig

    def __init__(self, config):
        super().__init__(config)
        self.shift = torch.nn.Linear(1, config.rating_scale)
        self.post_init()

    def forward(self, *args, **kwargs):
        output = super().forward(*args, **kwargs)
        output.rating_logits = output.rating_logits + self.config.shift_scale * self.shift.weight.T
        return output


class RenamedConfig(HHRRSConfig):
    model_type = "renamed"


class RenamedModel(HHRRSForConditionalGeneration):
    config: RenamedConfig
"""
RELOAD_SCRIPT = """
import json
from transformers import AutoModel, pipeline
*sources, reviews = sys.argv[1:]
AutoModel.from_pretrained(sources[0], trust_remote_code=True).save_pretrained("resaved")
models = [AutoModel.from_pretrained(source, trust_remote_code=True) for source in [*sources, "resaved"]]
models.append(pipeline(model=sources[0], trust_remote_code=True).model)
inputs = models[0].processor(json.loads(reviews))
print(json.dumps([[type(model).__name__, model(**inputs).rating_logits.tolist()] for model in models]))
"""


@pytest.fixture(scope="module")
def model(trained, tmp_path_factory):
    """An instance of a subclass that is defined in a file of its own."""
    source_directory = tmp_path_factory.mktemp("source")
    (source_directory / "shifted.py").write_text(SUBCLASS_SOURCE)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(source_directory)
        model_class = importlib.import_module("shifted").ShiftedModel
    yield model_class.from_pretrained(trained, shift_scale=3.0)
    del sys.modules["shifted"]


@pytest.fixture(scope="module")
def checkpoint(model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("subclass")
    model.save_pretrained(directory)
    return directory


def test_subclass_reloads_in_a_process_without_the_project(hub, model, checkpoint, tmp_path):
    model.push_to_hub("me/shifted")
    output = run_without_project(RELOAD_SCRIPT, tmp_path, checkpoint, "me/shifted", json.dumps(REVIEWS))
    results = json.loads(output.splitlines()[-1])
    assert [class_name for class_name, _ in results] == ["ShiftedModel"] * 4
    for _, rating_logits in results:
        torch.testing.assert_close(torch.tensor(rating_logits), compute_rating_logits(model), atol=1e-5, rtol=0)


def test_auto_model_loads_the_subclass_where_the_base_class_is_registered(model, checkpoint, trained):
    loaded = AutoModel.from_pretrained(checkpoint, trust_remote_code=True, attn_implementation="eager")
    assert (type(loaded).__name__, type(loaded.config).__name__) == ("ShiftedModel", "ShiftedConfig")
    assert loaded.config._attn_implementation == "eager"
    assert_same_predictions(loaded, model)
    assert type(AutoModel.from_pretrained(trained, trust_remote_code=True)) is HHRRSForConditionalGeneration


def test_subclass_with_its_own_model_type_reloads(model, bart, tmp_path):
    original = initialize_model(bart, model_class=sys.modules["shifted"].RenamedModel)
    original.save_pretrained(tmp_path)
    loaded = AutoModel.from_pretrained(tmp_path, trust_remote_code=True)
    assert (type(loaded).__name__, loaded.config.model_type) == ("RenamedModel", "renamed")
    assert_same_predictions(loaded, original)
    assert type(initialize_model(tmp_path, trust_remote_code=True)).__name__ == "RenamedModel"
    with pytest.raises(UserInputError, match="--trust_remote_code"):
        load_trained_model(str(tmp_path))


def test_subclass_loads_its_own_checkpoint_without_remote_code(model, checkpoint):
    loaded = type(model).from_pretrained(checkpoint)
    assert type(loaded) is type(model)
    assert_same_predictions(loaded, model)


@pytest.mark.parametrize("loader", [AutoModel, HHRRSForConditionalGeneration])
def test_base_class_refuses_a_subclass_checkpoint(checkpoint, loader):
    with pytest.raises(UserInputError, match=r"subclass ShiftedModel.*trust_remote_code=True"):
        loader.from_pretrained(checkpoint)


def test_base_class_refuses_an_adapter_of_a_subclass_checkpoint(model, checkpoint, tmp_path):
    add_lora(type(model).from_pretrained(checkpoint)).save_pretrained(tmp_path)
    with pytest.raises(UserInputError, match="subclass ShiftedModel"):
        load_model(tmp_path)


def write_study(directory, checkpoint):
    path = directory / "study.yaml"
    path.write_text(f"tables: {{main: {{rows: {{tuned: {{model_name_or_path: {checkpoint}, max_steps: 1}}}}}}}}")
    return path


def test_commands_refuse_a_subclass_checkpoint_and_name_the_flag(cli, hub, checkpoint, data, tmp_path):
    for arguments in (
        ["summarize", checkpoint, data],
        ["evaluate", checkpoint, data],
        ["study", write_study(tmp_path, checkpoint), data, "--output_dir", tmp_path / "study"],
        ["push", checkpoint, "me/model"],
        ["train", data, "--model_name_or_path", checkpoint, "--output_dir", tmp_path],
    ):
        error = cli(*arguments, fails=True).err
        assert "subclass ShiftedModel" in error and "--trust_remote_code" in error


def test_commands_run_a_trusted_subclass_from_the_hub(cli, hub, model, checkpoint, data, tmp_path):
    cli("push", checkpoint, "me/shifted", "--trust_remote_code")
    pushed_code = {
        name: hub.repos["me/shifted"].files[name] for name in ("extension_shifted.py", "modeling_extension.py")
    }
    assert pushed_code == {name: (checkpoint / name).read_bytes() for name in pushed_code}
    assert_same_predictions(load_trained_model("me/shifted", trust_remote_code=True), model)
    flags = ["--trust_remote_code", "--max_length", 5]
    cli("summarize", "me/shifted", data, "--output", tmp_path / "summaries.jsonl", *flags)
    assert len((tmp_path / "summaries.jsonl").read_text().splitlines()) == 120
    assert "rouge1" in cli("evaluate", "me/shifted", data, *flags).out


def test_trusted_subclass_raises_the_packages_errors(checkpoint):
    loaded = load_trained_model(str(checkpoint), trust_remote_code=True)
    assert type(loaded).__name__ == "ShiftedModel" and isinstance(loaded, HHRRSForConditionalGeneration)
    with pytest.raises(UserInputError, match="num_beams"):
        loaded.generate(**loaded.processor(REVIEWS), num_beams=1000)


def test_study_trains_and_scores_a_trusted_subclass_under_the_same_key(cli, checkpoint, data, tmp_path):
    arguments = ["study", write_study(tmp_path, checkpoint), data, "--output_dir", tmp_path / "study"]
    arguments += ["--max_samples", 2, "--max_eval_samples", 0, "--bf16", "false"]
    cli(*arguments, "--trust_remote_code")
    (config_path,) = tmp_path.glob("study/*/config.json")
    tuned = AutoModel.from_pretrained(config_path.parent, trust_remote_code=True)
    assert (type(tuned).__name__, tuned.config.shift_scale) == ("ShiftedModel", 3.0)
    assert "done already" in cli(*arguments).err


def test_subclass_of_a_past_release_loads_and_saves_again(bart, tmp_path):
    require_commits("ad14d9a")
    extract_release("ad14d9a", tmp_path)
    annotation = "from modeling_hhrrs.review_graph import GraphNodes\nShiftedModel.node_class = GraphNodes\n"
    (tmp_path / "shifted.py").write_text(SUBCLASS_SOURCE + annotation)
    script = """
import sys
from modeling_hhrrs import initialize_model
from shifted import ShiftedModel
initialize_model(sys.argv[1], model_class=ShiftedModel).save_pretrained("old")
"""
    run_python("-c", script, bart, cwd=tmp_path, PYTHONPATH=tmp_path)
    assert "review_graph" in (tmp_path / "old/extension_shifted.py").read_text()
    original = AutoModel.from_pretrained(tmp_path / "old", trust_remote_code=True)
    original.save_pretrained(tmp_path / "resaved")
    load_trained_model(str(tmp_path / "old"), trust_remote_code=True).save_pretrained(tmp_path / "upgraded")
    for name in "resaved", "upgraded":
        assert_same_predictions(AutoModel.from_pretrained(tmp_path / name, trust_remote_code=True), original)


def test_saving_the_base_class_deletes_the_code_of_a_subclass(model, trained, tmp_path):
    model.save_pretrained(tmp_path)
    load_model(trained).save_pretrained(tmp_path)
    assert {path.name for path in tmp_path.glob("*.py")} == {path.name for path in trained.glob("*.py")}


def test_subclass_without_a_source_file_is_saved_with_a_warning(trained, tmp_path, caplog):
    model_class = type("NotebookModel", (HHRRSForConditionalGeneration,), {"__module__": "notebook_cell"})
    model = model_class.from_pretrained(trained)
    model.save_pretrained(tmp_path)
    assert "NotebookModel has no source file" in caplog.text and "define the class at the top level" in caplog.text
    assert_same_predictions(model_class.from_pretrained(tmp_path), model)
    with pytest.raises(UserInputError, match=r"NotebookModel\.from_pretrained\.$"):
        AutoModel.from_pretrained(tmp_path, trust_remote_code=True)
