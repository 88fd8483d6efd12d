"""The predictions of an unfinished `hhrrs summarize --output`, from which the same command resumes."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

from filelock import FileLock, Timeout

from ..reviews import Prediction, UserInputError


class PredictionJournal:
    """A JSON Lines file: the job's fingerprint, and then one prediction for each row so far.

    Args:
        stream: The file, open for reading and appending.
        job_identity: All that the predictions depend on. The journal of any other job is emptied.
    """

    def __init__(self, stream: IO[bytes], job_identity: object) -> None:
        self._stream = stream
        self.prediction_count = 0
        header = hashlib.sha256(repr(job_identity).encode()).hexdigest().encode() + b"\n"
        stream.seek(0)
        if stream.readline() != header:
            stream.truncate(0)
            stream.write(header)
            return
        valid_size = len(header)
        for line in stream:
            if not _is_complete_line(line):
                break
            valid_size += len(line)
            self.prediction_count += 1
        stream.truncate(valid_size)

    def append_predictions(self, predictions: Iterable[Prediction]) -> None:
        for prediction in predictions:
            self._stream.write(json.dumps(prediction).encode() + b"\n")
            self._stream.flush()

    def read_predictions(self) -> Iterator[Prediction]:
        self._stream.seek(0)
        self._stream.readline()
        return map(json.loads, self._stream)


def _is_complete_line(line: bytes) -> bool:
    """A crash can leave part of a line, and a power failure a block of zeros."""
    return line.endswith(b"}\n") and b"\0" not in line


@contextmanager
def open_journal(output: Path, job_identity: object) -> Iterator[PredictionJournal]:
    """Opens the journal of `output`, a hidden file beside it, and deletes it once the block has succeeded."""
    output.parent.mkdir(parents=True, exist_ok=True)
    path = output.with_name(f".{output.name}.partial")
    lock_path = Path(f"{path}.lock")
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(lock_path, blocking=False))
        except Timeout:
            raise UserInputError(f"Another command is writing {output}. Choose another --output.") from None
        stack.callback(lock_path.unlink, missing_ok=True)
        with open(path, "a+b", opener=lambda name, flags: os.open(name, flags, 0o600)) as stream:
            yield PredictionJournal(stream, job_identity)
        path.unlink()
