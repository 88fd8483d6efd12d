"""The parser of a subcommand, and the JSON output that the commands share."""

import argparse
import json
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import TYPE_CHECKING, NoReturn, TypeVar

from ..training.flags import FlagParser
from . import COMMANDS

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

DataclassT = TypeVar("DataclassT", bound="DataclassInstance")

DATA_HELP = "a file, a directory, a URL or a Hub data set"
MODEL_HELP = "a directory or a Hub repository"


class Parser(FlagParser):
    """Parses the command line of one subcommand, and reports a mistake in one line.

    Args:
        command: A key of `COMMANDS`.
        epilog: The text that ends `--help`.
        parents: Parsers whose flags the command takes too.
    """

    def __init__(self, command: str, epilog: str | None = None, parents: Sequence[FlagParser] = ()) -> None:
        summary = COMMANDS[command]
        description = f"{summary[0].upper()}{summary[1:]}."
        super().__init__(prog=f"hhrrs {command}", description=description, epilog=epilog, parents=parents)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See {self.prog} --help.\n")

    def add_model_argument(self) -> None:
        self.add_argument("model", metavar="MODEL", help=MODEL_HELP)

    def add_data_argument(self) -> None:
        self.add_argument("data", metavar="DATA", help=DATA_HELP)


def get_explicit_fields(args: argparse.Namespace, dataclass_type: "type[DataclassInstance]") -> dict[str, object]:
    """Returns the values in `args` that belong to fields of `dataclass_type`."""
    return {option.name: getattr(args, option.name) for option in fields(dataclass_type) if option.name in args}


def create_dataclass(dataclass_type: type[DataclassT], args: argparse.Namespace, **values: object) -> DataclassT:
    """Creates a `dataclass_type` from `args` and `values`, with its own defaults for the remaining fields."""
    return dataclass_type(**get_explicit_fields(args, dataclass_type) | values)


def print_json(result: Mapping[str, object]) -> None:
    print(json.dumps(_round_floats(result), indent=2), flush=True)


def _round_floats(value: object) -> object:
    if isinstance(value, Mapping):
        return {name: _round_floats(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_round_floats(item) for item in value]
    return round(value, 4) if isinstance(value, float) else value
