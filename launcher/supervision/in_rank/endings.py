"""What ended the script, as a report for the agent."""

import contextlib
import io
import signal
import sys
import time
import traceback

from ...errors import MylaunchError, Refusal
from ..reports import Ending
from ..stacks import Frame, location

MESSAGE_LINES = 8
LINE_LENGTH = 500


def describe(error: BaseException | None) -> Ending:
    now = time.time()
    if error is None:
        return Ending("finished", 0, now)
    stack = _stack(error)
    if isinstance(error, MylaunchError):
        kind = "refusal" if isinstance(error, Refusal) else "error"
        stack = [frame for frame in stack if frame.is_users][-1:]
        return Ending(kind, error.exit_status, now, stack, str(error), f"{error}\n")
    if isinstance(error, SystemExit):
        if not isinstance(error.code, int | None):
            return Ending("exit", 1, now, stack, _shorten(str(error.code)))
        status = (error.code or 0) % 256
        if status and stack and stack[-1].file.endswith("/argparse.py"):
            return Ending("usage", status, now)
        return Ending("exit", status, now, stack)
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        stack.append(Frame(error.filename, error.lineno, "<module>"))
    message = _message(error)
    earlier = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    if earlier:
        place = location(_stack(earlier))
        message += f"\nafter {_message(earlier).splitlines()[0]}" + (f" ({place})" if place else "")
    status = 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    return Ending(
        "exception", status, now, stack, message, "".join(traceback.format_exception(error))
    )


def run_exception_hook(error: BaseException) -> str:
    """Call sys.excepthook, as Python would, and return what it prints, which is for the log.

    Experiment trackers and error reporters learn of a crash that way.
    """
    with contextlib.redirect_stderr(io.StringIO()) as printed, contextlib.suppress(Exception):
        sys.excepthook(type(error), error, error.__traceback__)
    return printed.getvalue()


def _stack(error: BaseException) -> list[Frame]:
    return [
        Frame(frame.f_code.co_filename, line or 0, frame.f_code.co_name)
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]


def _message(error: BaseException) -> str:
    parts = traceback.format_exception_only(error)
    # A SyntaxError starts with indented lines that repeat its place.
    return _shorten("".join(part for part in parts if not part.startswith("  ")) or parts[-1])


def _shorten(text: str) -> str:
    """Keep both ends: an error from a DataLoader worker or a compiler has its point last."""
    lines = [line[:LINE_LENGTH] for line in text.splitlines() if line.strip()]
    half = MESSAGE_LINES // 2
    if len(lines) > MESSAGE_LINES + 1:
        lines[half:-half] = [f"({len(lines) - MESSAGE_LINES} more lines in the log)"]
    return "\n".join(lines)
