"""Without overlays, what Python writes goes to the trial's folder, and is read back from there.

That protects nothing: Landlock does (`kernel`). It lets a script get past its saves.
"""

import functools
import os
import shutil
import stat
import sys
import tempfile
from typing import Any

from ..runtime.seams import Seam, apply_on_import, bind, wraps
from .kernel import WRITABLE_VARIABLE

NOT_FILES = ("/dev/", "/proc/", "/sys/")
LARGE_BYTES = 16 << 20
WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT
_lstat, _stat, _mkdir, _listdir = os.lstat, os.stat, os.mkdir, os.listdir


def _exists(path: str) -> bool:
    try:
        _lstat(path)
    except (OSError, ValueError):
        return False
    return True


class Redirect:
    def __init__(self, folder: str) -> None:
        self._root = os.path.join(folder, "written")
        self._writable = tuple(
            f"{path}/" for path in os.environ[WRITABLE_VARIABLE].split(os.pathsep)
        )

    def twin(self, path: Any) -> str | None:
        """None for a descriptor, a device, or a path that can be written as it is."""
        if not isinstance(path, str | bytes | os.PathLike):
            return None
        whole = os.path.abspath(os.fsdecode(path))
        is_a_device = whole.startswith(NOT_FILES) and not whole.startswith("/dev/shm/")
        is_writable = f"{whole}/".startswith(self._writable)
        return None if is_a_device or is_writable else self._root + whole

    def to_read(self, path: Any) -> Any:
        twin = self.twin(path)
        if twin is None or not _exists(twin):
            return path
        return path if stat.S_ISDIR(_lstat(twin).st_mode) and _exists(path) else twin

    def to_write(self, path: Any) -> Any:
        twin = self.twin(path)
        if twin is None:
            return path
        # A folder that is missing is an error that the job would meet.
        os.stat(os.path.dirname(twin).removeprefix(self._root) or "/")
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
        places = [("os", name, change) for change, names in changes.items() for name in names]
        places += [("shutil", "rmtree", self._change), ("builtins", "open", self._open)]
        for module, name, change in places:
            replacement = functools.partial(_in_place_of, change=change)
            Seam("isolation.redirect", module, name, (), replacement).apply(sys.modules[module])
        # It has bound `os.unlink` as a default argument.
        for method in vars(vars(tempfile)["_TemporaryFileCloser"]).values():
            if defaults := getattr(method, "__defaults__", None):
                method.__defaults__ = tuple(os.unlink if d is unlink else d for d in defaults)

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


_redirect: Redirect | None = None


def install(folder: str) -> None:
    global _redirect
    if WRITABLE_VARIABLE in os.environ:
        (_redirect := Redirect(folder)).install()
    apply_on_import(sys.modules[__name__])


@wraps("numpy", "memmap.__new__", "filename", "mode")
def copied_on_write(original: Any, *args: Any, **kwargs: Any) -> Any:
    """NumPy opens a file for writing by default, and an overlay then copies all of it."""
    call = bind(original, *args, **kwargs)
    file, mode = call.arguments["filename"], call.arguments.get("mode", "r+")
    is_a_file = isinstance(file, str | os.PathLike) and os.path.isfile(file)
    if mode in ("r+", "readwrite") and is_a_file and os.path.getsize(file) > LARGE_BYTES:
        call.arguments["mode"] = "c"
    return original(*call.args, **call.kwargs)


@wraps("torch.serialization", "_open_zipfile_writer")
@wraps("safetensors", "safe_open")
def past_python(original: Any, file: Any, *args: Any, **kwargs: Any) -> Any:
    """These open their files in C++ or Rust."""
    if _redirect and isinstance(file, str | os.PathLike):
        file = (
            _redirect.to_write(file) if "writer" in original.__name__ else _redirect.to_read(file)
        )
    return original(file, *args, **kwargs)


@wraps("safetensors.torch", "serialize_file")
@wraps("transformers.tokenization_utils_base", "PreTrainedTokenizerBase.save_pretrained")
def to_the_twin(original: Any, saved: Any, *args: Any, **kwargs: Any) -> Any:
    if _redirect and args:
        args = _redirect.to_write(args[0]), *args[1:]
    return original(saved, *args, **kwargs)
