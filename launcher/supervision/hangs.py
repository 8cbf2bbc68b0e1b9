"""Tell a hang from long work. Only a job in which some rank waits and none works is ended."""

from collections import defaultdict

from ..console import say
from .diagnosis import listed
from .messages import State

# A compile or a build may sleep on another process's lock, so it gets this many time-outs.
COMPILE_ALLOWANCE = 3
MOST_PLACES = 6


class HangWatch:
    """For one attempt. It is given the time."""

    def __init__(self, timeout: float, now: float) -> None:
        self.timeout = timeout
        self._last_work = self._last_compile = self._last_collective = now
        self._collectives, self._next_notice = 0, 1

    def is_hung(self, now: float, states: list[State]) -> bool:
        self.timeout = max([self.timeout, *(state.asked_timeout for state in states)])
        waited = max((state.waited for state in states), default=0)
        busy = next((state.busy for state in states if state.busy), None)
        if any(state.working for state in states):
            self._last_work = now
        if busy and now - self._last_work < (COMPILE_ALLOWANCE - 1) * self.timeout:
            self._last_compile = now
        if min(waited, now - self._last_work, now - self._last_compile) > self.timeout:
            return True
        if (collectives := sum(state.collectives for state in states)) != self._collectives:
            self._collectives, self._last_collective, self._next_notice = collectives, now, 1
        # A job that has made no collective as yet may not be a distributed one at all.
        quiet = max(waited, now - self._last_collective if collectives else 0)
        if quiet > self._next_notice * self.timeout:
            self._next_notice *= 2
            say(_notice(quiet, states))
        return False


def _notice(quiet: float, states: list[State]) -> str:
    ranks_by_place = defaultdict(list)
    for state in states:
        for rank, place in state.places:
            ranks_by_place[place].append(rank)
    places = sorted(ranks_by_place.items(), key=lambda pair: len(pair[1]))[:MOST_PLACES]
    lines = [f"  {listed('rank', ranks)} {'are' if ranks[1:] else 'is'} {p}" for p, ranks in places]
    head = f"The ranks have not met for {quiet:.0f} s. That may be long work, so the job goes on:"
    return "\n".join([head, *lines])
