"""Running the ranks' checks and resolution in the front process, for explain and doctor."""

import contextlib
import os
import sys
from collections.abc import Iterator

from ..config.batches import why_not_data_parallel
from ..config.plan import Plan
from ..integration.checks import check, quiet
from ..integration.resolve import Resolved, resolve


@contextlib.contextmanager
def clean_stdout() -> Iterator[None]:
    """Send to stderr whatever the libraries and their child processes print while they load."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with quiet():
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def world_size(plan: Plan) -> int | None:
    """The job's ranks, unless they depend on the GPUs of the machine that it will run on."""
    from ..cluster.ssh.hostfile import read_hostfile

    launch = plan.config.launch
    hosts = read_hostfile(launch.hostfile) if launch.hostfile else []
    per_node = launch.nproc_per_node
    if per_node == "auto" and len({host.slots for host in hosts}) == 1:
        per_node = hosts[0].slots or "auto"
    nodes: int | str = launch.nnodes
    if nodes == "auto":
        allocation = os.environ.get("SLURM_JOB_NUM_NODES") or plan.config.slurm.get("nodes")
        nodes = len(hosts) or str(allocation or 1)
    if not isinstance(per_node, int) or not str(nodes).isdecimal():
        return None
    return per_node * int(nodes)


def resolve_plan(plan: Plan, *, device: str | None = None) -> tuple[Resolved, list[str]]:
    """What a rank resolves before the script's first line, and the warnings that it prints."""
    return resolve_for(plan, world_size(plan), device)


def resolve_for(plan: Plan, ranks: int | None, device: str | None) -> tuple[Resolved, list[str]]:
    with clean_stdout():
        settings, warnings = check(plan.settings, world_size=ranks, device=device)
        if problem := why_not_data_parallel(settings, ranks):
            warnings.append(f"{problem} As it is, it fits only a pipeline or a script's own mpu.")
        return resolve(settings), warnings
