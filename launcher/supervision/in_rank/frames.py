"""Read other threads' stacks without keeping any of their frames alive.

A frame that is held when its call returns keeps its variables, and they are then freed late and on
our thread. torch has C++ guards in such variables, as in `repr(tensor)`, whose end would change the
dispatch keys of the script's thread in the middle of another operation.

So the frames are taken, read and dropped by a chain of built-in functions. No bytecode runs in it,
and therefore no other thread.
"""

import gc
import re
import sys
from collections.abc import Iterator
from functools import partial
from itertools import chain, compress, repeat
from operator import attrgetter, call
from types import CodeType, FrameType
from typing import Any, NamedTuple

# A flag of each frame that only debuggers read. It tells a call from a later one of the same code.
UNSEEN = "f_trace_lines"


class Place(NamedTuple):
    code: CodeType
    line: int | None
    instruction: int
    is_new: bool
    address: int


def stacks(follow: re.Pattern[str]) -> dict[int, list[Place]]:
    """By thread, the innermost first. `is_new` is known for the files that `follow` matches."""
    threads: dict[int, FrameType] = {}
    frames: list[FrameType] = []
    tops = map(id, chain.from_iterable([threads.values()]))
    fields = map(attrgetter("f_code", "f_lineno", "f_lasti", UNSEEN), frames)
    callers = map(id, map(attrgetter("f_back"), frames))
    followed = compress(frames, map(follow.search, map(attrgetter("f_code.co_filename"), frames)))
    top_of, rows, _ = _at_once(
        threads,
        frames,
        zip(chain.from_iterable([threads]), tops, strict=True),
        zip(map(id, frames), zip(fields, callers, strict=True), strict=True),
        map(setattr, followed, repeat(UNSEEN), repeat(False)),
    )
    by_address, found = dict(rows), {}
    for thread, address in top_of:
        stack = found[thread] = list[Place]()
        while address in by_address:
            (code, line, instruction, is_new), caller = by_address[address]
            stack.append(Place(code, line, instruction, is_new, address))
            address = caller
    return found


def frames_of(codes: set[CodeType]) -> list[FrameType]:
    """For the script's own code, whose variables the caller has to read."""
    frames: list[FrameType] = []
    is_wanted = map(codes.__contains__, map(attrgetter("f_code"), frames))
    return _at_once({}, frames, compress(frames, is_wanted))[0]


def _at_once(
    threads: dict[int, FrameType], frames: list[FrameType], *readers: Iterator[Any]
) -> list[list[Any]]:
    """Run `readers` while `threads` has each thread's innermost frame, and `frames` has all."""
    now = chain.from_iterable(map(dict.items, map(call, [sys._current_frames])))
    steps: list[Any] = [
        partial(threads.update, now),
        partial(frames.extend, threads.values()),
        partial(frames.extend, filter(None, map(attrgetter("f_back"), frames))),
        *(partial(list, reader) for reader in readers),
        frames.clear,
        threads.clear,
    ]
    # A collection would run finalizers. Python 3.11 can also deadlock on one here (issue 106883).
    if gc.isenabled():
        steps = [gc.disable, *steps, gc.enable]
    return [result for result in list(map(call, steps)) if result is not None]
