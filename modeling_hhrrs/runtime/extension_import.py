"""Imports the subclass of a checkpoint on top of the installed package, instead of the checkpoint's copy of it.

The trainer, the pipeline and the server then see the classes that they know, including `UserInputError`.
"""

import atexit
import secrets
import shutil
import sys
import tempfile
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType

from transformers.dynamic_module_utils import get_relative_imports

from ..checkpoint_files import EXTENSION_MODULE, EXTENSION_PREFIX
from ..checkpoint_source import CheckpointSource
from ..reviews import UserInputError


def import_extension(source: CheckpointSource) -> ModuleType:
    """Runs the extension files of `source` as a new package, and returns their entry module."""
    # A copy, because a later save needs the files, and the checkpoint can be replaced by then.
    directory = Path(tempfile.mkdtemp(prefix="hhrrs-"), EXTENSION_PREFIX + secrets.token_hex(8))
    directory.mkdir()
    atexit.register(shutil.rmtree, directory.parent, ignore_errors=True)
    spec = ModuleSpec(directory.name, loader=None, is_package=True)
    spec.submodule_search_locations = [str(directory)]
    sys.modules[spec.name] = module_from_spec(spec)

    pending = [EXTENSION_MODULE]
    while pending:
        name = pending.pop()
        if not name.startswith((EXTENSION_MODULE, EXTENSION_PREFIX)):
            sys.modules[f"{spec.name}.{name}"] = _import_installed_module(name)
        elif not (directory / f"{name}.py").exists():
            if (path := source.find_file(f"{name}.py")) is None:
                raise UserInputError(f"{source.name} is an incomplete checkpoint: it lacks {name}.py.")
            pending += get_relative_imports(shutil.copyfile(path, directory / f"{name}.py"))
    try:
        return import_module(f"{spec.name}.{EXTENSION_MODULE}")
    except ImportError as error:
        raise UserInputError(f"The code of {source.name} cannot be imported with this release: {error}") from error


def _import_installed_module(name: str) -> ModuleType:
    """Imports the top-level module `name`. For one that this release lacks, the package provides the public names."""
    is_installed = (Path(__file__).parents[1] / f"{name}.py").is_file()
    return import_module(f"modeling_hhrrs.{name}" if is_installed else "modeling_hhrrs")
