"""How one launcher process steers another: lines of JSON through a pipe or a socket.

The job, stop signals and a heartbeat travel this way from the front process to its agent, and over
ssh or srun to a launcher on another node. It keeps the job out of files and command lines. Neither
ssh nor srun passes all signals on, and ending ssh does not end its command, so the far side ends
when the lines stop coming.
"""

import contextlib
import json
import os
import queue
import select
import signal
import threading
from collections.abc import Callable, Iterator
from typing import IO, Any

HEARTBEAT_SECONDS = 2
SILENCE_SECONDS = 30
POLL_SECONDS = 0.5


def as_line(message: dict[str, Any]) -> bytes:
    return json.dumps(message, default=str).encode() + b"\n"


def read_messages(
    descriptor: int, give_up: Callable[[float], bool] = lambda _: False
) -> Iterator[dict[str, Any]]:
    """Until the other end closes, or `give_up` says so. It is given the seconds of silence."""
    pending, silence = b"", 0.0
    with contextlib.suppress(OSError):
        while not give_up(silence):
            # Silence is counted a poll at a time, so that time in suspension does not count.
            if not select.select([descriptor], [], [], POLL_SECONDS)[0]:
                silence += POLL_SECONDS
                continue
            if not (chunk := os.read(descriptor, 1 << 16)):
                return
            *lines, pending = (pending + chunk).split(b"\n")
            silence = 0.0
            yield from map(json.loads, filter(None, lines))


class Sender:
    """The steering side. `send` never blocks, so a signal handler may call it."""

    def __init__(self, pipe: IO[bytes]) -> None:
        self._lines: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        threading.Thread(target=self._write, args=(pipe,), daemon=True).start()

    def send(self, **message: Any) -> None:
        self._lines.put(as_line(message))

    def close(self) -> None:
        self._lines.put(None)

    def _write(self, pipe: IO[bytes]) -> None:
        with contextlib.suppress(OSError), pipe:
            while True:
                try:
                    line = self._lines.get(timeout=HEARTBEAT_SECONDS)
                except queue.Empty:
                    line = b"\n"
                if line is None:
                    return
                pipe.write(line)
                pipe.flush()


class Receiver:
    """A launcher on another node. It takes stdin over, and raises the signals that arrive."""

    def __init__(self, patience: float = SILENCE_SECONDS) -> None:
        self._patience = patience
        self._messages: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self._source = os.dup(0)
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        threading.Thread(target=self._listen, daemon=True).start()

    def receive(self) -> dict[str, Any]:
        return self._messages.get()

    def _listen(self) -> None:
        for message in read_messages(self._source, lambda silence: silence >= self._patience):
            if "signal" in message:
                os.kill(os.getpid(), message["signal"])
            else:
                self._messages.put(message)
        # Nobody is watching any more. The agent ends the ranks of a launcher that was killed.
        os.kill(os.getpid(), signal.SIGKILL)
