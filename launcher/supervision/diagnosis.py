"""Work out a job's root cause from how each of its ranks ended."""

import re
import signal
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from ..runs.cause import Cause

# What gloo, NCCL and the store raise in a rank whose peer has gone.
_ECHO = re.compile(
    r"Connection (closed|reset) by (remote )?peer|gloo/transport/|Gloo connectFullMesh failed"
    r"|DistNetworkError|ncclRemoteError|remote process exited|NCCL communicator was aborted"
)
# What gloo raises in the rank that gets a message of another size than it expects.
_OTHER_COLLECTIVE = re.compile(r"preamble\.length <= op\.nbytes|data size doesn't match")
_LIBRARY_ERROR = re.compile(r"RuntimeError|torch\.distributed\.|terminate called")
_OUT_OF_MEMORY = re.compile(
    r"MemoryError|out of memory|can't allocate memory|std::bad_alloc|killed by signal: Killed"
)
_SAVE_MEMORY = (
    "Try a smaller micro batch, activation checkpointing, a higher ZeRO stage or fewer "
    "DataLoader workers."
)


@dataclass
class RankEnd:
    rank: int
    host: str
    # One of the kinds of an Ending; signal; or halted, if we ended it.
    kind: str
    status: int
    time: float
    location: str | None = None
    stack: list[str] = field(default_factory=list)
    message: str = ""
    log: str | None = None
    waited: float | None = None
    collectives: int = 0
    frozen: bool = False  # by SIGSTOP or a debugger
    kernel_ran_out_of_memory: bool = False

    @property
    def failed(self) -> bool:
        return self.status != 0 and self.kind != "halted"

    @property
    def is_echo(self) -> bool:
        aborted = self.kind == "signal" and self.status == 128 + signal.SIGABRT
        thrown = (self.kind == "exception" or aborted) and _LIBRARY_ERROR.search(self.message)
        is_first_hand = _OTHER_COLLECTIVE.search(self.message)
        return bool(thrown and _ECHO.search(self.message) and not is_first_hand)

    @property
    def name(self) -> str:
        return f"rank {self.rank} on {self.host}"


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def listed(noun: str, numbers: Iterable[int]) -> str:
    """Such as "rank 1" or "ranks 0, 2-7"."""
    ordered = sorted(numbers)
    spans: list[list[int]] = []
    for number in ordered:
        if spans and spans[-1][1] == number - 1:
            spans[-1][1] = number
        else:
            spans.append([number, number])
    parts = [str(first) if first == last else f"{first}-{last}" for first, last in spans]
    text = ", ".join(parts[:8]) + (f", ... ({len(ordered)} in all)" if len(parts) > 8 else "")
    return f"{noun}{'s' if len(ordered) > 1 else ''} {text}"


def explain_failure(ends: list[RankEnd]) -> Cause | None:
    failed = [end for end in ends if end.failed]
    if not failed:
        return None
    # A kill is seen a moment after the errors that it causes, so time alone would mislead.
    first = min(failed, key=lambda end: (end.is_echo, end.time, end.rank))
    done = [end for end in ends if end.status == 0 and end.kind != "halted"]
    if first.is_echo and done:
        return _ended_early(min(done, key=lambda end: end.time), first, first.status)
    what = {
        "exception": "raised an exception",
        "error": "failed",
        "refusal": "refused to run",
        "usage": "refused the script's arguments",
        "signal": f"was killed by {signal_name(first.status - 128)}",
    }.get(first.kind, f"exited with status {first.status}")
    kind = {"usage": "refusal", "error": "exception"}.get(first.kind, first.kind)
    others = _fold([end for end in ends if end is not first], first)
    return _blame(first, kind, first.status, what, others, _hint(first))


def _odd_one(running: list[RankEnd]) -> RankEnd:
    """The rank that differs: it is not waiting, or is behind, or waits somewhere else."""
    places = Counter(end.location for end in running)
    return min(
        running,
        key=lambda end: (
            end.waited is not None,
            not end.frozen,
            end.collectives,
            places[end.location],
            end.waited or 0,
        ),
    )


def explain_standstill(ends: list[RankEnd], limit: float, places: list[str]) -> Cause:
    odd = _odd_one([end for end in ends if end.kind == "halted"] or ends)
    what = f"hangs: the ranks have not met for launch.hard_timeout ({limit:g} s)"
    hint = (
        "A GPU kernel or a collective may be stuck, or a loop endless. If this was long work, "
        f"pass --set launch.hard_timeout={2 * limit:g}, or more."
    )
    return replace(_blame(odd, "hang", 1, what, "", hint), message="\n".join(places))


