"""A PEFT adapter can have more ids than its base model, and loads by every route."""

import pytest
import torch
from peft import PeftModel, PrefixTuningConfig, PromptTuningConfig, get_peft_model
from support.checkpoints import (
    REVIEWS,
    add_lora,
    assert_same_predictions,
    compute_rating_logits,
    load_model,
    rewrite_as_version_2,
)
from support.factories import create_trainer, generate_reviews
from transformers import AutoModel, pipeline

from modeling_hhrrs import HHRRSPipeline, UserInputError


@pytest.fixture(scope="module", params=[2, 3], ids="format-{}".format)
def adapter(request, trained, tmp_path_factory):
    """A LoRA model trained on new ids, and its directory. In format version 2 it has new customers too."""
    directory, base, reviews = tmp_path_factory.mktemp("adapter"), load_model(trained), generate_reviews(40, seed=1)
    if request.param == 2:
        base.add_ids(reviews)
    model = add_lora(base)
    trainer = create_trainer(model, directory, reviews, max_steps=3, learning_rate=1e-2)
    trainer.train()
    base.private_files = {"_texts.npy": b"digests"}
    trainer.save_model()
    return model, rewrite_as_version_2(directory) if request.param == 2 else directory


def call_load_adapter(base_directory, directory):
    model = load_model(base_directory)
    model.load_adapter(str(directory))
    return model


ADAPTER_LOADERS = {
    "AutoModel": lambda _, directory: AutoModel.from_pretrained(directory),
    "from_pretrained": lambda _, directory: load_model(directory),
    "pipeline": lambda _, directory: pipeline(model=str(directory), trust_remote_code=True).model,
    "load_adapter": call_load_adapter,
}


@pytest.mark.parametrize("loader", ADAPTER_LOADERS)
def test_adapter_with_new_ids_loads_through_transformers_and_saves_again(adapter, trained, tmp_path, loader):
    model, directory = adapter
    loaded = ADAPTER_LOADERS[loader](trained, directory)
    assert_same_predictions(loaded, model)
    loaded.save_pretrained(tmp_path)
    reloaded = load_model(tmp_path)
    assert_same_predictions(reloaded, model)
    assert reloaded.private_files["_texts.npy"] == b"digests"


def test_adapter_with_new_ids_loads_through_peft(adapter, trained):
    model, directory = adapter
    assert_same_predictions(PeftModel.from_pretrained(load_model(trained), directory), model)


@pytest.mark.filterwarnings("ignore:Already found a `peft_config`")
def test_second_adapter_has_its_own_id_tables(adapter, trained):
    model, directory = adapter
    loaded = call_load_adapter(trained, directory)
    loaded.load_adapter(str(directory), "second")
    loaded.set_adapter("second")
    assert_same_predictions(loaded, model)
    loaded.disable_adapters()
    assert_same_predictions(loaded, load_model(trained))


def test_pipeline_of_an_adapter_predicts_as_the_trained_model(adapter):
    model, directory = adapter
    scores = [row["rating_scores"] for row in pipeline(model=str(directory), trust_remote_code=True)(REVIEWS)]
    torch.testing.assert_close(torch.tensor(scores), compute_rating_logits(model).softmax(-1), atol=1e-5, rtol=0)


@pytest.mark.parametrize("config_class", [PrefixTuningConfig, PromptTuningConfig])
@pytest.mark.parametrize("route", ["forward", "generate", "pipeline", "trainer"])
def test_prompt_learning_is_refused_by_name(trained, tmp_path, config_class, route):
    model = get_peft_model(load_model(trained), config_class(task_type="SEQ_2_SEQ_LM", num_virtual_tokens=3))
    inputs = model.base_model.processor(REVIEWS)
    routes = {
        "forward": lambda: model(**inputs),
        "generate": lambda: model.generate(**inputs),
        "pipeline": lambda: HHRRSPipeline(model),
        "trainer": lambda: create_trainer(model, tmp_path),
    }
    with pytest.raises(UserInputError, match="does not support PEFT's prompt tuning, prefix tuning"):
        routes[route]()


@pytest.mark.parametrize("loader", [*ADAPTER_LOADERS, "merge"])
def test_an_adapter_does_not_use_the_fitted_state_of_its_base_model(adapter, trained, loader):
    _, directory = adapter
    if loader == "merge":
        model = PeftModel.from_pretrained(load_model(trained), directory).merge_and_unload()
    else:
        model = ADAPTER_LOADERS[loader](trained, directory)
    assert model.config.rating_prior is None
    assert model.config.has_unrecorded_training


def test_a_new_adapter_that_hhrrs_trainer_has_trained_has_its_own_fitted_state(adapter):
    model, _ = adapter
    assert model.config.rating_prior is not None and not model.config.has_unrecorded_training
