"""Lets `finally` blocks and context managers run when the process is terminated."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NoReturn

_SIGNALS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]  # Windows has no SIGHUP


@contextmanager
def exit_on_termination() -> Iterator[None]:
    """On SIGTERM or SIGHUP, unwinds the block, which deletes temporary files, and then lets the signal end the process.

    A signal that already has a handler, or is ignored, is left alone. So of nested blocks the outermost one applies.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()  # no other thread may set a handler
    unhandled = [number for number in _SIGNALS if is_main_thread and signal.getsignal(number) == signal.SIG_DFL]
    received: list[int] = []

    def raise_system_exit(number: int, frame: FrameType | None) -> NoReturn:
        received.append(number)
        signal.signal(number, signal.SIG_DFL)  # a second signal ends the process at once
        raise SystemExit(128 + number)

    for number in unhandled:
        signal.signal(number, raise_system_exit)
    try:
        yield
    finally:
        for number in unhandled:
            signal.signal(number, signal.SIG_DFL)
        if received:  # a normal exit would wait for non-daemon threads
            signal.raise_signal(received[0])
