"""Tell a hang from long work.

A job ends after `launch.timeout` if some rank waits and none works. A stuck GPU looks like work, so
it also ends after `launch.hard_timeout` if the ranks have not met and one has not got anywhere.
"""

from collections import defaultdict

from ..console import say
from ..runs.cause import Cause
from .diagnosis import RankEnd, explain_hang, explain_standstill, listed
from .messages import State

# A compile or a build may sleep on another process's lock, so it gets this many time-outs.
COMPILE_ALLOWANCE = 3
MOST_PLACES = 6


class HangWatch:
    """For one attempt. It is given the time."""

    def __init__(self, timeout: float, hard_timeout: float, now: float) -> None:
        self._timeout, self._hard_timeout = timeout, hard_timeout
        self._last_work = self._last_compile = self._last_collective = now
        self._collectives, self._next_notice = 0, 1
        # Where the ranks were when the hard time-out ended the job.
        self._standstill: list[str] = []

    def is_hung(self, now: float, states: list[State]) -> bool:
        self._timeout = max([self._timeout, *(state.asked_timeout for state in states)])
        waited = max((state.waited for state in states), default=0)
        busy = next((state.busy for state in states if state.busy), None)
        if any(state.working for state in states):
            self._last_work = now
        if busy and now - self._last_work < (COMPILE_ALLOWANCE - 1) * self._timeout:
            self._last_compile = now
        if min(waited, now - self._last_work, now - self._last_compile) > self._timeout:
            return True
        if (collectives := sum(state.collectives for state in states)) != self._collectives:
            self._collectives, self._last_collective, self._next_notice = collectives, now, 1
        stood_still = max((state.stood_still for state in states), default=0)
        if min(stood_still, now - self._last_collective) > self._limit:
            self._standstill = _places(states)
            return True
        # A job that has made no collective as yet may not be a distributed one at all.
        quiet = max(waited, now - self._last_collective if collectives else 0)
        if quiet > self._next_notice * self._timeout:
            self._next_notice *= 2
            head = (
                f"The ranks have not met for {quiet:.0f} s. That may be long work, so the job goes "
                f"on, for up to {self._limit:g} s (launch.hard_timeout):"
            )
            say("\n  ".join([head, *_places(states)[:MOST_PLACES]]))
        return False

    @property
    def _limit(self) -> float:
        return max(self._hard_timeout, self._timeout)

    def explain(self, ends: list[RankEnd]) -> Cause:
        if self._standstill:
            return explain_standstill(ends, self._limit, self._standstill)
        return explain_hang(ends, self._timeout)


def _places(states: list[State]) -> list[str]:
    """A line for each place, the one with the fewest ranks first."""
    ranks_by_place = defaultdict(list)
    for state in states:
        for rank, place in state.places:
            ranks_by_place[place].append(rank)
    places = sorted(ranks_by_place.items(), key=lambda pair: len(pair[1]))
    return [f"{listed('rank', ranks)} {'are' if ranks[1:] else 'is'} {p}" for p, ranks in places]
