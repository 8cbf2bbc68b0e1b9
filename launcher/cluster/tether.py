"""What ties a launcher on another node to the one that started it: the remote side's stdin.

Neither ssh nor srun passes all signals on, and ending ssh does not end its command. So the job
(which keeps it out of files and command lines), stop signals and a heartbeat travel as lines of
JSON, and the remote launcher ends when they stop coming.
"""

import contextlib
import itertools
import json
import os
import queue
import select
import signal
import threading
from collections.abc import Callable, Iterator
from typing import IO, Any

from .agent.signals import signals_to_handle

HEARTBEAT_SECONDS = 2
SILENCE_SECONDS = 30


class Sender:
    """The starting side. `send` never blocks, so a signal handler may call it."""

    def __init__(self, pipe: IO[bytes]) -> None:
        self._lines: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        threading.Thread(target=self._write, args=(pipe,), daemon=True).start()

    def send(self, **message: Any) -> None:
        self._lines.put(json.dumps(message).encode())

    def close(self) -> None:
        self._lines.put(None)

    def _write(self, pipe: IO[bytes]) -> None:
        with contextlib.suppress(OSError), pipe:
            while True:
                try:
                    line = self._lines.get(timeout=HEARTBEAT_SECONDS)
                except queue.Empty:
                    line = b""
                if line is None:
                    return
                pipe.write(line + b"\n")
                pipe.flush()


@contextlib.contextmanager
def on_signals(handle: Callable[[int], None]) -> Iterator[None]:
    numbers = signals_to_handle()
    before = {number: signal.signal(number, lambda n, _: handle(n)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


class Receiver:
    """The remote side. It takes stdin over, and raises the signals that arrive in this process."""

    def __init__(self, patience: int | None = SILENCE_SECONDS) -> None:
        self._patience = patience
        self._messages: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self._source = os.dup(0)
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        threading.Thread(target=self._listen, daemon=True).start()

    def receive(self) -> dict[str, Any]:
        return self._messages.get()

    def _listen(self) -> None:
        pending = b""
        while chunk := self._read():
            *lines, pending = (pending + chunk).split(b"\n")
            for message in map(json.loads, filter(None, lines)):
                if "signal" in message:
                    os.kill(os.getpid(), message["signal"])
                else:
                    self._messages.put(message)
        # Nobody is watching any more. The agent ends the ranks of a launcher that was killed.
        os.kill(os.getpid(), signal.SIGKILL)

    def _read(self) -> bytes:
        # Counted a second at a time, so that a suspended machine does not find its time used up.
        with contextlib.suppress(OSError):
            for _ in range(self._patience) if self._patience else itertools.count():
                if select.select([self._source], [], [], 1)[0]:
                    return os.read(self._source, 1 << 16)
        return b""
