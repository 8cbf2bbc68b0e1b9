"""Ends what is left of a job, and only of that job."""

import contextlib
import ctypes
import os
import shutil
import signal
import time
from collections.abc import Callable, Collection
from pathlib import Path

import psutil

# In the environment of every process of a job, with a value that only this launch has.
MARK = "MYLAUNCH_LAUNCH_ID"
SHARED_MEMORY = Path("/dev/shm")
PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Keep every process that the ranks start among our descendants, even if it daemonizes."""
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def reap_orphans(ranks: Collection[int]) -> None:
    with contextlib.suppress(ChildProcessError):
        while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if ended.si_pid in ranks:
                return
            os.waitpid(ended.si_pid, 0)


def descendants() -> list[psutil.Process]:
    return psutil.Process().children(recursive=True)


def marked(token: str) -> list[psutil.Process]:
    """Find the job's processes by their environment, as they have no common parent any more."""
    found = psutil.process_iter(["environ"])
    return [process for process in found if (process.info["environ"] or {}).get(MARK) == token]


def end_processes(find: Callable[[], list[psutil.Process]]) -> set[int]:
    """End whatever `find` finds, and return the ids.

    SIGTERM comes first: a compiler then deletes its temp files, and multiprocessing's resource
    tracker, which ignores it, gets the time to delete semaphores and shared memory.
    """
    seen: set[int] = set()
    for number, patience in ((signal.SIGTERM, 2), (signal.SIGKILL, 5)):
        signalled: set[int] = set()
        deadline = time.monotonic() + patience
        while (alive := list(filter(_is_alive, find()))) and time.monotonic() < deadline:
            for process in alive:
                if process.pid not in signalled:
                    signalled.add(process.pid)
                    with contextlib.suppress(psutil.Error):
                        process.send_signal(number)
            time.sleep(0.05)
        seen |= signalled
    return seen


def remove_shared_memory(store: tuple[str, int] | None, pids: Collection[int]) -> None:
    """DeepSpeed names its buffers after the ranks' store, torch its tensors after the process."""
    prefixes = [f"torch_{pid}_" for pid in pids if not _is_taken(pid)]
    if store:
        prefixes.append(f"deepspeed_allreduce_buffer_{os.getuid()}_{store[0]}_{store[1]}_")
    with contextlib.suppress(OSError):
        for file in SHARED_MEMORY.iterdir():
            if file.name.startswith(tuple(prefixes)):
                with contextlib.suppress(OSError):
                    file.unlink()


def remove_temp_dir(path: str | None) -> None:
    if path:
        shutil.rmtree(path, ignore_errors=True)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.Error:
        return False


def _is_taken(pid: int) -> bool:
    try:
        return _is_alive(psutil.Process(pid))
    except psutil.Error:
        return False
