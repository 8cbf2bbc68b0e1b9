"""A rank's output goes whole to its log, and line by line to the console."""

import contextlib
import fcntl
import io
import os
import select
import termios
import threading
import tty
from pathlib import Path

from ..config.schema import Launch
from ..console import warn
from ..runs.directory import warn_unwritable

CHUNK = 1 << 16
# A line beyond this goes out in pieces, which bounds our memory.
LONGEST_LINE = 1 << 22
TAIL = 4096
# On a terminal, a line that stays unfinished this long is a prompt.
PROMPT_AFTER = 0.3


class Screen:
    """One of our own output streams. It keeps different writers off each other's lines."""

    def __init__(self, descriptor: int, name: str) -> None:
        self.descriptor = descriptor
        self.is_terminal = os.isatty(descriptor)
        self._name = name
        self._lock = threading.RLock()
        self._unfinished_by: object = None
        self._broken = False

    def write(self, writer: object, data: bytes, prefix: bytes = b"") -> None:
        with self._lock:
            if self._broken or not data:
                return
            if prefix:
                start = b"" if self._unfinished_by is writer else prefix
                data = start + data[:-1].replace(b"\n", b"\n" + prefix) + data[-1:]
            if self._unfinished_by not in (None, writer):
                data = b"\n" + data
            self._unfinished_by = None if data.endswith(b"\n") else writer
            try:
                _write_all(self.descriptor, data)
                return
            except OSError as error:
                self._broken, reason = True, error.strerror
        warn(f"cannot write to {self._name}: {reason}. The job goes on; its output is in the logs.")


class Messages(io.TextIOBase):
    """Stands in for sys.stderr, so that our messages start on a line of their own."""

    def __init__(self, screen: Screen) -> None:
        self._screen = screen

    def write(self, text: str) -> int:
        self._screen.write(self, text.encode(errors="backslashreplace"))
        return len(text)


class Log:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor: int | None = None
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        except OSError as error:
            warn_unwritable(path, error)

    @property
    def exists(self) -> bool:
        return self._descriptor is not None

    def write(self, data: bytes) -> None:
        # A later write is tried again: someone may have made room by then.
        if self._descriptor is not None:
            try:
                _write_all(self._descriptor, data)
            except OSError as error:
                warn_unwritable(self.path, error)

    def close(self) -> None:
        if self._descriptor is not None:
            with contextlib.suppress(OSError):
                os.close(self._descriptor)


class Stream:
    """A rank's stdout or stderr. It is a terminal if ours is, so that progress bars draw.

    Only the stream that `draws` shows a line while it is being redrawn; several would flicker.
    """

    def __init__(self, screen: Screen, log: Path, draws: bool, prefix: str | None = "") -> None:
        """With no `prefix`, the stream goes only to its log."""
        self._is_shown = prefix is not None
        self.log = Log(log)
        self.tail = b""
        self._screen, self._draws, self._prefix = screen, draws, os.fsencode(prefix or "")
        self._held = bytearray()
        self._closing = os.eventfd(0)
        if screen.is_terminal:
            self._read_end, self.write_end = os.openpty()
            tty.setraw(self.write_end)
            self._copy_size()
        else:
            self._read_end, self.write_end = os.pipe()
        self._thread = threading.Thread(target=self._pump, daemon=True)
        self._thread.start()

    def drain(self) -> None:
        """Call when the writers have ended."""
        os.eventfd_write(self._closing, 1)
        self._thread.join()
        for descriptor in (self._read_end, self.write_end, self._closing):
            os.close(descriptor)

    def _pump(self) -> None:
        # Not select(), which stops at descriptor 1023.
        poller = select.poll()
        poller.register(self._read_end, select.POLLIN)
        poller.register(self._closing, select.POLLIN)
        while True:
            ready = dict(poller.poll(PROMPT_AFTER * 1000 if self._screen.is_terminal else None))
            if self._read_end in ready:
                data = os.read(self._read_end, CHUNK)
                self.log.write(data)
                self.tail = (self.tail + data[-TAIL:])[-TAIL:]
                if self._is_shown:
                    self._show(data)
            elif ready:
                self._release()
                return
            else:
                self._copy_size()
                if b"\r" not in self._held:
                    self._release()

    def _show(self, data: bytes) -> None:
        lines, newline, rest = data.rpartition(b"\n")
        if newline:
            self._held += lines + newline
            self._release()
        self._held += rest
        if (self._draws and b"\r" in rest) or len(self._held) > LONGEST_LINE:
            self._release()

    def _release(self) -> None:
        data, self._held = bytes(self._held), bytearray()
        # Stdout may be data for another program, and is changed only for a terminal.
        if b"\r" in data and not self._draws and (self._prefix or self._screen.is_terminal):
            data = b"\n".join(_last_drawn(line) for line in data.split(b"\n"))
        self._screen.write(self, data, self._prefix)

    def _copy_size(self) -> None:
        with contextlib.suppress(OSError):
            size = fcntl.ioctl(self._screen.descriptor, termios.TIOCGWINSZ, bytes(8))
            fcntl.ioctl(self._read_end, termios.TIOCSWINSZ, size)


def console_prefixes(launch: Launch, local_rank: int, rank: int) -> tuple[str | None, ...]:
    """For stdout and stderr: what their lines start with, or None if they are not shown."""

    def streams(text: str) -> int:
        by_rank = {int(n): s for n, _, s in (p.partition(":") for p in text.split(",")) if s}
        return int(by_rank.get(local_rank, 0) if by_rank else text)

    def prefix(stream: int) -> str | None:
        if launch.shown_ranks and local_rank not in map(int, launch.shown_ranks.split(",")):
            return None
        if streams(launch.tee) & stream:
            return f"[{launch.role}{local_rank}]:"
        if streams(launch.redirects) & stream:
            return None
        return f"[rank {rank}] " if stream == 2 and local_rank else ""

    return prefix(1), prefix(2)


def last_lines(tail: bytes, count: int) -> str:
    lines = [_last_drawn(line).decode(errors="replace") for line in tail.split(b"\n")]
    return "\n".join([line[:300] for line in lines if line.strip()][-count:])


def _last_drawn(line: bytes) -> bytes:
    return line.rstrip(b"\r").rpartition(b"\r")[2]


def _write_all(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:
            select.select([], [descriptor], [])
