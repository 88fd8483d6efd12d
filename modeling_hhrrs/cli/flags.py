"""Command-line flags from the fields of dataclasses, and the JSON output that the commands share."""

import argparse
import json
from collections.abc import Iterable, Mapping
from dataclasses import field, fields, make_dataclass
from types import UnionType
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, Union, get_args, get_origin, get_type_hints

from transformers.hf_argparser import DataClassType, HfArgumentParser

from ..data.scales import parse_rating_scale
from . import COMMANDS

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

DataclassT = TypeVar("DataclassT", bound="DataclassInstance")

DATA_HELP = "a file, a directory, a URL or a Hub data set"
MODEL_HELP = "a directory or a Hub repository"


class Parser(HfArgumentParser):
    """The parser of one subcommand.

    A flag from `add_flag` or `add_fields` is in the parsed arguments only if it was passed, so that a command can tell
    an explicit value from a default, and merge it with a recipe's or a model's.

    Args:
        command: A key of `COMMANDS`.
        kwargs: Passed to `HfArgumentParser`, such as `epilog`, or `dataclass_types` for flags with ordinary defaults.
    """

    def __init__(self, command: str, **kwargs: Any) -> None:
        summary = COMMANDS[command]
        super().__init__(
            prog=f"hhrrs {command}",
            description=f"{summary[0].upper()}{summary[1:]}.",
            formatter_class=argparse.HelpFormatter,
            allow_abbrev=False,
            **kwargs,
        )

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See {self.prog} --help.\n")

    def add_flag(self, name: str, annotation: object, help: str | None = None) -> None:
        """Adds `--name`, also spelt with hyphens, for values of the type `annotation`."""
        if get_origin(annotation) in (Union, UnionType):  # HfArgumentParser refuses `float | int`
            annotation = get_args(annotation)[0]
        metadata = {"help": help, "metavar": "BOOL"} if annotation is bool else {"help": help}
        flag_type = parse_rating_scale if name == "rating_scale" else annotation
        flag_field = field(default=argparse.SUPPRESS, metadata=metadata)
        self._add_dataclass_arguments(DataClassType(make_dataclass("Flag", [(name, flag_type, flag_field)])))

    def add_fields(self, *dataclass_types: "type[DataclassInstance]") -> None:
        """Adds a flag for each field that has a "help" in its metadata. An earlier `set_defaults` shows in the help."""
        for dataclass_type in dataclass_types:
            annotations = get_type_hints(dataclass_type)
            for option in fields(dataclass_type):
                if "help" in option.metadata:
                    default = self.get_default(option.name) or option.default
                    suffix = "" if default in (None, "") else f" Default: {default}."
                    self.add_flag(option.name, annotations[option.name], option.metadata["help"] + suffix)

    def add_model_argument(self) -> None:
        self.add_argument("model", metavar="MODEL", help=MODEL_HELP)

    def add_data_argument(self) -> None:
        self.add_argument("data", metavar="DATA", help=DATA_HELP)


def get_explicit_arguments(args: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    """The values of those `names` that were passed."""
    return {name: getattr(args, name) for name in names if name in args}


def get_explicit_fields(args: argparse.Namespace, dataclass_type: "type[DataclassInstance]") -> dict[str, Any]:
    return get_explicit_arguments(args, (option.name for option in fields(dataclass_type)))


def create_dataclass(dataclass_type: type[DataclassT], args: argparse.Namespace, **values: object) -> DataclassT:
    """An instance from the parsed arguments and `values`, with its own defaults for the remaining fields."""
    return dataclass_type(**get_explicit_fields(args, dataclass_type) | values)


def print_json(result: Mapping[str, object]) -> None:
    print(json.dumps(_round_floats(result), indent=2), flush=True)


def _round_floats(value: object) -> object:
    if isinstance(value, Mapping):
        return {name: _round_floats(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_round_floats(item) for item in value]
    return round(value, 4) if isinstance(value, float) else value
