"""Have the kernel keep a trial run from changing real files, whatever code or child writes them.

In a mount namespace each folder gets an overlay, so writes work and are gone at the end. Where
namespaces are off, as in most containers, Landlock makes them fail:
https://docs.kernel.org/filesystems/overlayfs.html
https://docs.kernel.org/userspace-api/landlock.html
"""

import contextlib
import ctypes
import os
import re
import shutil
import signal
import struct
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ..errors import Refusal

FLAG = "--unprotected"
# Set in a process that has no overlays: the folders that it may write in.
WRITABLE_VARIABLE = "MYLAUNCH_WRITABLE"
SMALL_BYTES, HUB = 4096, "HF_HUB_CACHE"
NOT_FILES = tuple(map(Path, ("/proc", "/sys", "/dev")))
SHARED_MEMORY = Path("/dev/shm")

CLONE_NEWNS, CLONE_NEWUSER = 0x20000, 0x10000000
MS_BIND, MS_REC, MS_SLAVE = 0x1000, 0x4000, 0x80000
PR_SET_PDEATHSIG, PR_SET_NO_NEW_PRIVS = 1, 38
# These system calls have one number on all architectures.
MOUNT_SETATTR, CREATE_RULESET, ADD_RULE, RESTRICT_SELF = 442, 444, 445, 446
# Landlock's rights: to write a file, and to remove, make, move or truncate one.
WRITE_FILE, TRUNCATE, CHANGES = 0x2, 0x4000, 0x7FF2
LANDLOCK_WITH_TRUNCATE = 3
_libc = ctypes.CDLL(None, use_errno=True)


def require(*, unprotected: bool) -> None:
    def attempt() -> int:
        return int(
            not enter(Path(scratch), list(filter(Path.is_dir, hugging_face_caches().values())))
        )

    with tempfile.TemporaryDirectory(prefix="mylaunch-isolation-") as scratch:
        if not unprotected and in_a_child(attempt):
            raise Refusal(
                "This machine allows neither a mount namespace nor Landlock, so the script could "
                f"overwrite or delete real files. To accept that, pass {FLAG}."
            )


def in_a_child(work: Callable[[], int]) -> int:
    """Its exit status. Isolation cannot be left again, and needs a process with one thread."""
    sys.stdout.flush()
    if not (child := os.fork()):
        status = 1
        try:
            _libc.prctl(PR_SET_PDEATHSIG, signal.SIGTERM)
            status = work()
        except Exception:
            sys.excepthook(*sys.exc_info())
        finally:
            sys.stdout.flush()
            os._exit(status)
    while True:
        try:
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            return 128 - status if status < 0 else status
        except KeyboardInterrupt:  # the terminal has sent it to the child too
            continue


def enter(scratch: Path, kept: list[Path]) -> bool:
    """From now on only `scratch` and `kept` can change. False if the machine offers no way."""
    named = [path.absolute() for path in (scratch, *kept, *_op_builds())]
    kept = [path.resolve() for path in named]
    with contextlib.suppress(OSError):
        _unshare()
        _overlay_all(scratch / "overlays", kept)
        return True
    os.environ[WRITABLE_VARIABLE] = os.pathsep.join(map(str, {*named, *kept}))
    _give_it_caches_of_its_own(scratch, kept)
    with contextlib.suppress(OSError):
        _forbid_writes(kept)
        return True
    return False


def _give_it_caches_of_its_own(scratch: Path, kept: list[Path]) -> None:
    """Native code reads these caches' files by path, so they cannot be redirected one by one."""

    def link(source: str, target: str) -> None:
        is_small = os.path.getsize(source) < SMALL_BYTES  # such as a branch's commit, or a lock
        (shutil.copyfile if is_small else os.symlink)(source, target)

    for variable, folder in hugging_face_caches().items():
        if folder.resolve() not in kept:
            os.environ[variable] = str(own := scratch / variable)
            with contextlib.suppress(OSError):  # it is missing, or a part of it is another's
                shutil.copytree(folder.absolute(), own, symlinks=True, copy_function=link)
    (scratch / "tmp").mkdir(exist_ok=True)
    os.environ["TMPDIR"], tempfile.tempdir = str(scratch / "tmp"), None


