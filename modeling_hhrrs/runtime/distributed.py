"""Initialises a command's process, and distributes work over several."""

import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import pyarrow as pa
import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from transformers.utils import logging as transformers_logging

from ..data.preparation import PreparedData
from ..reviews import UserInputError
from .logging import log_message

InputT = TypeVar("InputT")
OutputT = TypeVar("OutputT")


@contextmanager
def redirect_stdout_to_stderr() -> Iterator[None]:
    """Reserves stdout for results, whatever the libraries print from Python or from C."""
    sys.stdout.flush()
    original_descriptor, original_stream = os.dup(1), sys.stdout
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    try:
        yield
    finally:
        sys.stdout = original_stream
        os.dup2(original_descriptor, 1)
        os.close(original_descriptor)


def initialize_processes() -> PartialState:
    """Joins the process group, if torchrun or accelerate started several processes."""
    transformers_logging.disable_progress_bar()
    with redirect_stdout_to_stderr():
        return PartialState(cpu=not torch.accelerator.is_available())


def log_on_main_process(message: object) -> None:
    if initialize_processes().is_main_process:
        log_message(message)


def prepare_once(prepare: Callable[[], PreparedData]) -> PreparedData:
    """Calls `prepare` in one process on each machine. All of that machine's processes memory-map the result."""
    state = PartialState()
    if state.num_processes == 1:
        return prepare()
    with tempfile.TemporaryDirectory(prefix="hhrrs-") as directory:
        result: tuple[str, PreparedData] | UserInputError | None = None
        if state.is_local_main_process:
            try:
                result = (directory, _offload_splits(prepare(), Path(directory)))
            except (UserInputError, OSError) as error:  # raised in every process, or the others would block
                result = UserInputError(str(error))
        results = gather_object([result])
        for gathered in results:
            if isinstance(gathered, UserInputError):
                raise gathered
        prepared: PreparedData
        source, prepared = results[state.process_index - state.local_process_index]
        splits = {name: pa.ipc.open_file(pa.memory_map(f"{source}/{name}")).read_all() for name in prepared.splits}
        state.wait_for_everyone()
    return replace(prepared, splits=splits)


def _offload_splits(prepared: PreparedData, directory: Path) -> PreparedData:
    """Writes each split as an Arrow file, and returns `prepared` with empty tables."""
    for name, table in prepared.splits.items():
        with pa.ipc.new_file(str(directory / name), table.schema) as writer:
            writer.write_table(table)
    return replace(prepared, splits={name: table.schema.empty_table() for name, table in prepared.splits.items()})


def map_across_processes(function: Callable[[list[InputT]], list[OutputT]], items: list[InputT]) -> list[OutputT]:
    """`function(items)` in every process, with each item computed by exactly one of them."""
    with PartialState().split_between_processes(items) as shard:
        return list(gather_object(function(shard)))
