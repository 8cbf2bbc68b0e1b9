"""The launcher's own messages. They go to stderr, so that stdout stays the script's."""

import contextlib
import sys

from .redaction import redact

_held: list[str] | None = None


def say(message: str) -> None:
    if _held is not None:
        _held.append(message)
        return
    message = redact(message)
    # A closed or full stderr must not take the job down.
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stderr.write("".join(f"mylaunch: {line}\n" for line in message.splitlines()))
        sys.stderr.flush()


def warn(message: str) -> None:
    say(f"warning: {message}")


def hold() -> None:
    """Keep messages back from now on, so that a job's first line can say what it runs on."""
    global _held
    _held = _held or []


def take_held() -> list[str]:
    """Stop keeping messages back. Whoever takes them has to say them."""
    global _held
    held, _held = _held or [], None
    return held


def release() -> None:
    for message in take_held():
        say(message)
