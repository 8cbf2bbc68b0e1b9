"""One rank as its agent sees it: the process, its output, and what it reports."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import psutil

from ..codec import decode, encode
from ..redaction import redact
from ..runtime import running_time
from . import activity, stacks
from .diagnosis import RankEnd
from .output import Screen, Stream, last_lines
from .rank_variables import RANK_COMMAND
from .reports import DUMP_SIGNAL, VARIABLE, Channel, Ending, Sample
from .stacks import Frame

# A rank that has sent nothing for this many intervals holds the GIL or is suspended.
SILENT_AFTER = 4


class Rank:
    process: subprocess.Popen[bytes]

    def __init__(
        self,
        number: int,
        folder: Path,
        screens: tuple[Screen, Screen],
        prefixes: tuple[str | None, ...],
        first: bool,
        timeout: float,
    ) -> None:
        self.number = number
        self.stdout = Stream(screens[0], folder / "stdout.log", first, prefixes[0])
        self.stderr = Stream(screens[1], folder / "stderr.log", first, prefixes[1])
        self.sample = Sample()
        self.ending: Ending | None = None
        self._timeout, self._interval = timeout, min(max(timeout / 10, 0.1), 1)
        self._counters: activity.Counters | None = None
        self._worked = False
        self._reports, self._dumps, self._lifeline = os.pipe(), os.pipe(), os.pipe()
        self._unparsed = self._dump = b""
        self._heard = self._got_on = running_time.now()
        self._exited_at: float | None = None
        self._halted_as: RankEnd | None = None
        self._oom_kills = _oom_kills()
        os.set_blocking(self._reports[0], False)
        os.set_blocking(self._dumps[0], False)

    def start(self, environment: dict[str, str], temp_dir: str | None) -> None:
        ends = self._reports[1], self._dumps[1], self._lifeline[0]
        channel = encode(Channel(*ends, self._interval, self._timeout, temp_dir)).decode()
        # In a session of its own, so that Ctrl-C reaches it only through us.
        self.process = subprocess.Popen(
            RANK_COMMAND,
            env=environment | {VARIABLE: channel},
            stdout=self.stdout.write_end,
            stderr=self.stderr.write_end,
            pass_fds=ends,
            start_new_session=True,
        )

    @property
    def alive(self) -> bool:
        return self._exited_at is None

    @property
    def silent(self) -> bool:
        return running_time.now() > self._heard + SILENT_AFTER * self._interval

    @property
    def frozen(self) -> bool:
        with contextlib.suppress(psutil.Error):
            status = psutil.Process(self.process.pid).status()
            return status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        return False

    @property
    def busy(self) -> str | None:
        return self.sample.busy if self.alive and not (self.silent and self.frozen) else None

    @property
    def waited(self) -> float | None:
        return self.sample.waited if self.alive and not self.silent else None

    @property
    def working(self) -> bool:
        """A rank that waits may spin, and one whose script has ended only polls."""
        lingers = self.ending is not None and self.ending.lingers
        moves = self._worked or (self.sample.moves and not self.silent)
        return self.alive and self.waited is None and not lingers and moves

    @property
    def stood_still(self) -> float:
        """The seconds since it last got anywhere. One that waits for a GPU spins at one line."""
        is_of_a_job = self.sample.has_a_group or self.sample.waited
        has_ended = self.ending is not None and self.ending.lingers
        return running_time.now() - self._got_on if is_of_a_job and not has_ended else 0

    @property
    def place(self) -> str:
        if self.ending:
            return "at the end of the script"
        state = "waiting" if self.waited is not None else "working" if self.working else "idle"
        return f"{self.busy or state} at {stacks.location(self.sample.stack)}"

    def _read_counters(self) -> None:
        now, before = running_time.now(), self._counters
        if before is None or now - before.time > min(max(self._timeout / 10, 0.5), 10):
            self._counters = after = activity.read(self.process.pid, self.sample.watchdog, now)
            self._worked = bool(before and after and activity.worked(before, after))

    def poll(self) -> None:
        if self.alive and self.process.poll() is not None:
            self._exited_at = time.time()
        if self.alive:
            self._read_counters()
        self._dump = (self._dump + _available(self._dumps[0]))[-(1 << 18) :]
        *lines, self._unparsed = (self._unparsed + _available(self._reports[0])).split(b"\n")
        for line in lines:
            kind, _, report = line.partition(b" ")
            if kind.decode() == Sample.__name__:
                self._note(decode(Sample, report))
            else:
                self.ending = decode(Ending, report)

    def _note(self, sample: Sample) -> None:
        is_elsewhere = sample.moves or sample.stack != self.sample.stack
        self.sample, self._heard = sample, running_time.now()
        if (self.working and is_elsewhere) or not (sample.has_a_group or sample.waited):
            self._got_on = self._heard

    def handles(self, number: int) -> bool:
        with contextlib.suppress(OSError):
            status = Path(f"/proc/{self.process.pid}/status").read_text(errors="replace")
            return bool(int(re.findall(r"SigCgt:\s*(\w+)", status)[0], 16) >> (number - 1) & 1)
        return False

    def send(self, number: int) -> None:
        # Not to its group: a DataLoader worker that dies of it would break the script's save.
        self.process.send_signal(number)

    @property
    def starting(self) -> bool:
        return not self.sample.stack

    def request_stack(self) -> bool:
        asked = self.alive and self.silent and self.handles(DUMP_SIGNAL)
        if asked:
            self.send(DUMP_SIGNAL)
        return asked

    def mark_halted(self) -> None:
        """We are about to stop this rank, so its end must not count as a failure."""
        if not self.alive or self._halted_as:
            return
        # A script that has ended well can still wait for others, in a thread or an exit handler.
        if not self.ending or (self.ending.status == 0 and self.waited):
            end = self._end("halted", 0, time.time(), self._stack())
            self._halted_as = replace(end, waited=self.waited, frozen=self.frozen)
        else:
            self._halted_as = self.outcome()

    def outcome(self) -> RankEnd | None:
        """None while the script runs."""
        code, ending = self.process.returncode, self.ending
        if self._halted_as:
            killed = self._halted_as.kind == "halted" and code == -signal.SIGKILL
            return (
                replace(self._halted_as, status=128 + signal.SIGKILL) if killed else self._halted_as
            )
        if ending and (ending.status or self.alive or code == 0):
            return self._end(ending.kind, ending.status, ending.time, ending.stack, ending.message)
        if self._exited_at is None or code is None:
            return None
        if code >= 0:
            return self._end("exit", code, self._exited_at, [])
        end = self._end("signal", 128 - code, self._exited_at, self._stack())
        if end.stack and not self._dump:
            end.stack.insert(0, "last seen at:")
        return replace(end, kernel_ran_out_of_memory=_oom_kills() > self._oom_kills)

    def close(self) -> RankEnd:
        """Call when the rank and its children have ended."""
        self.poll()
        self.stdout.drain()
        self.stderr.drain()
        end = self.outcome() or self._end("halted", 0, time.time(), [])
        last_words = end.kind in ("exit", "usage") or end.status == 128 + signal.SIGABRT
        if end.failed and last_words and not end.message:
            end.message = last_lines(self.stderr.tail, 1 if end.kind == "usage" else 4)
        # Only the first failure belongs on the console, so these were not printed.
        self.stderr.log.write(self._dump)
        if self.ending:
            self.stderr.log.write(redact(self.ending.traceback).encode(errors="backslashreplace"))
        self.stdout.log.close()
        self.stderr.log.close()
        for descriptor in (*self._reports, *self._dumps, *self._lifeline):
            os.close(descriptor)
        return end

    def log_stack(self) -> None:
        lines = [f'  File "{f.file}", line {f.line}, in {f.function}\n' for f in self._stack()]
        text = "".join(["Stack when the job was found hanging (most recent call last):\n", *lines])
        self.stderr.log.write(text.encode(errors="backslashreplace"))

    def _stack(self) -> list[Frame]:
        return stacks.parse_dump(self._dump.decode(errors="replace")) or self.sample.stack

    def _end(
        self, kind: str, status: int, when: float, stack: list[Frame], message: str = ""
    ) -> RankEnd:
        return RankEnd(
            self.number,
            socket.gethostname(),
            kind,
            status,
            when,
            location=stacks.location(stack),
            stack=stacks.excerpt(stack),
            message=message,
            log=str(self.stderr.log.path) if self.stderr.log.exists else None,
            collectives=self.sample.collectives,
        )


def _available(descriptor: int) -> bytes:
    data = b""
    with contextlib.suppress(BlockingIOError):
        while more := os.read(descriptor, 1 << 16):
            data += more
    return data


def _oom_kills() -> int:
    """How often the kernel has killed for memory, for a cgroup's limit too."""
    with contextlib.suppress(OSError, IndexError):
        return int(re.findall(r"oom_kill (\d+)", Path("/proc/vmstat").read_text())[0])
    return 0
