"""Loads data sets through `datasets` and `huggingface_hub`, which are imported only when they are needed."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote

from ..reviews import UserInputError

if TYPE_CHECKING:
    from datasets import DatasetBuilder, DatasetDict

HUB_PREFIX = "hf://datasets/"
_HUB_NAME = re.compile(
    r"(?P<repo_id>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>refs/(?:pr|convert)/\w+|[^/:]+))?"
    r"(?::(?P<config_name>[^/]+)|/(?P<path>.*))?"
)
_MAX_CSV_COLUMNS = 1000


@dataclass
class HubName:
    """The parts of `owner/name[@revision][:config_name]` or `owner/name[@revision]/path`."""

    repo_id: str
    revision: str | None
    config_name: str | None
    path: str | None


def parse_hub_name(name: str) -> HubName | None:
    if not (match := _HUB_NAME.fullmatch(name.removeprefix(HUB_PREFIX).rstrip("/"))):
        return None
    return HubName(match["repo_id"], unquote(match["revision"] or "") or None, match["config_name"], match["path"])


def load_hub_dataset(name: HubName) -> "DatasetDict":
    """The declared splits of one config, as `datasets.load_dataset` reads them."""
    import datasets

    # A separate cache, since the CSV options differ from the defaults, and since offline `datasets` ignores revisions.
    cache_directory = Path(datasets.config.HF_DATASETS_CACHE, "hhrrs", quote(name.revision or "main", safe=""))
    with _convert_errors(name.repo_id):
        try:
            builder = datasets.load_dataset_builder(
                name.repo_id, name.config_name, revision=name.revision, cache_dir=str(cache_directory)
            )
        except ConnectionError:  # offline; `datasets.load_dataset` may have cached it
            if name.revision:
                raise
            return datasets.load_dataset(name.repo_id, name.config_name)
        _disable_csv_type_inference(builder)
        builder.download_and_prepare()
        return builder.as_dataset()


def download_hub_path(name: HubName) -> Path:
    """Downloads one file or directory of a data set to the Hub's cache."""
    from huggingface_hub import snapshot_download

    with _convert_errors(name.repo_id):
        patterns = [f"{name.path}", f"{name.path}/*"]
        snapshot = snapshot_download(name.repo_id, repo_type="dataset", revision=name.revision, allow_patterns=patterns)
    path = Path(snapshot, name.path or "")
    if not path.exists():
        raise FileNotFoundError(f"The Hub data set {name.repo_id} has no {name.path}.")
    return path


def has_declared_configs(directory: Path) -> bool:
    """Whether `directory` has a data set card with `configs:`, as a clone of a Hub data set may."""
    card = directory / "README.md"
    if not card.is_file():
        return False
    front_matter = re.match(rb"\s*---(.*?)\n---", card.read_bytes(), re.S)
    return front_matter is not None and b"\nconfigs:" in front_matter[1]


def list_declared_files(directory: Path, config_name: str | None) -> dict[str, list[Path]]:
    """The files of each split that the card in `directory` declares for a config."""
    import datasets

    with _convert_errors(str(directory)):
        data_files = datasets.load_dataset_builder(str(directory.resolve()), config_name).config.data_files
    return {str(split): list(map(Path, files)) for split, files in data_files.items()}


def is_saved_dataset(directory: Path) -> bool:
    """Whether `save_to_disk` wrote `directory`."""
    has_state = (directory / "state.json").is_file() and (directory / "dataset_info.json").is_file()
    return has_state or (directory / "dataset_dict.json").is_file()


def load_saved_dataset(directory: Path) -> object:
    import datasets

    with _convert_errors(str(directory)):
        return datasets.load_from_disk(directory)


def _disable_csv_type_inference(builder: "DatasetBuilder") -> None:
    """Keeps the id "007" from becoming 7. A ClassLabel needs its integers, so a card that declares one is obeyed."""
    from datasets import ClassLabel

    features = builder.info.features or {}
    if hasattr(builder.config, "converters") and not any(isinstance(value, ClassLabel) for value in features.values()):
        builder.config.converters = dict.fromkeys(range(_MAX_CSV_COLUMNS), str)
        builder.config.features = builder.info.features = None


@contextmanager
def _convert_errors(name: str) -> Iterator[None]:
    from ..checkpoint_upload import clamp_hub_timeouts

    clamp_hub_timeouts()
    try:
        yield
    except Exception as error:  # these libraries raise their parsers' and HTTP clients' errors, with no common base
        reason = " ".join(str(error).splitlines()[:2]).rstrip(".")
        if cause := str(error.__cause__ or "").partition("\n")[0]:
            reason += f": {cause}"
        if isinstance(error, ValueError) and "config" in reason.lower():
            raise UserInputError(f"{name}: {reason}. To choose a config, pass {name}:CONFIG.") from None
        raise OSError(f"{name} is neither a local path nor a Hub data set that can be read ({reason}).") from None
