import pytest

from modeling_hhrrs import UserInputError
from modeling_hhrrs.training.flags import convert_flags, get_flag_parser, load_recipe


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--history-size 6", {"history_size": 6}),
        ("--mixed_graph", {"mixed_graph": True}),
        ("--bf16", {"bf16": True}),
        ("--rating_task no", {"rating_task": False}),
        ("--no_freeze_embeddings", {"freeze_embeddings": False}),
        ("--contrastive_temperature 2", {"contrastive_temperature": 2.0}),
        ("--rating_scale 1-7", {"rating_scale": 7}),
        ("--date_order dmy", {"date_order": "dmy"}),
        ("--resume_from_checkpoint", {"resume_from_checkpoint": "true"}),
        ("--label_names a b", {"label_names": ["a", "b"]}),
    ],
)
def test_a_flag_means_the_same_on_the_command_line_and_in_a_recipe(words, expected):
    flag, *values = words.split()
    assert vars(get_flag_parser().parse_args([flag, *values])) == expected
    assert convert_flags({flag.removeprefix("--"): values}) == expected


@pytest.mark.parametrize("value", ["--bf16", "-x", "text=A B", ""])
def test_a_value_in_a_recipe_is_never_read_as_a_flag(value):
    assert convert_flags({"run_name": [value]}) == {"run_name": value}


@pytest.mark.parametrize(
    "line",
    [
        "learning_rat: 1",
        "seed: one",
        "split_by: day",
        "seed: [1, 2]",
        "seed: []",
        "bf16: maybe",
        "no_freeze_embeddings: true",
        "help: true",
    ],
)
def test_an_invalid_line_of_a_recipe_is_refused_by_name(tmp_path, line):
    (tmp_path / "recipe.yaml").write_text(line)
    with pytest.raises(UserInputError, match=f"recipe.yaml sets {line.partition(':')[0]}"):
        load_recipe(tmp_path / "recipe.yaml")