def _op_builds() -> list[Path]:
    """DeepSpeed would build its ops again in each trial."""
    cache = Path(os.getenv("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    folder = Path(os.getenv("TORCH_EXTENSIONS_DIR") or cache / "torch_extensions")
    return [folder] if folder.is_dir() else []


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _system_call(*arguments: Any) -> int:
    return _checked(_libc.syscall(*(ctypes.c_long(a) if type(a) is int else a for a in arguments)))


def _mount(source: Any, target: Any, kind: str = "", flags: int = 0, options: str = "") -> None:
    words = map(os.fsencode, (source, target, kind))
    _checked(_libc.mount(*words, ctypes.c_ulong(flags), os.fsencode(options)))


def _unshare() -> None:
    user, group = os.getuid(), os.getgid()
    if _libc.unshare(CLONE_NEWNS) < 0:
        _checked(_libc.unshare(CLONE_NEWUSER | CLONE_NEWNS))
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    _mount("none", "/", flags=MS_REC | MS_SLAVE)


def _overlay_all(scratch: Path, kept: list[Path]) -> None:
    mounts, here = _mounts(), Path.cwd()
    targets = [*_without_mounts_below(Path("/"), mounts), SHARED_MEMORY]
    (scratch / "memory").mkdir(parents=True)
    _mount("tmpfs", scratch / "memory", "tmpfs")
    with contextlib.ExitStack() as stack:

        def held(path: Path) -> Path:
            """A name that still leads there under an overlay, and has no comma."""
            stack.callback(os.close, descriptor := os.open(path, os.O_PATH))
            return Path(f"/proc/self/fd/{descriptor}")

        disk, memory, originals = held(scratch), held(scratch / "memory"), list(map(held, kept))
        covered = set()
        for number, target in enumerate(targets):
            # Not every file system can hold an overlay's changes. What has none is read-only.
            for place in [disk, memory] if target != SHARED_MEMORY else [memory]:
                with contextlib.suppress(OSError):
                    _overlay(target, place / str(number), here)
                    covered.add(target)
                    break
        if not covered:
            raise OSError("no overlays")
        for original, path in zip(originals, kept, strict=True):
            _mount(original, path, flags=MS_BIND | MS_REC)
    for point in mounts.keys() - covered:
        is_kept = any(map(point.is_relative_to, kept))
        if not is_kept and (
            point == SHARED_MEMORY or not any(map(point.is_relative_to, NOT_FILES))
        ):
            # One that is out of reach, or hidden by another, cannot be written either.
            with contextlib.suppress(PermissionError, FileNotFoundError):
                read_only, no_automount = struct.pack("4Q", 1, 0, 0, 0), 0x800
                _system_call(MOUNT_SETATTR, -1, os.fsencode(point), no_automount, read_only, 32)
    os.chdir(here)


def _overlay(target: Path, place: Path, here: Path) -> None:
    (place / "work").mkdir(parents=True)
    (upper := place / "upper").mkdir()
    upper.chmod(target.stat().st_mode & 0o7777 | 0o700)
    # In a user namespace the kernel cannot copy up another owner's folder, such as a group's.
    for usual in here, Path(os.path.expanduser("~")), Path(tempfile.gettempdir()):
        if usual.is_dir() and usual.resolve().is_relative_to(target):
            (upper / usual.resolve().relative_to(target)).mkdir(parents=True, exist_ok=True)
    descriptor = os.open(target, os.O_PATH)
    layers = f"lowerdir=/proc/self/fd/{descriptor},upperdir={upper},workdir={place}/work"
    try:
        try:
            _mount("overlay", target, "overlay", options=f"{layers},redirect_dir=on")
        except OSError:  # only root may have folders renamed
            _mount("overlay", target, "overlay", options=f"{layers},userxattr")
    finally:
        os.close(descriptor)


def _mounts() -> dict[Path, str]:
    """The kind of file system at each mount point."""
    found = {}
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        point = re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), line.split()[4])
        found[Path(os.fsdecode(point))] = os.fsdecode(line.partition(b" - ")[2].split()[0])
    return found


def _without_mounts_below(folder: Path, mounts: dict[Path, str]) -> Iterator[Path]:
    """The largest such folders. An overlay would hide the mounts below it."""
    if folder in NOT_FILES:
        return
    if folder != Path("/") and not any(folder in point.parents for point in mounts):
        yield from [folder] if mounts.get(folder) != "autofs" else []
        return
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for path in [Path(e.path) for e in entries if e.is_dir(follow_symlinks=False)]:
            yield from _without_mounts_below(path, mounts)


def _forbid_writes(kept: list[Path]) -> None:
    if _system_call(CREATE_RULESET, None, 0, 1) < LANDLOCK_WITH_TRUNCATE:
        raise OSError("this Landlock lets a file be truncated")
    rules = _system_call(CREATE_RULESET, struct.pack("Q", CHANGES), 8, 0)
    # Locks and DataLoader workers need shared memory.
    rights = dict.fromkeys([*kept, SHARED_MEMORY], CHANGES)
    for path, allowed in (rights | dict.fromkeys(NOT_FILES, WRITE_FILE | TRUNCATE)).items():
        with contextlib.suppress(FileNotFoundError):
            descriptor = os.open(path, os.O_PATH)
            _system_call(ADD_RULE, rules, 1, struct.pack("=Qi", allowed, descriptor), 0)
            os.close(descriptor)
    _checked(_libc.prctl(PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))))
    _system_call(RESTRICT_SELF, rules, 0)
    os.close(rules)


def hugging_face_caches() -> dict[str, Path]:
    """By the variable that moves each."""
    from huggingface_hub import constants

    others = {"HF_DATASETS_CACHE": "datasets", "HF_MODULES_CACHE": "modules"}
    found = {name: os.getenv(name) or f"{constants.HF_HOME}/{own}" for name, own in others.items()}
    return {name: Path(path) for name, path in (found | {HUB: constants.HF_HUB_CACHE}).items()}
