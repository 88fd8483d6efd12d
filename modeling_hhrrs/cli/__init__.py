"""The `hhrrs` command. Each subcommand is a module with a `run(argv)`, imported only when it is called."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from ..reviews import UserInputError
from ..runtime.signals import exit_on_termination

COMMANDS = {
    "prepare": "clean and split reviews, and report on them",
    "train": "train a model, or fine-tune one",
    "summarize": "write a summary and a rating for each review",
    "report": "report what customers praise and complain of in each product",
    "evaluate": "score a model on held-out reviews",
    "compare": "compare runs on the same reviews, with intervals and paired tests",
    "study": "train and score many recipes, seeds and settings, and tabulate them",
    "serve": "serve an HTTP API",
    "app": "serve a page and an HTTP API",
    "push": "upload a model to the Hugging Face Hub",
    "export": "write a model that reads no history as a stock BART checkpoint",
    "demo": "train the starter model on model-written reviews, and show what it writes",
}
_TRAINING_COMMANDS = ("train", "study", "demo")
# torch raises a plain RuntimeError for a failed allocation on the CPU, so the message is all there is to test.
_OUT_OF_MEMORY_MESSAGES = ("out of memory", "can't allocate memory", "not enough memory")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status. A user's mistake gives one line on stderr, and a bug a traceback."""
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="hhrrs", description="Personalised review summarisation.")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, description in COMMANDS.items():
        subparsers.add_parser(name, help=description)
    command = parser.parse_args(argv[:1]).command

    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages for large tensors; torch reads it on import
    if command in _TRAINING_COMMANDS and "OMP_WAIT_POLICY" not in os.environ:
        # An idle OpenMP thread spins for milliseconds, which on a busy machine deprives the working thread of its
        # core. A shorter spin costs a training step nothing, but would slow prediction of one review at a time.
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    try:
        with exit_on_termination():
            import_module(f".{command}", __name__).run(argv[1:])
    except BrokenPipeError:  # the consumer of stdout, such as `head`, has closed it
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        message = _format_user_error(error, command)
        if message is None or os.environ.get("HHRRS_DEBUG"):
            raise
        print(f"hhrrs {command}: {message}", file=sys.stderr)
        return 1
    return 0


def _format_user_error(error: Exception, command: str) -> str | None:
    """Formats an `error` of `command` that the user can correct. Returns None for a bug."""
    if isinstance(error, UserInputError | OSError):
        return str(error)
    if not _is_out_of_memory(error):
        return None
    message = f"Out of memory ({' '.join(str(error).split()) or type(error).__name__})."
    if command in _TRAINING_COMMANDS:
        return f"{message} Reduce --per_device_train_batch_size, and raise --gradient_accumulation_steps to match."
    if command in ("summarize", "evaluate", "serve", "app"):
        return f"{message} Reduce --batch_size or --num_beams."
    return message


def _is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, RuntimeError):
        return any(message in str(error) for message in _OUT_OF_MEMORY_MESSAGES)
    return isinstance(error, MemoryError)
