"""Which files make a checkpoint, and how a new set of them replaces an old one."""

import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from .checkpoint_stamps import is_endpoint_file_edited
from .reviews import UserInputError

ADAPTER_CONFIG_NAME = "adapter_config.json"
CARD_NAME = "README.md"
CUSTOMER_IDS_NAME = "_customer_ids.npy"
ENDPOINT_FILE_NAMES = ("handler.py", "requirements.txt")
STAGING_PREFIX = ".saving"
# The generated module that imports a user's subclass and its config class.
EXTENSION_MODULE = "modeling_extension"
# Starts the name of each copied module of the user, so that it differs from ours and from its original.
EXTENSION_PREFIX = "extension_"

BASE_MODEL_FILE = re.compile(r"config\.json|(pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?")
ADAPTER_FILE = re.compile(r"adapter_config\.json|adapter_model\.(safetensors|bin)")
PROCESSOR_FILE = re.compile(
    r"(processor|tokenizer)_config\.json|(tokenizer|vocab|special_tokens_map|added_tokens)\.json|merges\.txt"
)
_PRIVATE_FILE_GLOB = "_*.npy"
# The stock Trainer skips `_*` when it uploads `output_dir`, but not when `hub_strategy` uploads a `checkpoint-N`.
# There the private files go into the subdirectory that huggingface_hub excludes from every directory upload.
_EXCLUDED_SUBDIRECTORY = ".cache/huggingface"


def list_code_files(available_names: Collection[str], get_path: Callable[[str], Path]) -> set[str]:
    """Lists the names of a checkpoint's remote code: the entry modules and all that they import.

    Args:
        available_names: The names of the files in the directory or repository.
        get_path: Returns the local path of a file, given its name.
    """
    from transformers.dynamic_module_utils import get_relative_imports  # undocumented, so prediction must not need it

    names: set[str] = set()
    pending = ["modeling_hhrrs.py", "processing_hhrrs.py", f"{EXTENSION_MODULE}.py"]
    while pending:
        name = pending.pop()
        if name in available_names and name not in names:
            names.add(name)
            pending += [f"{module}.py" for module in get_relative_imports(get_path(name))]
    return names


def list_checkpoint_files(directory: Path) -> set[str]:
    """Lists the weights, configs, tokenizer, code, Endpoint files and customer ids in `directory`."""
    names = os.listdir(directory)
    weights_pattern = ADAPTER_FILE if ADAPTER_CONFIG_NAME in names else BASE_MODEL_FILE
    return list_code_files(names, directory.joinpath) | {
        name
        for name in names
        if weights_pattern.fullmatch(name)
        or PROCESSOR_FILE.fullmatch(name)
        or name in ("generation_config.json", CUSTOMER_IDS_NAME, *ENDPOINT_FILE_NAMES)
    }


def copy_code_files(directory: Path) -> None:
    """Copies the remote code that is running into `directory`, with all that an extension there imports."""
    paths = {path.name: path for path in (*Path(__file__).parent.glob("*.py"), *directory.glob("*.py"))}
    for name in list_code_files(paths, paths.__getitem__) - set(os.listdir(directory)):
        shutil.copyfile(paths[name], directory / name)


def build_extension_auto_map(model_class: type, config_class: type) -> dict[str, str]:
    """Returns the entries of `auto_map` that refer to a user's `model_class` and `config_class`."""
    return {
        "AutoConfig": f"{EXTENSION_MODULE}.{config_class.__name__}",
        "AutoModel": f"{EXTENSION_MODULE}.{model_class.__name__}",
        "AutoModelForSeq2SeqLM": f"{EXTENSION_MODULE}.{model_class.__name__}",
    }


def has_weights(directory: Path) -> bool:
    return any(directory.glob("*.safetensors")) or any(directory.glob("pytorch_model*.bin"))


def compute_weights_digest(directory: Path) -> str:
    """Computes a short digest of the safetensors files in `directory`."""
    digest = hashlib.sha256()
    for path in sorted(directory.glob("*.safetensors")):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]


def read_private_files(directory: Path) -> dict[str, bytes]:
    """Reads each `_*.npy` file of the checkpoint in `directory`, by name."""
    locations = directory / _EXCLUDED_SUBDIRECTORY, directory
    return {path.name: path.read_bytes() for location in locations for path in location.glob(_PRIVATE_FILE_GLOB)}


def write_private_files(directory: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        if not Path(name).match(_PRIVATE_FILE_GLOB):
            raise UserInputError(f"The names in private_files must match {_PRIVATE_FILE_GLOB}, got {name!r}.")
        (directory / name).write_bytes(content)


@contextmanager
def create_staging_directory(directory: Path) -> Iterator[Path]:
    """Creates a temporary directory inside `directory`, so that files move out of it atomically."""
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f"{STAGING_PREFIX}-", dir=directory) as parent:
        # An upload of `directory` may be running in another thread.
        staging = Path(parent, _EXCLUDED_SUBDIRECTORY)
        staging.mkdir(parents=True)
        yield staging


def replace_checkpoint(staging: Path, directory: Path, *, exclude_private_files: bool = False) -> None:
    """Moves the files of `staging` into `directory`, the weights last, and deletes those that they supersede.

    An edited Endpoint file in `directory` is kept.

    Args:
        staging: The new checkpoint, from `create_staging_directory(directory)`.
        directory: The destination.
        exclude_private_files: Moves the private files into the subdirectory that no directory upload includes.
    """
    excluded = directory / _EXCLUDED_SUBDIRECTORY
    superseded = {directory / name for name in _list_superseded_files(staging, directory)}
    superseded |= {*directory.glob(_PRIVATE_FILE_GLOB), *excluded.glob(_PRIVATE_FILE_GLOB)}
    for source in sorted(staging.iterdir(), key=lambda path: path.suffix == ".safetensors"):
        target = directory / source.name
        if source.name in ENDPOINT_FILE_NAMES and is_endpoint_file_edited(target):
            continue
        if exclude_private_files and source.match(_PRIVATE_FILE_GLOB):
            excluded.mkdir(parents=True, exist_ok=True)
            target = excluded / source.name
        if source.is_dir() and target.is_dir():  # a named PEFT adapter
            shutil.rmtree(target)
        os.replace(source, target)
        superseded.discard(target)
    for path in superseded:
        path.unlink()


def _list_superseded_files(staging: Path, directory: Path) -> set[str]:
    """Lists the files in `directory` of each kind that `staging` has. An adapter supersedes no base model."""
    new_names, old_names = os.listdir(staging), os.listdir(directory)
    patterns = []
    if any(name in new_names for name in ("model.safetensors", "model.safetensors.index.json")):
        patterns += [BASE_MODEL_FILE, ADAPTER_FILE]
    if ADAPTER_CONFIG_NAME in new_names:
        patterns.append(ADAPTER_FILE)
    if "processor_config.json" in new_names:
        patterns.append(PROCESSOR_FILE)
    names = {name for name in old_names if any(pattern.fullmatch(name) for pattern in patterns)}
    if "modeling_hhrrs.py" in new_names:
        names |= list_code_files(old_names, directory.joinpath)
    return names
