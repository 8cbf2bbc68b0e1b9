"""The front process on one node: it starts the agent, passes signals on, and outlives it.

Each of the two cleans up if the other is killed. See the `agent` package for the rest.
"""

import contextlib
import json
import os
import secrets
import select
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from .. import boot
from ..config.plan import Job
from ..console import say, warn
from ..runs.cause import Cause, record_end
from ..runs.diagnosis import explain_stop, signal_name
from ..runs.directory import RunDirectory
from .agent import cleanup
from .agent.environment import describe_ranks, node_environment
from .agent.signals import HANDLED, Signals, signals_to_handle
from .placement import Placement

# How much longer than the ranks' own limit an agent may take to stop, before we kill it.
AGENT_PATIENCE = 15


def run_node(job: Job, placement: Placement, *, dry_run: bool = False) -> int:
    """Run this node's share of the job, and return the job's exit status."""
    variables = node_environment(job, placement)
    if dry_run:
        print(describe_ranks(job, placement, variables))
        return 0
    _fill_standard_streams()
    token = secrets.token_hex(8)
    line, agents_end = socket.socketpair()
    with line, _catching_signals() as caught:
        with agents_end:
            agent = _start_agent(agents_end, {**os.environ, **variables, cleanup.MARK: token})
        request = {"job": job.to_json(), "placement": asdict(placement), "token": token}
        with contextlib.suppress(OSError):
            line.sendall(json.dumps(request, default=str).encode() + b"\n")
        signals = Signals()
        facts = _follow(line, caught, signals, job.plan.config.launch.grace)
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


def _start_agent(line: socket.socket, environment: dict[str, str]) -> subprocess.Popen[bytes]:
    # Blocked until the agent has its handlers: a scheduler signals every process of a job.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, HANDLED)
    try:
        return subprocess.Popen(
            boot.command("cluster.agent.main", str(line.fileno())),
            env=environment,
            pass_fds=[line.fileno()],
            start_new_session=True,
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@contextlib.contextmanager
def _catching_signals() -> Iterator[int]:
    """Yield a pipe with one byte for each signal."""
    caught, write_end = os.pipe()
    previous = {}
    if threading.current_thread() is threading.main_thread():
        for number in signals_to_handle():
            previous[number] = signal.signal(number, lambda n, _: os.write(write_end, bytes([n])))
    try:
        yield caught
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        os.close(caught)
        os.close(write_end)


def _follow(line: socket.socket, caught: int, signals: Signals, grace: float) -> dict[str, Any]:
    """Pass signals on until the agent ends, and return what it told us about the job."""
    heard = b""
    deadline = float("inf")
    with contextlib.suppress(ConnectionError):
        while time.monotonic() < deadline:
            # With a time-out, since a signal that another thread takes does not wake this one.
            ready = select.select([line.fileno(), caught], [], [], 0.5)[0]
            if line.fileno() in ready:
                if not (more := line.recv(65536)):
                    break
                heard += more
            elif ready:
                signals.receive(number := os.read(caught, 1)[0])
                if signals.stop:
                    limit = AGENT_PATIENCE + (0 if signals.kill else grace)
                    deadline = min(deadline, time.monotonic() + limit)
                with contextlib.suppress(OSError):
                    line.sendall(b"%d\n" % (signal.SIGKILL if signals.kill else number))
    lines = heard.split(b"\n")[:-1]
    return {name: value for text in lines for name, value in json.loads(text).items()}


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
