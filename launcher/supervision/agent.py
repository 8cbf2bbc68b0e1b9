"""The agent: one node's part in a job, attempt by attempt."""

import os
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path

from ..config.agreement import node_facts
from ..config.plan import Job, Placement
from ..console import say
from ..runs.cause import Cause, record_end
from ..runs.directory import RUNS, RunDirectory, new_run_name
from . import cores
from .diagnosis import explain_stop, listed
from .network import allow_open_files
from .output import Screen, console_prefixes
from .rank import Rank
from .rank_group import RankGroup
from .rank_variables import (
    JOB_VARIABLE,
    headline,
    job_file,
    scheduler_variables,
    torchrun_variables,
)
from .rendezvous import TICK, Rendezvous
from .signals import Signals


class Agent:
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
        self.rendezvous = Rendezvous(self.launch, placement, token, self.signals)
        self.ranks: RankGroup | None = None
        self.cause: Cause | None = None
        self.retry = False
        self.restarts = 0
        self.abandoned = False
        self.run_name = ""
        # What the front process had to say. It follows the job's first line.
        self.notes: list[str] = []
        self._screens, self._tell_front = screens, tell_front
        self._run = RunDirectory(Path(self.launch.run_dir)) if self.launch.run_dir else None
        self._opened = False
        self._attempt = max(self._run.attempts(), default=-1) + 1 if self._run else 0
        self._passed_on: dict[str, int] = {}

    def run(self, temp_dir: str | None) -> None:
        """Return when the last attempt is decided."""
        if warning := allow_open_files(self.placement.nnodes * self.placement.nproc_per_node):
            self.notes.append(f"warning: {warning}")
        self.rendezvous.connect()
        job_path = job_file(self.job)
        while True:
            self._join()
            self._start_ranks(job_path, temp_dir)
            while not self._step():
                time.sleep(TICK)
            if not self.retry:
                return

    def _join(self) -> None:
        orders = self.rendezvous.join(self._attempt, self.restarts)
        self._attempt, self.restarts = orders.attempt, orders.restarts
        self.run_name = orders.run_name
        run = self._open_run()
        self._tell_front(
            run_dir=str(run.path), attempt=self._attempt, store=self.rendezvous.ranks_address
        )
        self.rendezvous.compare(node_facts(self.job))

    def _start_ranks(self, job_path: str, temp_dir: str | None) -> None:
        run, slots, node = (
            self._open_run(),
            self.rendezvous.orders.slots,
            self.rendezvous.state.node,
        )
        numbers = range(sum(slots[:node]), sum(slots[: node + 1]))
        if not self.restarts:
            self.rendezvous.narrate(headline(self.placement, sum(slots)))
            self._say_notes()
            where = f"on {self.rendezvous.state.host}; run directory: {run.path}"
            self.rendezvous.narrate(f"starting {listed('rank', numbers)} of {sum(slots)} {where}")
        shared = {
            **os.environ,
            **self.rendezvous.network_variables(),
            "TORCHELASTIC_RESTART_COUNT": str(self.restarts),
            "TORCHELASTIC_MAX_RESTARTS": str(self.launch.max_restarts),
            "TORCHELASTIC_RUN_ID": self.launch.rdzv_id or self.run_name,
            "ROLE_NAME": self.launch.role,
            "MYLAUNCH_RUN_NAME": self.run_name,
            "MYLAUNCH_RUN_DIR": str(run.path),
            "MYLAUNCH_ATTEMPT": str(self._attempt),
            JOB_VARIABLE: job_path,
        }
        started, shares = [], cores.shares(self.launch, len(numbers))
        for local_rank, number in enumerate(numbers):
            folder = run.rank_dir(number, self._attempt)
            prefixes = console_prefixes(self.launch, local_rank, number)
            rank = Rank(
                number, folder, self._screens, prefixes, not local_rank, self.launch.timeout
            )
            own = torchrun_variables(slots, node, local_rank, self.rendezvous.ranks_address)
            rank.start(shared | own | scheduler_variables(own), temp_dir)
            if shares:
                os.sched_setaffinity(rank.process.pid, shares[local_rank])
            started.append(rank)
        store = self.rendezvous.ranks_address
        self.ranks = RankGroup(started, store, self.launch.grace, self.rendezvous.narrate)
        self._tell_front(pids=[rank.process.pid for rank in started])

    def _step(self) -> bool:
        """Poll the ranks once, and act on node 0's orders. True once the attempt is decided."""
        self._pause_if_front_is_gone()
        if self.ranks:
            self._watch(self.ranks)
        self._pause_if_front_is_gone()
        orders, lost = self.rendezvous.exchange(), self.rendezvous.head_lost()
        ours = orders.round == self.rendezvous.state.round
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
            self.rendezvous.reconnect()
        else:
            return False
        return True

    def fail(self, cause: Cause) -> None:
        """End the job, for a reason that is not a rank's."""
        if self.rendezvous.state.phase != "running":
            self._conclude(cause, False)
            return
        if self.ranks:
            self.ranks.sweep()
            self.ranks = None
        self.rendezvous.post(phase="ended", error=cause, trouble="failure")
        while not self._step():
            time.sleep(TICK)

    def record(self, cause: Cause | None) -> None:
        record_end(self._open_run(), self._attempt, max(self.rendezvous.state.node, 0), cause)

    def _watch(self, ranks: RankGroup) -> None:
        ranks.poll()
        busy = (f"rank {rank.number} is {rank.busy}" for rank in ranks.all if rank.busy)
        waited = max(rank.waited or 0 for rank in ranks.all)
        self.rendezvous.post(
            trouble=ranks.trouble,
            stuck=ranks.stuck,
            busy=next(busy, None),
            waited=waited,
            stood_still=max((rank.stood_still for rank in ranks.alive), default=0),
            working=any(rank.working for rank in ranks.all),
            collectives=sum(rank.sample.collectives for rank in ranks.all),
            asked_timeout=max(rank.sample.asked_timeout for rank in ranks.all),
            places=[(rank.number, rank.place) for rank in ranks.alive],
        )
        if ranks.done:
            self.rendezvous.post(
                phase="ended", ends=ranks.close(), busy=None, waited=0, working=False, places=[]
            )
            self.ranks = None

    def _conclude(self, cause: Cause | None, retry: bool) -> None:
        self.cause, self.retry = cause, retry
        self._say_notes()
        # A job that never started must not become the last attempt of a directory in use.
        if self._opened or (cause and cause.kind == "join" and cause.status != 2):
            self.record(cause)
        if cause:
            from_node_0 = cause in (self.rendezvous.orders.cause, self.rendezvous.orders.abort)
            (self.rendezvous.narrate if from_node_0 else say)(cause.render())
        if retry:
            self._attempt += 1
            self.restarts += 1
            self.rendezvous.narrate(
                f"restart {self.restarts} of {self.launch.max_restarts}: the script starts again "
                "from its first line. A Trainer resumes; any other script has to by itself"
            )

    def _say_notes(self) -> None:
        while self.notes:
            say(self.notes.pop(0))

    def _open_run(self) -> RunDirectory:
        # Node 0 names it, so that nodes with one file system share one directory.
        self._run = self._run or RunDirectory(
            Path(self.launch.log_dir or RUNS, self.run_name or new_run_name())
        )
        if not self._opened:
            if self.placement.nnodes == 1:
                self._lock = self._run.claim()
            self._opened = True
            self._run.write_manifest(self.job, self.placement.nnodes)
        return self._run

    def _pause_if_front_is_gone(self) -> None:
        """Once the front process is gone we kill the ranks, and must not report them as failed."""
        if self.abandoned:
            threading.Event().wait()
