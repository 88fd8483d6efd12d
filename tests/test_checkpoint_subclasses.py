"""A user's subclass is saved as remote code, and is never loaded as its base class."""

import importlib
import json
import sys

import pytest
import torch
from support.checkpoints import REVIEWS, add_lora, assert_same_predictions, compute_rating_logits, load_model
from support.factories import run_without_project
from transformers import AutoModel

from modeling_hhrrs import HHRRSForConditionalGeneration, UserInputError, initialize_model

SUBCLASS_SOURCE = """
import torch

from modeling_hhrrs import HHRRSConfig, HHRRSForConditionalGeneration, HHRRSTrainer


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


def train(model):
    HHRRSTrainer(model).train()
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


def test_commands_refuse_a_subclass_checkpoint(cli, hub, checkpoint, data, tmp_path):
    for arguments in (
        ["summarize", checkpoint, data],
        ["push", checkpoint, "me/model"],
        ["train", data, "--model_name_or_path", checkpoint, "--output_dir", tmp_path],
    ):
        assert "subclass ShiftedModel" in cli(*arguments, fails=True).err


def test_saving_the_base_class_deletes_the_code_of_a_subclass(model, trained, tmp_path):
    model.save_pretrained(tmp_path)
    load_model(trained).save_pretrained(tmp_path)
    assert {path.name for path in tmp_path.glob("*.py")} == {path.name for path in trained.glob("*.py")}


def test_subclass_without_a_source_file_is_saved_with_a_warning(trained, tmp_path, caplog):
    model_class = type("NotebookModel", (HHRRSForConditionalGeneration,), {"__module__": "notebook_cell"})
    model = model_class.from_pretrained(trained)
    model.save_pretrained(tmp_path)
    assert "NotebookModel has no source file" in caplog.text
    assert_same_predictions(model_class.from_pretrained(tmp_path), model)
    with pytest.raises(UserInputError, match=r"NotebookModel\.from_pretrained\.$"):
        AutoModel.from_pretrained(tmp_path, trust_remote_code=True)
