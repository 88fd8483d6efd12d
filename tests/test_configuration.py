import inspect

import pytest
from transformers import AutoConfig

from modeling_hhrrs import HHRRSConfig, UserInputError
from modeling_hhrrs.configuration_hhrrs import FORMAT_VERSION


def test_a_newer_format_version_is_refused(tmp_path):
    config = HHRRSConfig()
    config.format_version = FORMAT_VERSION + 1
    config.save_pretrained(tmp_path)
    with pytest.raises(UserInputError, match=rf"format version {FORMAT_VERSION + 1}.*Upgrade"):
        AutoConfig.from_pretrained(tmp_path)


def test_a_backbone_other_than_bart_is_refused():
    with pytest.raises(UserInputError, match=r"model_type .* got 't5'"):
        HHRRSConfig.from_dict({"model_type": "t5"})


@pytest.mark.parametrize(
    ("name", "value"), [("rating_scale", 1), ("contrastive_dropout", 1), ("contrastive_temperature", 0)]
)
def test_a_value_out_of_range_is_refused_by_name(name, value):
    config = HHRRSConfig()
    config.update({name: value})
    with pytest.raises(UserInputError, match=f"{name} must be .*, got {value}"):
        config.validate_ranges()


def test_the_docstring_describes_every_field():
    assert [name for name in inspect.get_annotations(HHRRSConfig) if f" {name}: " not in HHRRSConfig.__doc__] == []
