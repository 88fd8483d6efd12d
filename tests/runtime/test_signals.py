import signal
import subprocess
import sys

import pytest

from modeling_hhrrs.runtime.signals import exit_on_termination

TERMINATED_IN_NESTED_BLOCKS = """
import signal, sys, threading
from modeling_hhrrs.runtime.signals import exit_on_termination

signal.signal(int(sys.argv[1]), signal.SIG_DFL)  # nohup would ignore SIGHUP
threading.Thread(target=threading.Event().wait).start()  # never ends
with exit_on_termination():
    try:
        with exit_on_termination():
            signal.raise_signal(int(sys.argv[1]))
    finally:
        print("unwound", flush=True)
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_the_outermost_block_unwinds_and_then_the_signal_ends_the_process(number):
    command = [sys.executable, "-c", TERMINATED_IN_NESTED_BLOCKS, str(number.value)]
    process = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (process.stdout, process.returncode) == ("unwound\n", -number)


def test_an_application_handler_stays_in_place():
    received = []
    previous_handler = signal.signal(signal.SIGTERM, lambda number, frame: received.append(number))
    try:
        with exit_on_termination():
            signal.raise_signal(signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    assert received == [signal.SIGTERM]
