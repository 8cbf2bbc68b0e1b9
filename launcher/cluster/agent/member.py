"""One node's part in a job, attempt by attempt. torch elastic calls these steps (elastic.py)."""

import signal
import subprocess
import threading
import time
from collections.abc import Callable
from pathlib import Path

from ...config.plan import Job
from ...console import say
from ...runs import channel
from ...runs.cause import Cause, record_end
from ...runs.diagnosis import explain_stop, listed
from ...runs.directory import RUNS, RunDirectory, new_run_name
from ..placement import Placement
from .output import Screen
from .rank import Rank
from .ranks import Ranks
from .signals import Signals
from .team import TICK, Team


class Member:
    def __init__(
        self,
        job: Job,
        placement: Placement,
        token: str,
        screens: tuple[Screen, Screen],
        tell_front: Callable[..., None],
    ) -> None:
        self.job, self.placement, self.launch = job, placement, job.plan.config.launch
        self.signals = Signals()
        self.team = Team(self.launch, placement, token, self.signals)
        self.ranks: Ranks | None = None
        self.cause: Cause | None = None
        self.retry = False
        self.restarts = 0
        self.abandoned = False
        self.run_name = ""
        self._screens, self._tell_front = screens, tell_front
        self._run = RunDirectory(Path(self.launch.run_dir)) if self.launch.run_dir else None
        self._opened = False
        self._attempt = max(self._run.attempts(), default=-1) + 1 if self._run else 0
        self._passed_on: dict[str, int] = {}
        self._prepared: list[Rank] = []

    def join(self) -> None:
        orders = self.team.join(self._attempt, self.restarts)
        self._attempt, self.restarts, self.run_name = (
            orders.attempt,
            orders.restarts,
            orders.run_name,
        )
        store = (self.team.endpoint[0], orders.port)
        self._tell_front(run_dir=str(self._open_run().path), attempt=self._attempt, store=store)

    def prepare(
        self, number: int, local_rank: int, temp_dir: str | None
    ) -> tuple[Rank, dict[str, str]]:
        """A rank's pipes and logs, and the variables that lead it to them."""
        run = self._open_run()
        interval = min(max(self.launch.timeout / 10, 0.1), 1)
        rank = Rank(
            number, run.rank_dir(number, self._attempt), self._screens, not local_rank, interval
        )
        self._prepared.append(rank)
        return rank, {
            **self.team.network_variables(),
            "MYLAUNCH_RUN_DIR": str(run.path),
            "MYLAUNCH_ATTEMPT": str(self._attempt),
            channel.VARIABLE: rank.channel(temp_dir),
        }

    def announce(self, world_size: int) -> None:
        if not self.restarts:
            ranks = listed("rank", (rank.number for rank in self._prepared))
            where = f"on {self.team.state.host}; run directory: {self._open_run().path}"
            self.team.narrate(f"starting {ranks} of {world_size} {where}")

    def started(self, processes: list[subprocess.Popen[bytes]]) -> None:
        for rank, process in zip(self._prepared, processes, strict=True):
            rank.process = process
        store = (self.team.endpoint[0], self.team.orders.port)
        self.ranks, self._prepared = (
            Ranks(self._prepared, store, self.launch.grace, self.team.narrate),
            [],
        )
        self._tell_front(pids=[process.pid for process in processes])

    def step(self) -> bool:
        """Look after the ranks for a moment. True once the attempt is decided."""
        self._stand_back_if_abandoned()
        if self.ranks:
            self._watch(self.ranks)
        self._stand_back_if_abandoned()
        orders, lost = self.team.exchange(), self.team.head_lost()
        ours = orders.round == self.team.state.round
        if self.ranks:
            self.ranks.obey(self.signals)
            for name, count in self.signals.counts.items():
                if count > self._passed_on.get(name, 0):
                    self._passed_on[name] = count
                    self.ranks.pass_on(signal.Signals[name])
            if lost or orders.halt or orders.decided:
                self.ranks.halt(orders.halt if ours else "failure")
            return False
        if ours and orders.decided:
            self._conclude(orders.cause, orders.retry)
        elif self.signals.stop and (lost or self.signals.kill):
            self._conclude(explain_stop(self.signals.stop), False)
        elif lost:
            self._conclude(lost, self.restarts < self.launch.max_restarts)
            self.team.reconnect()
        else:
            return False
        return True

    def fail(self, cause: Cause) -> None:
        """End the job, for a reason that is not a rank's."""
        if self.team.state.phase != "running":
            self._conclude(cause, False)
            return
        if self.ranks:
            self.ranks.sweep()
            self.ranks = None
        self.team.post(phase="ended", error=cause, trouble="failure")
        while not self.step():
            time.sleep(TICK)

    def record(self, cause: Cause | None) -> None:
        record_end(self._open_run(), self._attempt, self.placement.node_rank, cause)

    def _watch(self, ranks: Ranks) -> None:
        ranks.poll()
        busy = (f"rank {rank.number} is {rank.busy}" for rank in ranks.all if rank.busy)
        waited = max(rank.waited or 0 for rank in ranks.all)
        self.team.post(
            trouble=ranks.trouble, stuck=ranks.stuck, busy=next(busy, None), waited=waited
        )
        if ranks.done:
            self.team.post(phase="ended", ends=ranks.close(), busy=None, waited=0)
            self.ranks = None

    def _conclude(self, cause: Cause | None, retry: bool) -> None:
        self.cause, self.retry = cause, retry
        # A job that never started must not become the last attempt of a directory in use.
        if self._opened or (cause and cause.kind == "join" and cause.status != 2):
            self.record(cause)
        if cause:
            from_node_0 = cause in (self.team.orders.cause, self.team.orders.abort)
            (self.team.narrate if from_node_0 else say)(cause.render())
        if retry:
            self._attempt += 1
            self.restarts += 1
            self.team.narrate(
                f"restart {self.restarts} of {self.launch.max_restarts}: the script starts again "
                "from its first line, and has to resume from its last checkpoint by itself"
            )

    def _open_run(self) -> RunDirectory:
        # Node 0 names it, so that nodes with one file system share one directory.
        self._run = self._run or RunDirectory(RUNS / (self.run_name or new_run_name()))
        if not self._opened:
            if self.placement.nnodes == 1:
                self._run.claim()
            self._opened = True
            self._run.write_manifest(self.job, self.placement.nnodes)
        return self._run

    def _stand_back_if_abandoned(self) -> None:
        """The main thread is then killing the ranks, which must not count as their failure."""
        if self.abandoned:
            threading.Event().wait()
