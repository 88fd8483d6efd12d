"""The parser of all flags, and the flags of `hhrrs train`, which are also the keys of a recipe."""

import argparse
import re
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields, make_dataclass
from functools import cache
from os import PathLike, fspath
from typing import TYPE_CHECKING, Any, get_type_hints

from transformers.hf_argparser import DataClassType, HfArgumentParser

from ..data.read_options import ReadOptions
from ..data.scales import parse_rating_scale
from ..data.splits import Split
from ..reviews import UserInputError
from .recipes import read_recipe

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

    from .settings import Keywords

# The type of the flag for each annotation that `HfArgumentParser` refuses, or whose value it does not let a user omit.
_FLAG_TYPES: dict[object, type] = {float | int: float, float | int | None: float, bool | None: bool}
_LANGUAGE_CODE = "[a-z]{2,3}"


@dataclass(kw_only=True)
class JobOptions:
    """The flags that are neither training arguments nor settings of the model or the data."""

    model_name_or_path: str = field(
        default="facebook/bart-base", metadata={"help": "A BART, or an HHRRS to fine-tune."}
    )
    history: str | None = field(
        default=None, metadata={"help": "Older reviews that serve as history, but not as training targets."}
    )
    language: str | None = field(
        default=None, metadata={"help": "The reviews' language codes for the model card, such as pt or de,fr."}
    )
    starter_corpus: bool | None = field(
        default=None,
        metadata={
            "help": "Also train on the package's model-written reviews. "
            "By default, where the data are English and have few summaries."
        },
    )
    max_eval_samples: int = field(default=2000, metadata={"help": "The maximum number of validation reviews to score."})
    inner_dropout: bool = field(
        default=False,
        metadata={"help": "Keep the backbone's attention and activation dropout, which is slow on a CPU."},
    )
    trust_remote_code: bool = field(default=False, metadata={"help": "Run the code of a subclass's checkpoint."})

    def __post_init__(self) -> None:
        if self.language is not None and not re.fullmatch(rf"{_LANGUAGE_CODE}(,{_LANGUAGE_CODE})*", self.language):
            raise UserInputError(f"language must be ISO 639 codes such as pt or de,fr, got {self.language!r}.")
        if self.max_eval_samples < 0:
            raise UserInputError(f"max_eval_samples must be >= 0, got {self.max_eval_samples}.")


class FlagParser(HfArgumentParser):
    """Parses flags that are declared by a type annotation, or by the fields of a dataclass.

    Such a flag is in the parsed arguments only if it was passed, so that a caller can tell an explicit value from a
    default, and merge it with a recipe's or a model's.

    Args:
        kwargs: The arguments of `argparse.ArgumentParser`.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(formatter_class=argparse.HelpFormatter, allow_abbrev=False, **kwargs)
        self.flag_names: list[str] = []  # with the `no_` form of each flag that is true by default

    def add_flag(self, name: str, annotation: object, help: str, default: object = None, **options: object) -> None:
        """Adds `--name`, also spelt with hyphens.

        Args:
            name: The name in the parsed arguments.
            annotation: The type of the values.
            help: The description in `--help`.
            default: The default that `--help` shows. If it is True, `--no_name` is added too.
            options: Further arguments of `add_argument`, such as `choices`.
        """
        flag_type = parse_rating_scale if name == "rating_scale" else _FLAG_TYPES.get(annotation, annotation)
        flag_field = field(default=default, metadata={"help": help, **options})
        action_count = len(self._actions)
        self._add_dataclass_arguments(DataClassType(make_dataclass("Flag", [(name, flag_type, flag_field)])))
        new_actions = self._actions[action_count:]
        if default not in (None, ""):
            new_actions[0].help = f"{help} Default: {default}."
        if flag_type is bool:
            new_actions[0].metavar = "BOOL"
        for action in new_actions:
            action.default = argparse.SUPPRESS
            self.flag_names.append(action.option_strings[0].removeprefix("--"))

    def add_fields(self, *dataclass_types: "type[DataclassInstance]") -> None:
        """Adds a flag for each field of `dataclass_types` that has a "help" in its metadata.

        A default from an earlier `set_defaults` replaces the field's in `--help`.
        """
        for dataclass_type in dataclass_types:
            annotations = get_type_hints(dataclass_type)
            for option in fields(dataclass_type):
                if "help" in option.metadata:
                    default = self.get_default(option.name) or (None if option.default is MISSING else option.default)
                    self.add_flag(option.name, annotations[option.name], default=default, **option.metadata)


@cache
def get_flag_parser() -> FlagParser:
    """Returns the parser of the flags of `hhrrs train`, which raises `argparse.ArgumentError` for an invalid value."""
    # These import torch, which `hhrrs prepare` and `hhrrs compare` do not wait for.
    from .arguments import HHRRSTrainingArguments
    from .settings import MODEL_SETTINGS

    parser = FlagParser(add_help=False, exit_on_error=False)
    parser.add_fields(JobOptions, ReadOptions, Split)
    for name, annotation in MODEL_SETTINGS.items():
        parser.add_flag(name, annotation, "A setting of the model; see docs/model.md.")
    parser.add_fields(HHRRSTrainingArguments)
    resume_action = parser._option_string_actions["--resume_from_checkpoint"]
    resume_action.nargs, resume_action.const = "?", "true"  # without a path, it means the latest checkpoint
    return parser


def convert_flags(flags: Mapping[str, Sequence[str]], source: str = "The flags") -> dict[str, object]:
    """Parses the flags of a recipe or a study as `hhrrs train` parses its command line, into typed values by name.

    Args:
        flags: Each flag's values, such as `{"learning_rate": ["3e-5"], "bf16": []}`. `data` stands for DATA.
        source: The subject of an error message, such as "The recipe paper".
    """
    parser, args = get_flag_parser(), argparse.Namespace()
    for name, texts in flags.items():
        if name == "data" and len(texts) == 1:
            args.data = texts[0]
            continue
        if name.replace("-", "_") not in parser.flag_names:
            raise UserInputError(f"{source} sets {name}, which is not a flag of hhrrs train.")
        flag = f"--{name.replace('-', '_')}"
        assignment = f"{source} sets {name} to {' '.join(texts)!r}"
        try:
            # After "=", a value may start with a hyphen.
            _, extra_texts = parser.parse_known_args(
                [f"{flag}={texts[0]}"] if len(texts) == 1 else [flag, *texts], args
            )
        except argparse.ArgumentError as error:
            raise UserInputError(f"{assignment}: {error.message.rstrip('.')}.") from None
        if extra_texts:
            raise UserInputError(f"{assignment}: the flag does not take {len(texts)} values.")
    return vars(args)


def load_recipe(recipe: str | PathLike[str]) -> "Keywords":
    """Reads the typed flags of `recipe`, a shipped recipe's name or a YAML file, with those of its `base`."""
    return convert_flags(read_recipe(fspath(recipe)), f"The recipe {fspath(recipe)}")