def explain_hang(ends: list[RankEnd], timeout: float) -> Cause:
    running = [end for end in ends if end.kind == "halted"] or ends
    longest = max(running, key=lambda end: end.waited or 0)
    waiting = [end for end in running if end.waited is not None]
    done = [end for end in ends if end.kind != "halted"]
    odd = _odd_one(running)
    if done and odd.waited is not None:
        return _ended_early(min(done, key=lambda end: end.time), longest, 1)
    rest = [end for end in waiting if end is not odd]
    others = ""
    if rest:
        place = Counter(end.location for end in rest).most_common(1)[0][0]
        there = [end.rank for end in rest if end.location == place]
        others = f"{listed('rank', there)} waited at {place}"
        if len(there) < len(rest):
            others += f", and {len(rest) - len(there)} more elsewhere"
    limit = f"launch.timeout ({timeout:g} s)"
    if odd.waited is None:
        what = f"hangs: the others waited for it longer than {limit}"
        hint = "It used no processor or disk in that time. If that is normal, raise launch.timeout."
    else:
        what = f"hangs: all ranks waited for one another longer than {limit}"
        hint = (
            "Every rank must call the same collectives in the same order; else check the network."
        )
    if odd.frozen:
        hint = "The process was suspended, by SIGSTOP or a debugger."
    return _blame(odd, "hang", 1, what, others, hint)


def explain_stop(number: int, ends: Sequence[RankEnd] = ()) -> Cause:
    """After a stop signal, report only the failures that may have cost a save."""
    stopped = Cause("stopped", 128 + number, f"stopped by {signal_name(number)}")
    crashes = [
        end
        for end in ends
        if end.failed and end.kind != "exit" and end.status != stopped.status and not end.is_echo
    ]
    if crash := explain_failure(crashes):
        headline = f"{stopped.headline}; {crash.headline}"
        return replace(crash, kind=stopped.kind, status=stopped.status, headline=headline)
    if killed := [end.rank for end in ends if end.kind == "halted" and end.status]:
        return replace(stopped, others=f"{listed('rank', killed)}: killed before exiting")
    return stopped


def _ended_early(early: RankEnd, waiter: RankEnd, status: int) -> Cause:
    others = f"rank {waiter.rank} waited at {waiter.location}"
    hint = "Every rank must run the same number of steps and reach the same collectives."
    what = "ended early, with status 0, while others waited for it"
    return _blame(early, "early-exit", status, what, others, hint)


def _blame(end: RankEnd, kind: str, status: int, what: str, others: str, hint: str) -> Cause:
    return Cause(
        kind,
        status,
        f"{end.name} {what}",
        host=end.host,
        rank=end.rank,
        location=end.location,
        message=end.message,
        stack=end.stack,
        others=others,
        hint=hint,
        log=end.log,
    )


def _fold(others: list[RankEnd], first: RankEnd) -> str:
    groups: dict[str, list[int]] = {}
    for end in others:
        if not end.failed:
            fate = "stopped by the launcher" if end.kind == "halted" else "finished"
        elif (end.kind, end.status, end.location) == (first.kind, first.status, first.location):
            fate = "failed in the same way"
        else:
            fate = "lost the connection as a result" if end.is_echo else "failed later"
        groups.setdefault(fate, []).append(end.rank)
    return "; ".join(f"{listed('rank', ranks)}: {fate}" for fate, ranks in groups.items())


def _hint(end: RankEnd) -> str:
    killer = end.status - 128 if end.kind == "signal" else None
    if killer == signal.SIGKILL and end.kernel_ran_out_of_memory:
        return (
            f"The kernel's OOM killer ran: the host or its cgroup is out of memory. {_SAVE_MEMORY}"
        )
    if killer == signal.SIGKILL:
        return "SIGKILL comes from `kill -9`, a scheduler, or running out of memory (see dmesg)."
    if killer == signal.SIGBUS or "killed by signal: Bus error" in end.message:
        return "A bus error often means that shared memory is full: check `df /dev/shm`."
    if _OTHER_COLLECTIVE.search(end.message):
        return (
            "The ranks were in different collectives. If they call different modules, name those "
            "in optional_modules."
        )
    if _OUT_OF_MEMORY.search(end.message):
        return f"The rank ran out of memory. {_SAVE_MEMORY}"
    return ""
