from dataclasses import dataclass, field
from typing import Literal

import pytest

from modeling_hhrrs.cli.flags import Parser, create_dataclass, get_explicit_fields


@dataclass
class Options:
    use_rating: bool | None = field(default=None, metadata={"help": ""})
    loss_weight: float | int = field(default=2, metadata={"help": ""})
    date_order: Literal["dmy", "mdy"] | None = field(default=None, metadata={"help": ""})
    rating_scale: int | None = field(default=None, metadata={"help": ""})
    internal: int = 0


def parse_flags(command_line):
    parser = Parser("summarize")
    parser.add_fields(Options)
    return parser.parse_args(command_line.split())


@pytest.mark.parametrize(
    ("command_line", "expected"),
    [
        ("", {}),
        ("--use_rating", {"use_rating": True}),
        ("--use-rating no", {"use_rating": False}),
        ("--use_rating=False", {"use_rating": False}),
        ("--loss_weight 3e-5", {"loss_weight": 3e-5}),
        ("--date_order dmy", {"date_order": "dmy"}),
        ("--rating_scale 7", {"rating_scale": 7}),
        ("--rating_scale 1-7", {"rating_scale": 7}),
    ],
)
def test_only_the_passed_flags_are_explicit(command_line, expected):
    assert get_explicit_fields(parse_flags(command_line), Options) == expected


def test_create_dataclass_fills_in_the_defaults():
    assert create_dataclass(Options, parse_flags("--use_rating"), internal=1) == Options(use_rating=True, internal=1)


@pytest.mark.parametrize(
    "command_line", ["--use_rating maybe", "--date_order ymd", "--rating_scale 0-5", "--internal 1", "--loss 1"]
)
def test_a_bad_flag_gives_one_line_that_names_it(command_line, capsys):
    with pytest.raises(SystemExit):
        parse_flags(command_line)
    (message,) = capsys.readouterr().err.splitlines()
    assert command_line.split()[0] in message
