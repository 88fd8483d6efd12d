"""Prevents a command's output from replacing one of its inputs."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from ..reviews import UserInputError
from .formats import read_rows
from .read_options import ReadOptions
from .sources import Source


def check_data_not_overwritten(outputs: Iterable[Path], data: Sequence[str | None]) -> None:
    """Refuses an output that is one of the files that are read for `data`, under any name or link."""
    for output in outputs:
        if output.exists():
            for path in _find_local_paths(data):
                _check_not_among(output, Source(path, ReadOptions()).local_files)


def check_predictions_path(output: Path, data: Sequence[str | None], model: str) -> None:
    """Also refuses to replace the model or any other file in an input directory, except for earlier predictions."""
    if not output.exists():
        return
    check_data_not_overwritten([output], data)
    inputs = _find_local_paths([*data, model])
    _check_not_among(output, inputs)
    if not _holds_predictions(output):
        _check_not_among(output, (file for path in inputs if path.is_dir() for file in path.rglob("*")))


def _check_not_among(output: Path, inputs: Iterable[Path]) -> None:
    if any(path.exists() and output.samefile(path) for path in inputs):
        raise UserInputError(
            f"{output} is an input, or part of one, and the output would replace it. Choose another path."
        )


def _find_local_paths(names: Iterable[str | None]) -> list[Path]:
    paths = (Path(name).expanduser() for name in names if name and "://" not in name)
    return [path for path in paths if path.exists()]


def _holds_predictions(path: Path) -> bool:
    try:
        _, first_row = next(read_rows(path, ReadOptions()))
    except (UserInputError, StopIteration):
        return False
    return "predicted_summary" in first_row
