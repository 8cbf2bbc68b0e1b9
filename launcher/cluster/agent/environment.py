"""The ranks' command and the variables that we add to torch elastic's."""

import os
import shlex

from ... import boot
from ...config.plan import Job
from ..placement import Placement

LOOPBACK = "127.0.0.1"
LOOPBACK_ONLY = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def rank_command() -> list[str]:
    return boot.command("worker.main")


def node_environment(job: Job, placement: Placement) -> dict[str, str]:
    threads = max(1, len(os.sched_getaffinity(0)) // placement.nproc_per_node)
    defaults = {
        "OMP_NUM_THREADS": str(threads),
        # What a killed rank had buffered would be missing from its log.
        "PYTHONUNBUFFERED": "1",
        **(LOOPBACK_ONLY if placement.nnodes == 1 else {}),
    }
    unset = {name: value for name, value in defaults.items() if name not in os.environ}
    return {**unset, **job.plan.config.launch.env}


def describe_ranks(job: Job, placement: Placement, variables: dict[str, str]) -> str:
    """What a dry run prints. Values from `launch.env` may be secrets, and are left out."""
    hidden = job.plan.config.launch.env
    alone = placement.nnodes == 1
    slots, node = placement.nproc_per_node, placement.node_rank
    shared = {
        "MASTER_ADDR": LOOPBACK if alone or not placement.endpoint else placement.endpoint[0],
        "MASTER_PORT": "(a free port)",
        "WORLD_SIZE": str(slots * placement.nnodes),
        "LOCAL_WORLD_SIZE": str(slots),
        "GROUP_RANK": str(node),
        **{k: "(from launch.env)" if k in hidden else v for k, v in variables.items()},
    }
    script = shlex.join([*(["-m"] if job.is_module else []), job.script, *job.arguments])
    lines = [f"node {node} of {placement.nnodes} would run {script} with"]
    lines += [f"  {name}={value}" for name, value in shared.items()]
    if placement.endpoint and not alone:
        host, port = placement.endpoint
        lines.append(
            f"after meeting the other nodes at {host}:{port}, and if all have {slots} slots,"
        )
    lines.append("in these processes:")
    command = shlex.join(rank_command())
    lines += [f"  RANK={node * slots + i} LOCAL_RANK={i} {command}" for i in range(slots)]
    return "\n".join(lines)
