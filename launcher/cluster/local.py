"""The last step of every way in: a job's launch settings become this node's Placement."""

import os
import socket
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..config.plan import Job, Plan
from ..config.settings import Setting
from ..console import say
from ..errors import Refusal
from .agent.network import is_loopback
from .compiler import require_compiler
from .devices import CPU_RANKS, gpu_count
from .placement import Placement

DEFAULT_PORT = 29500


def given(job: Job, name: str) -> Setting | None:
    """The `launch` setting of this name, if someone gave it a value."""
    setting = job.plan.settings.get(("launch", name))
    return setting if setting and setting.explicit and not setting.fallback else None


def forced(job: Job, name: str) -> Any:
    """The value that a flag or --set gave to this `launch` key, or None."""
    setting = given(job, name)
    return setting.value if setting and setting.forced else None


def allocate(job: Job, source: str, *, quiet: bool = False, **values: Any) -> Job:
    """Take `launch` values from a scheduler. They beat a file's, and flags beat them."""
    settings = dict(job.plan.settings)
    for name, value in values.items():
        if value is None:
            continue
        old, new = given(job, name), Setting(value, source)
        winner, loser = (old, new) if old and old.forced else (new, old)
        if loser and loser.value != winner.value and not quiet:
            say(f"launch.{name}: {winner} overrides {loser}")
        settings["launch", name] = winner
    return replace(job, plan=Plan(settings))


def rank_environment(job: Job) -> Mapping[str, str]:
    return {**os.environ, **job.plan.config.launch.env}


def parse_endpoint(text: str) -> tuple[str, int]:
    host, colon, port = text.rpartition(":")
    if not colon or text.endswith("]"):
        host, port = text, str(DEFAULT_PORT)
    bare_ipv6 = ":" in host and not host.startswith("[")
    if not host or bare_ipv6 or not port.isdecimal() or not 0 < int(port) < 65536:
        raise Refusal(
            f"The rendezvous endpoint {text!r} is not HOST:PORT. Give node 0's address and a port "
            "from 1 to 65535, as in node0:29500 or [fd00::1]:29500."
        )
    return host.strip("[]"), int(port)


def format_endpoint(host: str, port: int | str) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def listen(port: int, host: str = "") -> socket.socket:
    """A server on all addresses, since our own name may resolve to 127.0.1.1 for us alone."""
    if is_loopback(host) and ":" not in host:
        return socket.create_server((host, port))
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("", port))


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return probe.getsockname()[1]


def place(job: Job, hosts: tuple[str, ...] = ()) -> Placement:
    """Where this node stands, once it is known that it can run its ranks."""
    environ = rank_environment(job)
    gpus = gpu_count(environ)
    nproc, nnodes, rank, endpoint = (
        given(job, name) for name in ("nproc_per_node", "nnodes", "node_rank", "rdzv_endpoint")
    )
    if nproc and 0 < gpus < nproc.value:
        raise Refusal(
            f"launch.nproc_per_node is {nproc}, but this node has {gpus} visible GPU(s). "
            f"Use --nproc-per-node {gpus}, or leave it unset."
        )
    ranks = nproc.value if nproc else gpus or CPU_RANKS
    nodes = nnodes.value if nnodes else 1
    if rank and rank.value >= nodes:
        raise Refusal(
            f"launch.node_rank is {rank}, but the job has {nodes} node(s), counted from 0. "
            "Give every node the same --nnodes and a --node-rank below it."
        )
    if nodes == 1:
        placement = Placement(ranks)
    elif rank and endpoint:
        placement = Placement(ranks, nodes, rank.value, parse_endpoint(endpoint.value), hosts)
    else:
        wanted = {"--node-rank R": rank, "--rdzv-endpoint HOST:PORT": endpoint}
        raise Refusal(
            f"launch.nnodes is {nnodes}, but nothing says where the other nodes are. Add "
            f"{' and '.join(flag for flag, value in wanted.items() if not value)} on each node, "
            "give a --hostfile, or use Slurm (mylaunch submit). For this node alone: --nnodes 1."
        )
    require_compiler(job.plan.config, gpus, environ)
    return placement


def run_here(job: Job, hosts: tuple[str, ...] = (), *, dry_run: bool = False) -> int:
    placement = place(job, hosts)
    if threads := _threads_on_shared_machine(placement, os.environ):
        os.environ.setdefault("OMP_NUM_THREADS", str(threads))
    from .node import run_node

    return run_node(job, placement, dry_run=dry_run)


def _threads_on_shared_machine(placement: Placement, environ: Mapping[str, str]) -> int | None:
    """A rank's threads where not all visible cores are this node's."""
    cores = visible = len(os.sched_getaffinity(0))
    if (allocated := environ.get("SLURM_CPUS_ON_NODE", "")).isdecimal():
        cores = min(cores, int(allocated))
    elif placement.endpoint and is_loopback(placement.endpoint[0]):
        cores //= placement.nnodes
    return max(1, cores // placement.nproc_per_node) if cores < visible else None
