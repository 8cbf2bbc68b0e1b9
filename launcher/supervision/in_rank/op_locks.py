"""Takes over the lock of an op build that was killed.

torch's FileBaton is a plain file: a killed builder leaves it, and every later build waits for ever.
Our builders sign the file and hold an flock on it, which the kernel drops when they die, also for
other hosts of a shared file system. Anyone else's lock is live while a process has it open.
https://github.com/pytorch/pytorch/blob/v2.13.0/torch/utils/file_baton.py
"""

import contextlib
import fcntl
import glob
import os
import time
from collections.abc import Iterator
from typing import Any

from filelock import FileLock

from ...console import say
from ...runtime.seams import wraps

BATON = "torch.utils.file_baton"
SIGNATURE = b"held with flock by mylaunch\n"
# On any other kind, the builder may be on a host whose processes we cannot see.
LOCAL_FILE_SYSTEMS = ("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "tmpfs", "overlay")
NOTICE_AFTER = 120


@wraps(BATON, "FileBaton.try_acquire")
def try_acquire(original: Any, baton: Any) -> bool:
    """The waiting happens here too: after `wait`, the caller takes the op as built."""
    path = baton.lock_file_path
    notice_at: float | None = time.monotonic() + NOTICE_AFTER
    waited = False
    while True:
        with _one_at_a_time(path):
            if waited and not os.path.exists(path):
                return False
            if _is_stale(path):
                say(f"removing {path}, the lock of a build that was killed")
                with contextlib.suppress(FileNotFoundError):
                    os.remove(path)
            if original(baton):
                _sign(baton)
                return True
        if notice_at and time.monotonic() > notice_at:
            with contextlib.suppress(OSError):
                if not os.path.getsize(path):  # unsigned, so we cannot be sure
                    say(f"waiting for the build that holds {path}; if there is none, delete it")
            notice_at = None
        waited = True
        time.sleep(0.5)


@wraps(BATON, "FileBaton.wait")
def wait(original: Any, baton: Any) -> None:
    """The op is built by now, but a later job may have taken the lock and been killed."""
    if os.path.exists(baton.lock_file_path) and baton.try_acquire():
        baton.release()


@contextlib.contextmanager
def _one_at_a_time(path: str) -> Iterator[None]:
    """Two ranks may find the same stale lock, and the second must not remove the new one."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, NotImplementedError):  # a file system without locks
            stack.enter_context(FileLock(f"{path}.guard"))
        yield


def _sign(baton: Any) -> None:
    with contextlib.suppress(OSError):
        # The baton's own descriptor is read-only, and NFS locks only what is open for writing.
        writable = os.open(baton.lock_file_path, os.O_WRONLY)
        os.close(baton.fd)
        baton.fd = writable
        fcntl.flock(writable, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.write(writable, SIGNATURE)


def _is_stale(path: str) -> bool:
    try:
        with open(path, "r+b") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            signed, status = lock.read() == SIGNATURE, os.fstat(lock.fileno())
        visible = status.st_uid == os.getuid() and _is_local(path)
        abandoned = signed or (visible and not _is_open(path))
        # A builder that has just finished has closed the file too, but then it is gone.
        time.sleep(0.1 if abandoned else 0)
        return abandoned and os.stat(path).st_ctime_ns == status.st_ctime_ns
    except OSError:
        return False


def _is_local(path: str) -> bool:
    import psutil

    real = os.path.realpath(path)
    mounts = psutil.disk_partitions(all=True)
    above = [m for m in reversed(mounts) if real.startswith(m.mountpoint.rstrip("/") + "/")]
    return bool(above) and max(above, key=lambda m: len(m.mountpoint)).fstype in LOCAL_FILE_SYSTEMS


def _is_open(path: str) -> bool:
    real = os.path.realpath(path)
    for descriptor in glob.iglob("/proc/[0-9]*/fd/*"):
        with contextlib.suppress(OSError):
            if os.readlink(descriptor) == real:
                return True
    return False
