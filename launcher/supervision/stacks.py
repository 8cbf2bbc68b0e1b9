"""Python stacks, outermost frame first, cut down to what a user needs to see."""

import linecache
import re
from collections.abc import Sequence
from typing import NamedTuple

from ..runtime.callers import INSTALLED, is_users_file

_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_SHOWN = 6


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    @property
    def is_users(self) -> bool:
        return is_users_file(self.file)

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    def __str__(self) -> str:
        return f"{INSTALLED.split(self.file)[-1]}:{self.line} in {self.function}"


def location(stack: Sequence[Frame]) -> str | None:
    frames = [frame for frame in stack if frame.is_users] or stack
    return str(frames[-1]) if frames else None


def excerpt(stack: Sequence[Frame]) -> list[str]:
    """The innermost frames of the user's code, then the one in which the stack ends."""
    shown = [frame for frame in stack if frame.is_users] or list(stack)
    if stack and not stack[-1].is_users and shown[-1] != stack[-1]:
        shown.append(stack[-1])
    lines = [f"{frame}: {frame.source[:120]}".removesuffix(": ") for frame in shown[-_SHOWN:]]
    return [f"({len(shown) - _SHOWN} outer frames)", *lines] if len(shown) > _SHOWN else lines


def parse_dump(dump: str) -> list[Frame]:
    """From faulthandler's text: the thread that got the signal, else the main one (the last)."""
    threads = [block for block in dump.split("\n\n") if _DUMPED_FRAME.search(block)]
    chosen = [block for block in threads if "Current thread" in block] or threads
    found = _DUMPED_FRAME.findall(chosen[-1]) if chosen else []
    return [Frame(file, int(line), function) for file, line, function in reversed(found)]
