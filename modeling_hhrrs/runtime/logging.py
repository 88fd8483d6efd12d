"""Messages for the user. They go to stderr, so that stdout holds results only."""

import sys


def log_message(message: object) -> None:
    print(message, file=sys.stderr, flush=True)
