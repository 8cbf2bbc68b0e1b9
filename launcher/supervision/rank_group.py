"""This node's ranks in one attempt: signalling them, halting them, and clearing up after them."""

import signal
import time
from collections.abc import Callable

from ..runtime import running_time
from . import cleanup
from .diagnosis import RankEnd, listed, signal_name
from .rank import Rank
from .signals import Signals

# After a failure nothing can be saved, since a save needs all ranks. So this is not launch.grace.
HALT_GRACE = 5
# A process in uninterruptible sleep survives SIGKILL; we cannot wait for it for ever.
KILL_PATIENCE = 10
CENSUS_EVERY = 5


class RankGroup:
    def __init__(
        self, ranks: list[Rank], store: tuple[str, int], grace: float, say: Callable[[str], None]
    ) -> None:
        self._say = say
        self.all = ranks
        self._store, self._grace = store, grace
        self._kill_at = float("inf")
        self._killed = self._stopping = self._halting = False
        self._owed: set[tuple[Rank, int]] = set()
        self._pids: set[int] = set()
        self._next_census = 0.0

    @property
    def alive(self) -> list[Rank]:
        return [rank for rank in self.all if rank.alive]

    @property
    def done(self) -> bool:
        return not self.alive or running_time.now() > self._kill_at + KILL_PATIENCE

    @property
    def trouble(self) -> str:
        failed = [end for rank in self.all if (end := rank.outcome()) and end.failed]
        if failed:
            return "echo" if all(end.is_echo for end in failed) else "failure"
        return "failure" if any(rank.process.returncode for rank in self.all) else ""

    @property
    def stuck(self) -> bool:
        return all(
            (rank.ending and rank.ending.lingers) or (rank.waited or 0) > HALT_GRACE
            for rank in self.alive
        )

    def poll(self) -> None:
        for rank in self.all:
            rank.poll()
        cleanup.reap_orphans([rank.process.pid for rank in self.alive])
        now = running_time.now()
        if now > self._next_census:
            self._next_census = now + CENSUS_EVERY
            self._pids |= {process.pid for process in cleanup.descendants()}
        for rank, number in list(self._owed):
            if rank.handles(number):
                rank.send(number)
                self._owed.remove((rank, number))
        if now >= self._kill_at and not self._killed:
            self._killed = True
            for rank in self.alive:
                rank.mark_halted()
                rank.send(signal.SIGKILL)

    def pass_on(self, number: int) -> None:
        """A rank gets the signal once it has a handler; without one it would die unsaved."""
        self._owed |= {(rank, number) for rank in self.alive}
        deaf = [rank.number for rank in self.alive if not rank.handles(number)]
        self.poll()
        name = signal_name(number)
        if deaf:
            self._say(
                f"{name} is held back from {listed('rank', deaf)} until the script handles it"
            )
        else:
            self._say(f"passed {name} on to the ranks")

    def obey(self, signals: Signals) -> None:
        if signals.kill:
            self._kill_at = min(self._kill_at, running_time.now())
        if signals.stop and not self._stopping:
            self._stopping = True
            self._kill_at = min(self._kill_at, running_time.now() + self._grace)
            self._signal_all(signals.stop)
            again = "; Ctrl-C again kills them now" if signals.stop == signal.SIGINT else ""
            self._say(
                f"{signal_name(signals.stop)}: the ranks have {self._grace:g} s "
                f"(launch.grace) to save and exit{again}"
            )

    def halt(self, reason: str) -> None:
        if reason == "stuck":
            self._kill_at = min(self._kill_at, running_time.now())
        if self._halting or self._stopping:
            return
        self._halting = True
        if reason == "hang":
            if [rank for rank in self.all if rank.request_stack()]:
                time.sleep(0.5)
            self.poll()
            for rank in self.alive:
                rank.log_stack()
        for rank in self.alive:
            rank.mark_halted()
        self._kill_at = running_time.now() + min(self._grace, HALT_GRACE)
        self._signal_all(signal.SIGTERM)

    def close(self) -> list[RankEnd]:
        self.sweep()
        cleanup.reap_orphans([rank.process.pid for rank in self.alive])
        return [rank.close() for rank in self.all]

    def sweep(self) -> None:
        self._pids |= cleanup.end_processes(cleanup.descendants)
        cleanup.remove_shared_memory(self._store, self._pids)

    def _signal_all(self, number: int) -> None:
        for rank in self.alive:
            # One that has failed is on its way out, through its exit handlers.
            if rank.ending and rank.ending.status:
                continue
            if rank.starting:
                # It has nothing to save, and would answer SIGINT with a traceback.
                rank.mark_halted()
            rank.send(signal.SIGTERM if rank.starting else number)
            if rank.frozen:
                rank.send(signal.SIGCONT)
