"""The flags of `hhrrs train`, which are also the keys of a recipe: their names, types and defaults."""

import argparse
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, make_dataclass
from functools import cache
from os import PathLike, fspath
from typing import Any

from transformers import HfArgumentParser
from transformers.hf_argparser import DataClassType, string_to_bool

from ..data.read_options import ReadOptions
from ..data.scales import parse_rating_scale
from ..data.splits import Split
from ..reviews import UserInputError
from .arguments import HHRRSTrainingArguments
from .recipes import read_recipe
from .settings import MODEL_SETTINGS, Keywords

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


def _list_flag_fields() -> Iterator[tuple[str, object, object]]:
    """The flags beyond `HHRRSTrainingArguments`, as `make_dataclass` takes them."""
    for cls in JobOptions, ReadOptions, Split:
        for option in fields(cls):
            if "help" in option.metadata:
                flag_type = parse_rating_scale if option.name == "rating_scale" else option.type
                yield option.name, flag_type, field(default=option.default, metadata={"help": option.metadata["help"]})
    for name, setting_type in MODEL_SETTINGS.items():
        # A config takes an int for a float, but a flag has a single type.
        flag_type = float if setting_type in (float | int, float | int | None) else setting_type
        yield name, flag_type, field(default=None, metadata={"help": "A setting of the model; see docs/model.md."})


class FlagParser(HfArgumentParser):
    """Parses only the flags that are given, so that they can override a recipe's, which override the defaults."""

    def __init__(self) -> None:
        self.actions: dict[str, argparse.Action] = {}  # by each spelling of each flag
        flag_classes = (make_dataclass("Flags", _list_flag_fields()), HHRRSTrainingArguments)
        super().__init__([DataClassType(flag_class) for flag_class in flag_classes], add_help=False)

    def add_argument(self, *names: str, **options: Any) -> argparse.Action:
        action = super().add_argument(*names, **options)
        self.actions |= {name.removeprefix("--"): action for name in names}
        if action.default not in (None, "") and action.nargs != 0:
            action.help = f"{action.help or ''} Default: {action.default}."
        if action.type is string_to_bool or action.dest == "resume_from_checkpoint":  # the value may be omitted
            action.nargs, action.const = "?", "true"
        action.default = argparse.SUPPRESS
        return action


@cache
def get_flag_parser() -> FlagParser:
    return FlagParser()


def convert_flags(flags: Mapping[str, Sequence[str]], source: str = "The flags") -> dict[str, object]:
    """Typed values by flag name, from values as they are written in a recipe or on a command line.

    Args:
        flags: Each flag's values, such as `{"learning_rate": ["3e-5"], "bf16": []}`. `data` stands for DATA.
        source: The subject of an error message, such as "The recipe paper".
    """
    converted: dict[str, object] = {}
    for name, texts in flags.items():
        if name == "data" and len(texts) == 1:
            converted[name] = texts[0]
        elif (action := get_flag_parser().actions.get(name)) is None:
            raise UserInputError(f"{source} sets {name}, which is not a flag of hhrrs train.")
        else:
            try:
                converted[action.dest] = _convert_values(action, texts)
            except (ValueError, TypeError, argparse.ArgumentTypeError) as error:
                raise UserInputError(f"{source} sets {name} to {' '.join(texts)!r}: {error}.") from None
    return converted


def _convert_values(action: argparse.Action, texts: Sequence[str]) -> object:
    if action.nargs == 0 and not texts:  # such as --no_freeze_embeddings
        return action.const
    if action.nargs == "?" and not texts:
        texts = [action.const]
    if not texts or action.nargs == 0 or (len(texts) > 1 and action.nargs != "+"):
        raise ValueError(f"the flag does not take {len(texts)} values")
    values = [action.type(text) for text in texts] if callable(action.type) else list(texts)
    if action.choices is not None and values[0] not in action.choices:
        raise ValueError(f"choose from {', '.join(map(str, action.choices))}")
    return values if action.nargs == "+" else values[0]


def load_recipe(recipe: str | PathLike[str]) -> Keywords:
    """The typed flags of a named recipe or a YAML file, with those of its `base`."""
    return convert_flags(read_recipe(fspath(recipe)), f"The recipe {fspath(recipe)}")
