"""Expands a study's YAML file into its runs."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import product
from pathlib import Path

from ..data.read_options import ReadOptions
from ..data.splits import Split
from ..reviews import UserInputError
from ..training.flags import convert_flags
from ..training.recipes import get_shipped_path, read_recipe, read_yaml
from .baselines import BASELINES
from .settings import Settings, resolve_settings

Flags = dict[str, list[str]]  # each flag's values, as they are written on a command line
_FlagGrid = dict[str, list[list[str]]]  # each flag's alternatives

DATA_FLAGS = {"data"} | {option.name for option in (*fields(ReadOptions), *fields(Split))}
_UNSUPPORTED_FLAGS = {"output_dir", "resume_from_checkpoint", "history"}
_DEFAULT_SEED = "42"


@dataclass
class Run:
    """One combination of the flags of a row.

    Args:
        name: The row's name, followed by the value of each flag that the row varies.
        condition: `name` without the seed.
        label: The name of the recipe or the reference.
        reference: A key of `BASELINES`, or None to train an HHRRS model.
        flags: The flags of `hhrrs train`, including those of the recipe.
    """

    name: str
    condition: str
    label: str
    reference: str | None
    flags: Flags

    @cached_property
    def typed_flags(self) -> dict[str, object]:
        return convert_flags(self.flags, f"The row {self.name}")

    @cached_property
    def settings(self) -> Settings:
        return resolve_settings(self.typed_flags, is_reference=self.reference is not None)

    def compute_key(self, data_fingerprint: str, settings: Mapping[str, object] | None = None) -> str:
        """A file name that changes with the data and with any of `settings`, by default the run's own."""
        content = json.dumps([self.reference, settings or self.settings, data_fingerprint], sort_keys=True)
        prefix = re.sub(r"[^A-Za-z0-9-]", "_", self.label)
        return f"{prefix}-{hashlib.sha256(content.encode()).hexdigest()[:10]}"


Tables = dict[str, list[Run]]  # by table name


def list_studies() -> dict[str, Path]:
    """The files of the shipped studies, by name."""
    return {path.stem: path for path in sorted((get_shipped_path("configuration") / "studies").glob("*.yaml"))}


def read_study(name: str, overrides: Flags | None = None) -> Tables:
    """Reads a study, and validates the flags of all its runs.

    Args:
        name: A key of `list_studies()`, or the path of a YAML file.
        overrides: Flags that override those of the tables, the study and the recipes, but not a row's own.
    """
    path = list_studies().get(name, Path(name))
    if not path.is_file():
        raise UserInputError(f"There is no study {name!r}. Give a YAML file, or one of {', '.join(list_studies())}.")
    override_grid = {flag: [values] for flag, values in (overrides or {}).items()}
    study_grid, table_sections = _parse_section(read_yaml(path), f"The study {name}", "tables")
    tables: Tables = {}
    for table_name, table_section in table_sections.items():
        table_grid, rows = _parse_section(table_section, f"The table {table_name}", "rows")
        tables[table_name] = []
        for row_name, row in rows.items():
            grid = study_grid | table_grid | override_grid | _parse_flag_grid(row, f"The row {row_name}")
            tables[table_name] += _expand_row(row_name, grid, path.parent)
    return tables


def select_runs(tables: Tables, names: Sequence[str]) -> Tables:
    """The runs of the tables and rows in `names`, or all runs if it is empty."""

    def is_match(name: str, table_name: str, run: Run) -> bool:
        return name in (table_name, run.name) or run.name.startswith(f"{name} ")

    if not names:
        return tables
    for name in names:
        if not any(is_match(name, table_name, run) for table_name, runs in tables.items() for run in runs):
            raise UserInputError(f"The study has no table or row named {name!r}.")
    return {
        table_name: [run for run in runs if any(is_match(name, table_name, run) for name in names)]
        for table_name, runs in tables.items()
    }


def _parse_section(section: object, source: str, children_key: str) -> tuple[_FlagGrid, dict[str, object]]:
    """The flags and the children of a study or a table. `source` is the subject of an error message."""
    if isinstance(section, dict) and section.keys() <= {"flags", children_key}:
        children = section.get(children_key)
        if isinstance(children, dict) and children:
            return _parse_flag_grid(section.get("flags"), source), children
    raise UserInputError(f"{source} must have `{children_key}`, a mapping by name, and no other key than `flags`.")


def _parse_flag_grid(flags: object, source: str) -> _FlagGrid:
    if not flags:
        return {}
    if not isinstance(flags, dict):
        raise UserInputError(f"{source} must give its flags as `flag: value`, got {flags!r}.")
    grid: _FlagGrid = {}
    for flag, value in flags.items():
        alternatives = value if isinstance(value, list) else [value]
        if not alternatives or not all(isinstance(alternative, str) for alternative in alternatives):
            raise UserInputError(f"{source} must give {flag} a value or a list of values, got {value!r}.")
        grid[flag] = [[alternative] for alternative in dict.fromkeys(alternatives)]
    return grid


def _expand_row(row_name: str, grid: _FlagGrid, recipe_directory: Path) -> list[Run]:
    runs = []
    for combination in product(*grid.values()):
        flags = dict(zip(grid, combination, strict=True))
        name_parts = {flag: f"{flag}={values[0]}" for flag, values in flags.items() if len(grid[flag]) > 1}
        recipe = " ".join(flags.pop("recipe", []))
        reference = " ".join(flags.pop("reference", []))
        recipe_flags = read_recipe(recipe, recipe_directory) if recipe else {}
        run = Run(
            name=" ".join([row_name, *name_parts.values()]),
            condition=" ".join([row_name, *(part for flag, part in name_parts.items() if flag != "seed")]),
            label=reference or Path(recipe).stem or "default",
            reference=reference or None,
            flags={"seed": [_DEFAULT_SEED]} | recipe_flags | flags,
        )
        _validate_run(run)
        runs.append(run)
    return runs


def _validate_run(run: Run) -> None:
    if run.reference not in (None, *BASELINES):
        raise UserInputError(f"There is no reference {run.reference!r}. Choose from {', '.join(BASELINES)}.")
    if data_flags := run.typed_flags.keys() & DATA_FLAGS:
        raise UserInputError(
            f"The row {run.name} sets {min(data_flags)}, but all runs share their data: pass it to hhrrs study."
        )
    if run.typed_flags.get("starter_corpus"):
        raise UserInputError(f"The row {run.name} sets starter_corpus, but all runs train on the study's data alone.")
    if unsupported_flags := run.typed_flags.keys() & _UNSUPPORTED_FLAGS:
        raise UserInputError(f"The row {run.name} sets {min(unsupported_flags)}, which a study's runs do not accept.")
