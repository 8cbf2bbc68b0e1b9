"""Whether a rank is at work, from the kernel's counters. They move also while it holds the GIL."""

import contextlib
from pathlib import Path
from typing import NamedTuple

import psutil

# An idle process stays below these, with its polling threads and an experiment tracker's helper.
CORE_SHARE, LEAST_CPU_SECONDS, BYTES_A_SECOND = 0.05, 0.03, 1_000_000


class Counters(NamedTuple):
    time: float
    # Of the rank and all its children.
    cpu_seconds: float
    io_bytes: int
    # The script's own thread does no I/O while it is stuck.
    main_io: str
    # In a write or a sync that has not returned: a slow file system looks like a dead one.
    in_disk_wait: bool


def read(pid: int, watchdog: int, now: float) -> Counters | None:
    """`watchdog` is the id of our own thread in the rank, whose work is not the script's."""
    try:
        rank = psutil.Process(pid)
        cpu = -sum(t.user_time + t.system_time for t in rank.threads() if t.id == watchdog)
        processes = [rank, *rank.children(recursive=True)]
    except psutil.Error:
        return None
    io, main_io, in_disk_wait = 0, "", False
    for process in processes:
        with contextlib.suppress(psutil.Error, OSError, ValueError, AttributeError):
            cpu += sum(process.cpu_times()[:4])
            in_disk_wait |= process.status() == psutil.STATUS_DISK_SLEEP
            counters = process.io_counters()
            io += counters.read_chars + counters.write_chars
    with contextlib.suppress(OSError):
        main_io = Path(f"/proc/{pid}/task/{pid}/io").read_text()
    return Counters(now, cpu, io, main_io, in_disk_wait)


def worked(before: Counters, after: Counters) -> bool:
    seconds = after.time - before.time
    return (
        after.cpu_seconds - before.cpu_seconds > max(CORE_SHARE * seconds, LEAST_CPU_SECONDS)
        or after.io_bytes - before.io_bytes > BYTES_A_SECOND * seconds
        or after.main_io != before.main_io
        or after.in_disk_wait
    )
