"""What the command line does for the front process, for launchers that we start elsewhere."""

import functools
import signal
import socket
from collections.abc import Callable

from ..console import say
from ..errors import MylaunchError


def entry_point(main: Callable[[], int]) -> Callable[[], int]:
    @functools.wraps(main)
    def reporting() -> int:
        try:
            return main()
        except MylaunchError as error:
            say(f"on {socket.gethostname()}: {error}")
            return error.exit_status
        except KeyboardInterrupt:
            return 128 + signal.SIGINT

    return reporting


def exit_status(returncode: int) -> int:
    return 128 - returncode if returncode < 0 else returncode
