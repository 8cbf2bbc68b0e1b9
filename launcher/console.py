"""The launcher's own messages. They go to stderr, so that stdout stays the script's."""

import contextlib
import sys

from .redaction import redact


def say(message: str) -> None:
    message = redact(message)
    # A closed or full stderr must not take the job down.
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stderr.write("".join(f"mylaunch: {line}\n" for line in message.splitlines()))
        sys.stderr.flush()


def warn(message: str) -> None:
    say(f"warning: {message}")
