"""What Slurm's variables say about the job or step that this process is in."""

import itertools
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

import psutil

from ...errors import Refusal

# The batch, extern and interactive steps have numbers from here up.
_SPECIAL_STEPS = 0xFFFFFFF0


@dataclass(frozen=True)
class Allocation:
    job_id: str
    hosts: tuple[str, ...]
    # Tasks on each host, and which of this host's we are. A batch script counts as one task.
    tasks: tuple[int, ...]
    node: int = 0
    local_task: int = 0
    # None where we have to start the other nodes ourselves: in a batch script, or a shell.
    step_id: str | None = None


def current(environ: Mapping[str, str]) -> Allocation | None:
    job_id = environ.get("SLURM_JOB_ID")
    nodelist = environ.get("SLURM_JOB_NODELIST") or environ.get("SLURM_NODELIST")
    if not job_id or not nodelist:
        return None
    try:
        return _read(job_id, nodelist, environ)
    except (ValueError, IndexError) as error:
        raise Refusal(
            f"The SLURM_ variables of job {job_id} make no sense ({error}). "
            "To run outside Slurm, unset SLURM_JOB_ID."
        ) from None


def _read(job_id: str, nodelist: str, environ: Mapping[str, str]) -> Allocation:
    step_id = environ.get("SLURM_STEP_ID") or environ.get("SLURM_STEPID") or ""
    if not step_id.isdecimal() or int(step_id) >= _SPECIAL_STEPS or _in_a_terminal(environ):
        hosts = expand_hosts(nodelist)
        return Allocation(
            job_id,
            hosts,
            (expand_counts(environ.get("SLURM_NTASKS_PER_NODE", "1"))[0],) * len(hosts),
        )
    hosts = expand_hosts(environ.get("SLURM_STEP_NODELIST", nodelist))
    counts = environ.get("SLURM_STEP_TASKS_PER_NODE") or environ.get("SLURM_TASKS_PER_NODE")
    tasks = expand_counts(counts) if counts else (1,) * len(hosts)
    node = int(environ.get("SLURM_NODEID", 0))
    if len(tasks) != len(hosts) or node >= len(hosts):
        raise ValueError(f"node {node} of {len(hosts)}, with task counts for {len(tasks)}")
    return Allocation(job_id, hosts, tasks, node, int(environ.get("SLURM_LOCALID", 0)), step_id)


def _in_a_terminal(environ: Mapping[str, str]) -> bool:
    """`srun --pty bash` is a step too, but its other tasks will not run this command.

    The steps that such a shell starts inherit its variables, but their tasks have no terminal.
    """
    is_the_task = environ.get("SLURM_TASK_PID") == str(os.getpid())
    if "SLURM_PTY_PORT" not in environ or is_the_task or environ.get("SLURM_PROCID", "0") != "0":
        return False
    return psutil.Process().terminal() is not None


def gpus_are_bound(environ: Mapping[str, str]) -> bool:
    """Whether each task sees only GPUs of its own. Slurm 23.11 renamed these variables."""
    bindings = re.findall(r"\bgpu:([^+;]+)", environ.get("SLURM_TRES_BIND", ""))
    if binding := environ.get("SLURM_GPU_BIND") or next(iter(bindings), None):
        return binding.removeprefix("verbose,") != "none"
    per_task = "gpu" in environ.get("SLURM_TRES_PER_TASK", "")
    return per_task or "SLURM_GPUS_PER_TASK" in environ or "SLURM_NTASKS_PER_GPU" in environ


def expand_hosts(nodelist: str) -> tuple[str, ...]:
    """Slurm's `gpu[08-10,12],login`, name by name. Containers often have no scontrol to ask."""
    hosts: list[str] = []
    for pattern in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", nodelist):
        parts = re.split(r"\[([^\]]*)\]", pattern)
        choices = [_numbers(part) if index % 2 else [part] for index, part in enumerate(parts)]
        hosts += map("".join, itertools.product(*choices))
    return tuple(hosts)


def _numbers(ranges: str) -> list[str]:
    numbers: list[str] = []
    for span in ranges.split(","):
        first, _, last = span.partition("-")
        numbers += (f"{n:0{len(first)}}" for n in range(int(first), int(last or first) + 1))
    return numbers


def expand_counts(counts: str) -> tuple[int, ...]:
    """Slurm's `4(x2),1` as (4, 4, 1)."""
    groups = (group.rstrip(")").partition("(x") for group in counts.split(","))
    return tuple(int(count) for count, _, times in groups for _ in range(int(times or 1)))
