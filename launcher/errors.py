"""The errors that users see as a message, without a traceback."""

from .redaction import redact


class MylaunchError(Exception):
    """Something went wrong, and the message names the cause and the fix."""

    exit_status = 1


class Refusal(MylaunchError, ValueError):
    """A command, config or call that we will not run. It is never retried.

    The libraries raise a ValueError for what they will not run, and scripts catch that.
    """

    exit_status = 2

    def __init__(self, *problems: str) -> None:
        self.problems = tuple(map(redact, problems))
        super().__init__("\n".join(self.problems))
