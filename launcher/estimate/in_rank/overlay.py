"""What Python writes goes to the estimate's folder, and is read back from there.

So a script can save, rename and rotate its checkpoints, also where the kernel's isolation
(`cluster/isolation.py`) would make that fail.
"""

import builtins
import functools
import io
import os
import shutil
import stat
import sys
import tempfile
from typing import Any

# Native code reads their files by path.
OWN_CACHES = (
    "huggingface_hub.file_download",
    "huggingface_hub._snapshot_download",
    "datasets.",
    "filelock.",
)
NOT_FILES = ("/dev/", "/proc/", "/sys/")
WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT
_lstat, _stat, _mkdir, _listdir = os.lstat, os.stat, os.mkdir, os.listdir


def _exists(path: str) -> bool:
    try:
        _lstat(path)
    except (OSError, ValueError):
        return False
    return True


def _is_a_cache_that_writes() -> bool:
    frame: Any = sys._getframe(2)
    while frame and (name := str(frame.f_globals.get("__name__"))) != "__main__":
        if name.startswith(OWN_CACHES):
            return True
        frame = frame.f_back
    return False


class Overlay:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._root = os.path.join(folder, "written")

    def twin(self, path: Any) -> str | None:
        """None for a descriptor, a device, or a path in the estimate's own folder."""
        if not isinstance(path, str | bytes | os.PathLike):
            return None
        whole = os.path.abspath(os.fsdecode(path))
        return (
            None if f"{whole}/".startswith((f"{self.folder}/", *NOT_FILES)) else self._root + whole
        )

    def to_read(self, path: Any) -> Any:
        twin = self.twin(path)
        if twin is None or not _exists(twin):
            return path
        return path if stat.S_ISDIR(_lstat(twin).st_mode) and _exists(path) else twin

    def to_write(self, path: Any) -> Any:
        twin = self.twin(path)
        if twin is None or (not _exists(twin) and _is_a_cache_that_writes()):
            return path
        # A folder that is missing is an error that the job would meet.
        os.stat(os.path.dirname(twin).removeprefix(self._root) or "/")
        return self.with_its_folder(twin)

    @staticmethod
    def with_its_folder(twin: str) -> str:
        os.makedirs(os.path.dirname(twin), exist_ok=True)
        return twin

    def install(self) -> None:
        changes = {
            self._read: ("stat", "lstat", "access", "scandir", "readlink", "listxattr", "getxattr"),
            self._list: ("listdir",),
            self._make_folder: ("mkdir",),
            self._open_descriptor: ("open",),
            self._change: ("remove", "unlink", "rmdir", "chmod", "utime", "truncate", "setxattr"),
            self._move: ("rename", "replace"),
            self._link: ("link", "symlink"),
        }
        unlink = os.unlink
        for change, names in changes.items():
            for name in names:
                setattr(os, name, _in_place_of(getattr(os, name), change))
        # It has bound `os.unlink` as a default argument.
        for method in vars(vars(tempfile)["_TemporaryFileCloser"]).values():
            if defaults := getattr(method, "__defaults__", None):
                method.__defaults__ = tuple(os.unlink if d is unlink else d for d in defaults)
        shutil.rmtree = _in_place_of(shutil.rmtree, self._change)
        builtins.open = io.open = _in_place_of(io.open, self._open)

    def _read(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        return original(self.to_read(path), *args, **kwargs)

    def _list(self, original: Any, path: Any) -> Any:
        names, twin = original(self.to_read(path)), self.twin(path)
        is_in_both = twin and _exists(twin) and not isinstance(path, bytes)
        return list(dict.fromkeys(names + original(twin))) if is_in_both else names

    def _make_folder(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        return original(path if _exists(path) else self.to_write(path), *args, **kwargs)

    def _open(self, original: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        place = self.to_write(file) if set(mode) & set("wax+") else self.to_read(file)
        if "r" in mode and "+" in mode and place != file and not _exists(place):
            shutil.copyfile(file, place)
        return original(place, mode, *args, **kwargs)

    def _open_descriptor(self, original: Any, path: Any, flags: int, *args: Any, **kw: Any) -> Any:
        place = self.to_write(path) if flags & WRITES else self.to_read(path)
        return original(place, flags, *args, **kw)

    def _change(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        place = self.to_write(path) if _exists(self.to_read(path)) else path
        is_real = place != path and not _exists(place)
        return None if is_real else original(place, *args, **kwargs)

    def _move(self, original: Any, source: Any, to: Any, **kwargs: Any) -> Any:
        return self._change(lambda place: original(place, self.to_write(to), **kwargs), source)

    def _link(self, original: Any, source: Any, to: Any, *args: Any, **kwargs: Any) -> Any:
        return original(self.to_read(source), self.to_write(to), *args, **kwargs)


def _in_place_of(original: Any, change: Any) -> Any:
    """A partial, since a function would become a method where a class holds it."""

    def call(*args: Any, **kwargs: Any) -> Any:
        for name in ("file", "path", "src", "dst"):
            args += (kwargs.pop(name),) if name in kwargs else ()
        # `rmtree` names files by their folder's descriptor, and has been led to the twin by then.
        by_descriptor = any("dir_fd" in name and kwargs[name] is not None for name in kwargs)
        if by_descriptor or not args:
            return original(*args, **kwargs)
        return change(original, *args, **kwargs)

    replacement = functools.update_wrapper(functools.partial(call), original)
    for able in os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks:
        able.update([replacement] if original in able else [])
    return replacement
