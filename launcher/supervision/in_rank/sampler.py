"""Samples a rank's stacks to tell whether it waits for others, compiles, or does its own work."""

import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from ...config import agreement
from ...runtime import ranks, running_time
from ...runtime.callers import STANDARD_LIBRARY, is_users_file
from ..reports import Sample
from ..stacks import Frame, location
from . import frames, op_locks
from .collectives import GLOO, Collectives
from .frames import Place

_COMPILING = re.compile(
    r"/torch/_dynamo/convert_frame\.py|/triton/(compiler/|runtime/(build|autotuner)\.py)"
    r"|/torch/_inductor/(compile_fx|codecache|async_compile|cpp_builder|runtime/benchmarking)\.py"
    r"|/torch/_functorch/_aot_autograd/graph_compile\.py"
)
# These wrap compiled code while it runs, so they are no sign of a compile.
_RUNTIME_WRAPPERS = ("run", "wrapper")
_BUILDING = re.compile(
    rf"/torch/utils/cpp_extension\.py|/deepspeed/ops/op_builder/|{re.escape(op_locks.__file__)}"
)
_COMMUNICATING = re.compile(
    r"/torch/distributed/(distributed_c10d|rendezvous|_functional_collectives)\.py"
    rf"|/deepspeed/comm/|{re.escape(agreement.__file__)}"
)
# Between a caller and an operator written in C++, such as DeepSpeed's shared-memory all-reduce.
_DISPATCHING = "/torch/_ops.py"
# A Work, Future or Store has no Python frame of its own.
_WAIT_CALL = re.compile(r"\.wait\(|wait_tensor|store\.get\(")
_DEPTH = 200

_busy_with: list[str] = []


@contextmanager
def busy(reason: str) -> Iterator[None]:
    """Others may wait for this for any length of time. `reason` completes "rank 0 is ..."."""
    _busy_with.append(reason)
    try:
        yield
    finally:
        _busy_with.remove(reason)


class Sampler:
    def __init__(self, timeout: float) -> None:
        self._main = threading.main_thread().ident or 0
        self._main_clock = time.pthread_getcpuclockid(self._main)
        self._collectives = Collectives()
        self._wait: object = None
        self._call = object()
        self._timeout, self._since = timeout, 0.0
        self._last_met = running_time.now()
        self._numbers: list[Any] | None = None

    def sample(self) -> Sample:
        threads = frames.stacks(follow=_COMMUNICATING)
        del threads[threading.get_ident()]
        stacks = {ident: _stack(places) for ident, places in threads.items()}
        stack, main = stacks.get(self._main, []), threads.get(self._main, [])
        progressed = self._collectives.refresh()
        # On a GPU the backward pass, and so its compilation, runs in another thread.
        work = next(
            filter(None, (_work_in(f.file, f.function) for s in stacks.values() for f in s)), None
        )
        elsewhere = work and not any(_work_in(frame.file, frame.function) for frame in stack)
        wait = None if elsewhere or progressed else self._current_wait(main)
        now, goes_on = running_time.now(), wait is not None and wait == self._wait
        self._wait, self._since = wait, self._since if goes_on else now
        if progressed or goes_on:
            self._last_met = now
        ranks.waited, ranks.waits_at = now - self._since, location(stack) if goes_on else None
        return Sample(
            stack,
            ranks.waited if goes_on else None,
            None if goes_on else work or next(iter(_busy_with), None),
            self._collectives.started,
            has_a_group=self._collectives.has_a_group,
            moves=bool(_busy_with) or self._counts_on(main, now),
            asked_timeout=ranks.asked_timeout,
            watchdog=threading.get_native_id(),
        )

    def _counts_on(self, places: list[Place], now: float) -> bool:
        """Whether a loop that uses no processor, as one that calls a service, has got further.

        Python 3.11 keeps the variables that were read alive, so they are read only late.
        """
        before, self._numbers = self._numbers, None
        if now - self._last_met < self._timeout / 4:
            return False
        codes = {place.code for place in places if is_users_file(place.code.co_filename)}
        values = (
            value for frame in frames.frames_of(codes) for value in [*frame.f_locals.values()]
        )
        self._numbers = [value for value in values if type(value) in (int, str)]
        return before is not None and before != self._numbers

    def _current_wait(self, places: list[Place]) -> object:
        """None if the rank does not wait, else a value that stays equal while that wait lasts."""
        if ranks.current_wait:
            return ranks.current_wait
        if places and (backend := self._collectives.unfinished()):
            if "is_completed" in places[0].code.co_names:
                return "polling"
            # A script may start a collective early, and do its own work meanwhile. A thread that
            # is blocked stays at one instruction; for a GPU it spins there, and else it sleeps.
            if "sleep(" not in _frame(places[0]).source:
                clock = time.clock_gettime_ns(self._main_clock) if backend == GLOO else 0
                return places[0]._replace(is_new=False), clock
        # What the flight recorder does not see: set-up, gloo's send and recv, DeepSpeed's own op.
        inner = next((p for p in places if not p.code.co_filename.endswith(_DISPATCHING)), None)
        if inner is None:
            return None
        place = _frame(inner)
        if _COMMUNICATING.search(place.file):
            # That tells one long wait from a loop of short ones.
            self._call = object() if inner.is_new else self._call
            return self._call
        in_standard_library = (
            place.file.startswith(STANDARD_LIBRARY) and "-packages/" not in place.file
        )
        if not in_standard_library and _WAIT_CALL.search(place.source):
            # A blocked thread's CPU clock stands still.
            return time.clock_gettime_ns(self._main_clock)
        return None


@lru_cache(maxsize=4096)
def _work_in(file: str, function: str) -> str | None:
    if _COMPILING.search(file) and function not in _RUNTIME_WRAPPERS:
        return "compiling"
    return "building an op" if _BUILDING.search(file) else None


def _frame(place: Place) -> Frame:
    return Frame(place.code.co_filename, place.line or 0, place.code.co_name)


def _stack(places: list[Place]) -> list[Frame]:
    stack = list(map(_frame, places))
    # Of a runaway recursion, both ends are enough.
    del stack[_DEPTH:-_DEPTH]
    return stack[::-1]
