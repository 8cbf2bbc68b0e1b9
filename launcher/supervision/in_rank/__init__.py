"""A rank's side of fault handling.

The rank reports what it is doing and how it ended; the agent decides, and prints the one cause.
Nothing here is on the path of a training step: a separate thread samples the rank.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from ...console import say
from ...errors import MylaunchError
from ...runtime import ranks
from .endings import describe, run_exception_hook
from .reporter import Reporter
from .sampler import busy

__all__ = ["busy", "script_ended", "supervised"]

_reporter: Reporter | None = None


def script_ended() -> None:
    """The script has ended well, though the process may stay on for the sake of other ranks."""
    if _reporter:
        leaving = sys.exception()
        ending = describe(leaving if isinstance(leaving, SystemExit) else None)
        _reporter.send(replace(ending, lingers=True))


@contextmanager
def supervised() -> Iterator[bool]:
    """Wraps everything that a rank does. Yields whether an agent of ours is watching."""
    global _reporter
    reporter = _reporter = Reporter.connect()
    ranks.report_failure = lambda error: reporter is not None and reporter.send(describe(error))
    try:
        yield reporter is not None
    except BaseException as error:
        ending = describe(error)
        if reporter and reporter.send(ending):
            if isinstance(error, SystemExit):
                raise
            if ending.kind == "exception" and (printed := run_exception_hook(error)):
                reporter.send(replace(ending, traceback=printed))
        elif isinstance(error, MylaunchError):
            say(str(error))
        else:
            # Under another launcher, or in a child that the script forked: fail as Python does.
            raise
        sys.exit(ending.status)
    if reporter:
        reporter.send(describe(None))
