import json
import logging
import shutil

import pytest

from modeling_hhrrs import UserInputError, initialize_model


def test_a_bart_loads_without_warnings(bart, capfd, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    model = initialize_model(bart)
    assert not caplog.records
    assert model.config.rating_scale == model.processor.rating_scale == 5


def test_settings_override_the_recipe(bart):
    model = initialize_model(bart, "paper", rating_scale=10, history_size=5, rgcn_layers=1)
    assert (model.config.history_gradients, model.config.rgcn_layers, model.config.rating_scale) == (True, 1, 10)
    assert (model.processor.max_history_length, model.processor.history_size) == (400, 5)


@pytest.mark.parametrize(
    ("recipe", "inner_dropout", "expected"),
    [(None, None, 0), (None, True, 0.2), ("paper", None, 0.2), ("paper", False, 0)],
)
def test_inner_dropout_defaults_to_the_recipes_value(bart, tmp_path, recipe, inner_dropout, expected):
    shutil.copytree(bart, tmp_path, dirs_exist_ok=True)
    config_path = tmp_path / "config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"attention_dropout": 0.2}))
    assert initialize_model(tmp_path, recipe, inner_dropout=inner_dropout).config.attention_dropout == expected


def test_a_trained_model_keeps_its_rating_scale_and_processor(bart, tmp_path):
    initialize_model(bart, rating_scale=10, history_size=5).save_pretrained(tmp_path)
    processor = initialize_model(tmp_path).processor
    assert (processor.rating_scale, processor.history_size) == (10, 5)


def test_the_architecture_of_a_trained_model_cannot_change(trained):
    with pytest.raises(UserInputError, match="rgcn_layers=2, so rgcn_layers cannot change to 1"):
        initialize_model(trained, rgcn_layers=1)


@pytest.mark.parametrize("settings", [{"histroy_size": 5}, {"learning_rate": 1e-3}, {"dropout": 2.0}])
def test_an_invalid_setting_is_refused_by_name(bart, settings):
    with pytest.raises(UserInputError, match=next(iter(settings))):
        initialize_model(bart, **settings)
