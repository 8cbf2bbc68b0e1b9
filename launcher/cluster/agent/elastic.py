"""Plugs a Member into torch elastic, which assigns the ranks, starts them and restarts them."""

import logging
import os
from typing import Any

from torch.distributed import PrefixStore
from torch.distributed.elastic.agent.server.api import RunResult, WorkerSpec, WorkerState
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.events import Event, EventSource
from torch.distributed.elastic.multiprocessing import LogsDest, LogsSpecs
from torch.distributed.elastic.rendezvous import (
    RendezvousHandler,
    RendezvousInfo,
    RendezvousStoreInfo,
)

from ...runs.agreement import agree, node_facts
from . import network
from .environment import rank_command
from .member import Member
from .team import TICK


def run(member: Member, job_file: str, temp_dir: str | None) -> None:
    """Return when the last attempt is decided."""
    # Its log would tell the story a second time, with less in it.
    logging.disable(logging.CRITICAL)
    program, *arguments = rank_command()
    spec = WorkerSpec(
        role="default",
        local_world_size=member.placement.nproc_per_node,
        rdzv_handler=FixedOrder(member),
        entrypoint=program,
        args=tuple(arguments),
        max_restarts=member.launch.max_restarts,
        monitor_interval=TICK,
    )
    Agent(spec, Pipes(member, job_file, temp_dir), member).run()


class FixedOrder(RendezvousHandler):
    """Node R is always group rank R. The c10d rendezvous would choose an order of its own."""

    def __init__(self, member: Member) -> None:
        self._member = member

    def next_rendezvous(self) -> RendezvousInfo:
        member, team = self._member, self._member.team
        member.join()
        node, nnodes = member.placement.node_rank, member.placement.nnodes
        store = PrefixStore("mylaunch/nodes", team.ranks_store())
        if nnodes > 1:
            timeout = network.STORE_TIMEOUT.total_seconds()
            agree(store, node, nnodes, team.state.host, node_facts(member.job), timeout)
        address = RendezvousStoreInfo(team.endpoint[0], team.orders.port)
        return RendezvousInfo(store, node, nnodes, address)

    @property
    def use_agent_store(self) -> bool:
        return True

    def get_backend(self) -> str:
        return "mylaunch"

    def get_run_id(self) -> str:
        return self._member.run_name

    def num_nodes_waiting(self) -> int:
        return 0

    def is_closed(self) -> bool:
        return False

    def set_closed(self) -> None:
        pass

    def shutdown(self) -> bool:
        return True


class Pipes(LogsSpecs):
    """Where ranks write. Elastic's own tee reads whole lines, so no progress bar would draw."""

    def __init__(self, member: Member, job_file: str, temp_dir: str | None) -> None:
        super().__init__()
        self._member, self._job_file, self._temp_dir = member, job_file, temp_dir

    def reify(self, envs: dict[int, dict[str, str]]) -> LogsDest:
        places = LogsDest()
        for local_rank, env in envs.items():
            rank, variables = self._member.prepare(int(env["RANK"]), local_rank, self._temp_dir)
            env.update(variables, MYLAUNCH_JOB=self._job_file)
            places.stdouts[local_rank] = rank.stdout.path
            places.stderrs[local_rank] = rank.stderr.path
            places.error_files[local_rank] = os.devnull
        self._member.announce(int(envs[0]["WORLD_SIZE"]))
        return places

    @property
    def root_log_dir(self) -> str:
        return os.devnull


class Agent(LocalElasticAgent):
    """Leaves it to the Member when an attempt is over.

    Elastic would decide node by node, stop the other ranks before we know why one failed, and
    restart after a config error too.
    """

    def __init__(self, spec: WorkerSpec, pipes: Pipes, member: Member) -> None:
        super().__init__(spec, pipes)
        self._member = member

    def _start_workers(self, worker_group: Any) -> dict[int, Any]:
        # A launcher that replaces a lost one learns the count from the others.
        self._remaining_restarts = worker_group.spec.max_restarts - self._member.restarts
        pids = super()._start_workers(worker_group)
        handlers = self._pcontext.subprocess_handlers
        self._member.started([handlers[local_rank].proc for local_rank in sorted(handlers)])
        return pids

    def _monitor_workers(self, worker_group: Any) -> RunResult:
        if not self._member.step():
            return RunResult(WorkerState.HEALTHY)
        self._remaining_restarts = int(self._member.retry)
        if self._member.cause:
            return RunResult(WorkerState.FAILED)
        ranks = [worker.global_rank for worker in worker_group.workers]
        return RunResult(WorkerState.SUCCEEDED, dict.fromkeys(ranks))

    def _shutdown(self, *args: Any, **kwargs: Any) -> None:
        """The Member has ended the ranks by now."""
        self._pcontext: Any = None

    def _exit_barrier(self) -> None:
        """No attempt is decided before all nodes have ended."""

    def _construct_event(self, *args: Any, **kwargs: Any) -> Event:
        """Nobody reads the events, and each would cost a DNS query."""
        return Event("mylaunch", EventSource.AGENT)
