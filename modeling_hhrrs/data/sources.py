"""Resolves a file, a directory, an archive, a URL, a Hub data set or an object in memory to its parts."""

import json
import os
import re
import shutil
import tempfile
import weakref
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from http.client import HTTPException
from pathlib import Path, PurePosixPath
from typing import Any, TypedDict
from urllib.parse import unquote, urlsplit
from urllib.request import urlopen

import pyarrow as pa
import pyarrow.parquet as pq

from ..reviews import UserInputError
from . import hub_datasets
from .class_labels import decode_class_labels, read_class_names
from .column_values import Row
from .formats import ARROW_BATCH_SIZE, READERS, File, Rows, get_format, number_rows, read_arrow_rows, read_rows
from .read_options import ReadOptions

SPLITS = ("train", "validation", "test")
PREPARED_FORMAT_VERSION = 1
PREPARED_METADATA_KEY = b"hhrrs"
_SPLIT_NAME = re.compile(r"(?<![a-z])(?:(train(?:ing)?)|(val(?:id(?:ation)?)?|dev)|(test))(?![a-z])")
_PARTITION_DIRECTORY = re.compile(r"([^/=]+)=[^/]*/")
_DOWNLOAD_TIMEOUT_SECONDS = 60


class PreparedSettings(TypedDict, total=False):
    """The Parquet metadata of prepared data."""

    format_version: int
    rating_scale: int | None
    split: dict[str, Any] | None  # the fields of a `Split`


@dataclass(eq=False)
class Part:
    """One file or object. Each call of `read_rows` reads it from its start."""

    name: str
    split: str | None
    read_rows: Callable[[], Rows]
    file: File | None = None

    @cached_property
    def prepared_settings(self) -> PreparedSettings:
        """Empty unless `write_prepared` wrote the file."""
        if not isinstance(self.file, Path) or self.file.suffix != ".parquet":
            return {}
        settings = read_prepared_settings(self.file)
        if settings.get("format_version", 0) > PREPARED_FORMAT_VERSION:
            raise UserInputError(
                f"the file was prepared in format version {settings['format_version']}. Upgrade hhrrs to read it"
            )
        return settings


class Source:
    """The parts of `data`. A URL's download is deleted with this object, so there is no cache to go stale.

    Attributes:
        parts: The files, splits or object that are read.
        ignored_files: The names of the files and splits that are not read.
        local_files: The paths that are read. An archive stands for its members.
    """

    def __init__(self, data: object, options: ReadOptions) -> None:
        self._options = options
        self.parts: list[Part] = []
        self.ignored_files: list[str] = []
        self.local_files: list[Path] = []
        if isinstance(data, str | os.PathLike):
            self._add_named_source(os.fspath(data))
            return
        if isinstance(data, Mapping) and not (data and all(map(_parse_split, data))):
            raise UserInputError(f"A dict of data must have the splits {', '.join(SPLITS)} as keys, got {list(data)}.")
        self._add_object(data)

    def _add_named_source(self, name: str) -> None:
        path = Path(name).expanduser()
        directory, _, config_name = str(path).rpartition(":")
        if urlsplit(name).scheme in ("http", "https"):
            self._add_path(self._download_url(name))
        elif path.exists():
            self._add_path(path)
        elif directory and hub_datasets.has_declared_configs(Path(directory)):
            self._add_declared_files(Path(directory), config_name)
        elif (hub_name := _parse_hub_name(name)) is None:
            raise FileNotFoundError(f"There is no file or directory {name}.")
        elif hub_name.path:
            self._add_path(hub_datasets.download_hub_path(hub_name))
        else:
            self._add_object(hub_datasets.load_hub_dataset(hub_name))

    def _download_url(self, url: str) -> Path:
        directory = tempfile.mkdtemp(prefix="hhrrs-")
        weakref.finalize(self, shutil.rmtree, directory, ignore_errors=True)
        name = PurePosixPath(unquote(urlsplit(url).path)).name or "download"
        path = Path(directory, f"feed.{name}" if name in ("json", "xml") else name)  # as the App Store's addresses end
        try:
            with urlopen(url, timeout=_DOWNLOAD_TIMEOUT_SECONDS) as response, path.open("wb") as file:
                shutil.copyfileobj(response, file)
                if response.length:
                    raise OSError("the response is truncated")
        except (OSError, HTTPException) as error:
            raise OSError(f"Could not download {url.partition('?')[0]}: {error}") from None
        return path

    def _add_path(self, path: Path) -> None:
        if path.is_file() and path.suffix.lower() != ".zip":
            self._add_file(path.name, None, path)
        elif hub_datasets.is_saved_dataset(path):
            self.local_files += path.rglob("*")
            self._add_object(hub_datasets.load_saved_dataset(path))
        elif hub_datasets.has_declared_configs(path):
            self._add_declared_files(path, None)
        else:
            self._add_directory(path)

    def _add_directory(self, path: Path) -> None:
        files = dict(_walk_files(path, ""))
        formats = {name: get_format(name) for name in files}
        # Beside files of the other formats, an XML file is usually metadata, and a text file is in any case.
        readable_formats = (READERS.keys() - {".txt", ".xml"}) & set(formats.values()) or {".xml"}
        splits = {name: _parse_split(name) for name in files if formats[name] in readable_formats}
        if not splits:
            raise UserInputError(f"{path.name} has no file of reviews ({', '.join(READERS)}).")
        # Without a training split or a second split, a name such as "test" is not that of a split.
        if "train" not in splits.values() and len(set(splits.values()) - {None}) < 2:
            splits = dict.fromkeys(splits)
        for name, split in _drop_unassigned(splits).items():
            self._add_file(name, split, files.pop(name))
        self.ignored_files += files

    def _add_declared_files(self, directory: Path, config_name: str | None) -> None:
        files = hub_datasets.list_declared_files(directory, config_name)
        for split_name, split in self._select_splits(files).items():
            for path in files[split_name]:
                self._add_file(os.path.relpath(path, directory.resolve()), split, path)

    def _add_file(self, name: str, split: str | None, file: File) -> None:
        self.parts.append(Part(name, split, partial(_read_file, name, file, self._options), file))
        self.local_files.append(file if isinstance(file, Path) else Path(str(file.root.filename)))

    def _add_object(self, data: object) -> None:
        if isinstance(data, Mapping):
            splits = self._select_splits(data)
            self.parts += [Part(str(name), split, _create_row_reader(data[name])) for name, split in splits.items()]
        else:
            self.parts.append(Part("the reviews", None, _create_row_reader(data)))

    def _select_splits(self, names: Iterable[str]) -> dict[str, str | None]:
        splits = {name: _parse_split(name) for name in names}
        selected = _drop_unassigned(splits)
        self.ignored_files += [f"the split {name}" for name in splits if name not in selected]
        return selected


