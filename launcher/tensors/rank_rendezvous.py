"""Find out whether all ranks make a call, through the job's store. A collective would hang."""

import math
import time
from collections import Counter, deque
from collections.abc import Iterator

from ..runtime import ranks, running_time
from . import shard_server, side_stream

_calls: Counter[tuple[int, str]] = Counter()
_last_keys: list[str] = []
# The meetings that not all came to. A latecomer may still be reading a recent one's verdict.
_missed: deque[str] = deque()
MOST_MISSED = 64
# A rank that can go on alone asks this soon whether the others have gone elsewhere.
QUESTION_SECONDS = 0.2


def all_come(call: str, patience: float = math.inf, *, ask_after: float | None = None) -> bool:
    """All ranks that ask get the same answer.

    False after `patience` seconds, when another rank's script has ended, or when another has gone
    on to wait for this one. A rank that is only slow is waited for. A call that also works alone
    gives `ask_after`, the seconds after which it first asks where the others are.
    """
    hub = shard_server.current()
    if _calls and next(iter(_calls))[0] != hub.steps:
        _calls.clear()
    _calls[hub.steps, call] += 1
    key = f"{call}/{hub.steps}/{_calls[hub.steps, call]}"
    present = hub.store.add(key, 1)
    # In time for the weights to be rescued, before the job counts as hung.
    interval = hub.launch_timeout / 8 if patience == math.inf else QUESTION_SECONDS
    is_first, next_question = present == 1, 2 * interval if ask_after is None else ask_after
    side_stream.note_wait()
    shard_server.place.waiting = patience == math.inf
    shard_server.place.meeting = key if shard_server.place.waiting else None
    with ranks.waiting():
        for waited in polls(patience):
            if present == hub.ranks or hub.store.add("ended", 0):
                break
            if hub.store.check([f"{key}/verdict"]) or hub.store.check([f"{key}/passed"]):
                break
            if is_first and waited > next_question:
                hub.ask_who_has_passed(key, can_go_alone=ask_after is not None)
                next_question += interval if ask_after is None else min(waited, interval)
            present = hub.store.add(key, 0)
    shard_server.place.waiting, shard_server.place.meeting = False, None
    verdict = "all" if present == hub.ranks else "some"
    if hub.store.compare_set(f"{key}/verdict", "", verdict) != b"all":
        _missed.append(key)
        if len(_missed) > MOST_MISSED:
            for stale in _keys_of(_missed.popleft()):
                hub.store.delete_key(stale)
        return False
    forget_earlier_keys(_keys_of(key) if is_first else [])
    return True


def _keys_of(meeting: str) -> list[str]:
    return [meeting, f"{meeting}/verdict", f"{meeting}/passed"]


def forget_earlier_keys(keys: list[str]) -> None:
    """All ranks are here or have passed, so none still looks at the keys of the time before."""
    for key in _last_keys:
        shard_server.current().store.delete_key(key)
    _last_keys[:] = keys


def polls(seconds: float) -> Iterator[float]:
    """The time waited so far, at growing intervals."""
    start = running_time.now()
    while (waited := running_time.now() - start) < seconds:
        yield waited
        time.sleep(min(waited / 4, shard_server.POLL_SECONDS))
