"""Who made a call: the line of the user's code, or the library in between."""

import os
import sys
import sysconfig
from collections.abc import Iterator
from types import FrameType

OUR_FOLDER = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_NOT_THE_USERS = (OUR_FOLDER, "<", sysconfig.get_path("stdlib"))


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def in_script(call: str) -> str:
    """A source for a setting, such as "Accelerator(...) at train.py:12"."""
    for frame in _frames():
        if _is_the_users(frame):
            return f"{call} at {os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
    return call


def called_by_a_library() -> bool:
    outside = (frame for frame in _frames() if OUR_FOLDER not in frame.f_code.co_filename)
    return not _is_the_users(next(outside))


def _is_the_users(frame: FrameType) -> bool:
    path = frame.f_code.co_filename
    library = path.startswith(_NOT_THE_USERS) or "-packages" + os.sep in path
    return not library or (frame.f_globals.get("__name__") == "__main__" and OUR_FOLDER not in path)


def calling_module(skip: str | None = None) -> str:
    """The name of the nearest module on the stack that is not ours, nor in the package `skip`."""
    for frame in _frames():
        name = str(frame.f_globals.get("__name__", ""))
        if not frame.f_code.co_filename.startswith(OUR_FOLDER) and name.partition(".")[0] != skip:
            return name
    return ""
