"""The command of a rank, and its environment."""

import json
import os
import shlex
from typing import Any

from .. import boot
from ..config.plan import Job, Placement
from ..runtime.host_memory import RANKS_VARIABLE
from . import cores
from .network import LOOPBACK, LOOPBACK_ONLY

JOB_VARIABLE = "MYLAUNCH_JOB"
GPUS_VARIABLE = "MYLAUNCH_GPUS"
# Each has the rank, the size, the local rank and the local size.
MPI_VARIABLES = (
    tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)
RANK_COMMAND = boot.command("worker")


def job_file(job: Job) -> str:
    """The path for JOB_VARIABLE. It is in memory: the job may hold secrets, and a disk may be full.

    The file lasts as long as this process, also through an exec.
    """
    descriptor = os.memfd_create("mylaunch-job", 0)
    with open(descriptor, "w", closefd=False) as file:
        json.dump(job.to_json(), file)
    return f"/proc/{os.getpid()}/fd/{descriptor}"


def node_variables(job: Job, placement: Placement) -> dict[str, str]:
    launch, ranks = job.plan.config.launch, placement.nproc_per_node
    shares = cores.shares(launch, ranks)
    threads = max(1, min([cores.usable() // ranks, *map(len, shares)]))
    defaults = {
        "OMP_NUM_THREADS": str(threads),
        # What a killed rank had buffered would be missing from its log.
        "PYTHONUNBUFFERED": "1",
        **(LOOPBACK_ONLY if placement.nnodes == 1 else {}),
    }
    unset = {name: value for name, value in defaults.items() if name not in os.environ}
    known = {GPUS_VARIABLE: placement.gpus, RANKS_VARIABLE: ranks * placement.launchers_on_host}
    return {**unset, **{name: str(value) for name, value in known.items()}, **launch.env}


def headline(placement: Placement, ranks: int) -> str:
    """A job's first line."""
    nodes = len(set(placement.hosts)) or placement.nnodes
    counts = [(nodes, "node"), (ranks, "rank"), *([(ranks, "GPU")] if placement.gpus else [])]
    words = [f"{count} {noun}{'s' * (count > 1)}" for count, noun in counts]
    return f"{', '.join(words + ['0 GPUs'] * (not placement.gpus))}, from {placement.source}"


def scheduler_variables(own: dict[str, str]) -> dict[str, str]:
    """A task's numbers in Slurm's and MPI's variables would be the same for all its ranks."""
    values = [own[name] for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")]
    sets = (*MPI_VARIABLES, ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID"))
    present = (names for names in sets if names[0] in os.environ)
    return {name: value for names in present for name, value in zip(names, values, strict=False)}


def torchrun_variables(
    slots: list[int], node: int, local_rank: int, store: tuple[str, Any]
) -> dict[str, str]:
    """A rank's place, as torchrun and deepspeed give it. `slots` has the ranks of each node."""
    rank = sum(slots[:node]) + local_rank
    variables = {
        "RANK": rank,
        "LOCAL_RANK": local_rank,
        "GROUP_RANK": node,
        "ROLE_RANK": rank,
        "CROSS_RANK": node,
        "CROSS_SIZE": len(slots),
        "LOCAL_SIZE": slots[node],
        "WORLD_SIZE": sum(slots),
        "LOCAL_WORLD_SIZE": slots[node],
        "GROUP_WORLD_SIZE": len(slots),
        "ROLE_WORLD_SIZE": sum(slots),
        "MASTER_ADDR": store[0],
        "MASTER_PORT": store[1],
        # The agent serves the store, so rank 0 must not.
        "TORCHELASTIC_USE_AGENT_STORE": True,
        "TORCHELASTIC_ERROR_FILE": os.devnull,
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", 1),
    }
    return {name: str(value) for name, value in variables.items()}


def describe_ranks(job: Job, placement: Placement) -> str:
    """What a dry run prints. Values from `launch.env` may be secrets, and are left out."""
    alone = placement.nnodes == 1 or not placement.endpoint
    slots, node = [placement.nproc_per_node] * placement.nnodes, placement.node_rank
    store = (
        (LOOPBACK if alone or not placement.endpoint else placement.endpoint[0]),
        "(a free port)",
    )
    ranks = [torchrun_variables(slots, node, n, store) for n in range(slots[node])]
    shown = ("MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK")
    shared = {name: ranks[0][name] for name in shown} | node_variables(job, placement)
    shared |= dict.fromkeys(job.plan.config.launch.env, "(from launch.env)")
    words = [*(["-m"] if job.is_module else []), job.script, *job.without_secrets()[0].arguments]
    if devices := os.environ.get("CUDA_VISIBLE_DEVICES"):
        shared.setdefault("CUDA_VISIBLE_DEVICES", devices)
    shared = {name: value for name, value in shared.items() if not name.startswith("MYLAUNCH_")}
    which = "a node" if placement.is_unnumbered else f"node {node}"
    lines = [f"{which} of {placement.nnodes} would run {shlex.join(words)} with"]
    lines += [f"  {name}={value}" for name, value in shared.items()]
    if placement.endpoint and not alone:
        host, port = placement.endpoint
        lines.append(
            f"after meeting the other nodes at {host}:{port}, and if all have {slots[0]} slots,"
        )
    lines.append("in these processes:")
    command = shlex.join(RANK_COMMAND)
    lines += [f"  RANK={rank['RANK']} LOCAL_RANK={rank['LOCAL_RANK']} {command}" for rank in ranks]
    return "\n".join(lines)