def read_prepared_settings(path: Path) -> PreparedSettings:
    try:
        metadata = pq.read_schema(path).metadata or {}
    except pa.ArrowInvalid:
        return {}
    settings: PreparedSettings = json.loads(metadata.get(PREPARED_METADATA_KEY, "{}"))
    return settings


def _parse_hub_name(name: str) -> hub_datasets.HubName | None:
    """Without the prefix, a name that could be a misspelt local path is not sent to the Hub."""
    hub_name = hub_datasets.parse_hub_name(name)
    if hub_name is None or name.startswith(hub_datasets.HUB_PREFIX):
        return hub_name
    is_file_name = get_format(name) in (*READERS, ".zip")
    return None if hub_name.path or is_file_name or Path(hub_name.repo_id).parent.exists() else hub_name


def _parse_split(name: str) -> str | None:
    """The split that `name` mentions last. Of the Hive partitions in it, only `split=...` counts."""
    name = _PARTITION_DIRECTORY.sub(lambda match: match[0] if match[1] == "split" else "", str(name).lower())
    matches = list(_SPLIT_NAME.finditer(name))
    return SPLITS[(matches[-1].lastindex or 1) - 1] if matches else None


def _drop_unassigned(splits: Mapping[str, str | None]) -> dict[str, str | None]:
    """If any name has a split, only the names that have one."""
    return {name: split for name, split in splits.items() if split} or dict(splits)


def _walk_files(file: File, name: str) -> Iterator[tuple[str, File]]:
    """Each file in a directory or an archive, with its relative path."""
    if isinstance(file, Path) and file.suffix.lower() == ".zip" and file.is_file():
        if not zipfile.is_zipfile(file):
            raise UserInputError(f"{file.name}: the archive is truncated or corrupt.")
        file = zipfile.Path(file)
    if not file.is_dir():
        yield name, file
        return
    children: Iterable[File] = file.iterdir()
    for child in sorted(children, key=lambda child: child.name):
        if not child.name.startswith((".", "__MACOSX", "~$")):
            yield from _walk_files(child, f"{name}/{child.name}".lstrip("/"))


def _read_file(name: str, file: File, options: ReadOptions) -> Rows:
    """The rows of `file`, with a column for each Hive partition in its relative path `name`."""
    rows = read_rows(file, options)
    if not (keys := _PARTITION_DIRECTORY.findall(name)):
        return rows
    import pyarrow.dataset as ds  # slow to import

    # The type is not inferred, so that ids keep their leading zeros.
    partitioning = ds.HivePartitioning(pa.schema((key, pa.string()) for key in keys))
    partition_values = dict.fromkeys(keys) | ds.get_partition_keys(partitioning.parse(name))
    return ((location, {**partition_values, **row}) for location, row in rows)


def _create_row_reader(data: Any) -> Callable[[], Rows]:
    """`data` is recognised by its module, so that no library is imported to test for its type."""
    library = type(data).__module__.partition(".")[0]
    if library == "pandas":
        data = data.reset_index([name for name in data.index.names if name is not None and name not in data.columns])
        data = data.astype(object).where(data.notna(), None).to_dict("records")
    elif library in ("pyarrow", "polars"):
        table = pa.table(data)
        return lambda: read_arrow_rows(table.to_batches(ARROW_BATCH_SIZE), table.schema)
    elif library == "datasets":
        dataset = data.with_format(None)
        class_names = read_class_names(dataset.features.arrow_schema) if dataset.features else {}
        return lambda: number_rows(decode_class_labels(_transpose_batches(dataset.iter(ARROW_BATCH_SIZE)), class_names))
    elif isinstance(data, Iterator):
        data = list(data)
    elif not isinstance(data, Iterable) and not hasattr(data, "__getitem__"):
        raise UserInputError(f"Reviews cannot be read from a {type(data).__name__}.")
    return lambda: number_rows({"text": row} if isinstance(row, str) else row for row in data)


def _transpose_batches(batches: Iterable[Mapping[str, list[object]]]) -> Iterator[Row]:
    for batch in batches:
        for values in zip(*batch.values(), strict=True):
            yield dict(zip(batch, values, strict=True))
