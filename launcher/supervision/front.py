"""The front process on one node: it starts the agent, passes signals on, and outlives it.

Each of the two cleans up if the other is killed.
"""

import contextlib
import math
import os
import secrets
import signal
import socket
import subprocess
from dataclasses import asdict
from pathlib import Path
from typing import Any

from .. import boot
from ..config.plan import Job, Placement
from ..console import say, take_held, warn
from ..runs.cause import Cause, record_end
from ..runs.directory import RunDirectory
from ..runtime import running_time
from . import cleanup, cores
from .control import Sender, read_messages
from .diagnosis import explain_stop, signal_name
from .rank_variables import describe_ranks, headline, node_variables
from .signals import HANDLED, Signals, on_signals

# How much longer than the ranks' own limit an agent may take to stop, before we kill it.
AGENT_PATIENCE = 15


def run_node(job: Job, placement: Placement, *, dry_run: bool = False) -> int:
    """Run this node's share of the job, and return the job's exit status."""
    cores.shares(job.plan.config.launch, placement.nproc_per_node)  # for its refusal
    notes = take_held()
    if dry_run:
        for line in headline(placement, placement.nproc_per_node * placement.nnodes), *notes:
            say(line)
        print(describe_ranks(job, placement))
        return 0
    _fill_standard_streams()
    token, signals, deadline = secrets.token_hex(8), Signals(), math.inf
    ours, agents_end = socket.socketpair()
    control = Sender(ours.makefile("wb"))
    control.send(job=job.to_json(), placement=asdict(placement), token=token, notes=notes)

    def pass_on(number: int) -> None:
        nonlocal deadline
        signals.receive(number)
        if signals.stop:
            grace = 0 if signals.kill else job.plan.config.launch.grace
            deadline = min(deadline, running_time.now() + grace + AGENT_PATIENCE)
        control.send(signal=signal.SIGKILL if signals.kill else number)

    with ours, contextlib.closing(control), on_signals(pass_on):
        with agents_end:
            variables = {**os.environ, **node_variables(job, placement), cleanup.MARK: token}
            agent = _start_agent(agents_end, variables)
        facts: dict[str, Any] = {}
        for message in read_messages(ours.fileno(), lambda _: running_time.now() > deadline):
            facts |= message
        with contextlib.suppress(subprocess.TimeoutExpired):
            agent.wait(1)
        agent.kill()
        agent.wait()
        if "status" in facts:
            return facts["status"]
        return _clean_up_after(agent.returncode, facts, token, placement, signals)


def _fill_standard_streams() -> None:
    """After `>&-`, the next file that anyone opens would be taken for stdout."""
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        try:
            os.fstat(descriptor)
        except OSError:
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)
            if name == "stdout":
                warn("stdout is closed. The job goes on; its output is in the logs.")


def _start_agent(
    control_socket: socket.socket, environment: dict[str, str]
) -> subprocess.Popen[bytes]:
    # Blocked until the agent has its handlers: a scheduler signals every process of a job.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, HANDLED)
    try:
        return subprocess.Popen(
            boot.command("supervision.agent_process", str(control_socket.fileno())),
            env=environment,
            pass_fds=[control_socket.fileno()],
            start_new_session=True,
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _clean_up_after(
    code: int, facts: dict[str, Any], token: str, placement: Placement, signals: Signals
) -> int:
    pids = cleanup.end_processes(lambda: cleanup.marked(token))
    cleanup.remove_shared_memory(facts.get("store"), pids | set(facts.get("pids", ())))
    cleanup.remove_temp_dir(facts.get("temp_dir"))
    host = socket.gethostname()
    if signals.stop:
        cause = explain_stop(signals.stop)
    else:
        fate = f"was killed by {signal_name(-code)}" if code < 0 else f"exited with status {code}"
        status = 128 - code if code < 0 else code or 1
        cause = Cause("launcher", status, f"the launcher's agent on {host} {fate}", host)
    if "run_dir" in facts:
        record_end(
            RunDirectory(Path(facts["run_dir"])), facts["attempt"], placement.node_rank, cause
        )
    say(cause.render())
    return cause.status
