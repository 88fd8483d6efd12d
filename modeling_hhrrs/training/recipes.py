"""Recipes: YAML files whose keys are the flags of `hhrrs train`."""

from pathlib import Path

import yaml

from ..reviews import UserInputError


def get_shipped_path(directory_name: str) -> Path:
    """`configuration` or `model_cards`: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parents[1]
    return (package if (package / directory_name).is_dir() else package.parent) / directory_name


def list_recipes() -> dict[str, Path]:
    """The path of each shipped recipe, by name."""
    root = get_shipped_path("configuration")
    directories = (root, root / "ablations", root / "domains")
    return {path.stem: path for directory in directories for path in sorted(directory.glob("*.yaml"))}


def read_yaml(path: Path) -> object:
    """Every value stays a string, for `convert_flags` to convert: YAML itself reads "no" and "3e-5" wrongly."""
    try:
        return yaml.load(path.read_bytes(), yaml.BaseLoader) or {}
    except yaml.YAMLError as error:
        raise UserInputError(f"{path.name} is not valid YAML: {' '.join(str(error).split())}") from None


def read_recipe(name: str, directory: Path = Path(), derived_paths: tuple[Path, ...] = ()) -> dict[str, list[str]]:
    """Each key's values as they would be written after its flag. The key `base` names a recipe to start from.

    Args:
        name: A shipped recipe, or the path of a YAML file relative to `directory`.
        derived_paths: The recipes that have this one as their base, directly or not.
    """
    recipes = list_recipes()
    path = recipes.get(name, directory / name).resolve()
    if not path.is_file():
        raise UserInputError(f"There is no recipe {name!r}. Give a YAML file, or one of {', '.join(recipes)}.")
    if path in derived_paths:
        raise UserInputError(f"The recipe {name} is its own base.")
    content = read_yaml(path)
    if not isinstance(content, dict) or any(isinstance(value, dict) for value in content.values()):
        raise UserInputError(f"The recipe {name} must be a flat mapping of `flag: value` lines.")
    base = read_recipe(str(content.pop("base")), path.parent, (*derived_paths, path)) if "base" in content else {}
    return base | {key: list(map(str, value)) if isinstance(value, list) else [value] for key, value in content.items()}
