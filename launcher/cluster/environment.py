"""Systems that start us on every node and say where we are in variables."""

import json
import os
import socket
from collections.abc import Mapping

from .. import boot
from ..config.plan import Job
from ..console import say
from ..errors import Refusal
from .compiler import require_compiler
from .devices import gpu_count
from .local import DEFAULT_PORT, allocate, forced, format_endpoint, given, rank_environment

RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def is_rank(environ: Mapping[str, str]) -> bool:
    """Whether torchrun, or a launcher like it, has started this process as one of its ranks."""
    return all(environ.get(name) for name in RANK_VARIABLES)


def become_rank(job: Job, *, dry_run: bool) -> int:
    environ = dict(rank_environment(job))
    require_compiler(job.plan.config, gpu_count(environ), environ)
    if environ["RANK"] == "0" or dry_run:
        say(
            f"started as rank {environ['RANK']} of {environ['WORLD_SIZE']} by another launcher "
            "(RANK and LOCAL_RANK are set), so no ranks are started. That launcher decides "
            "counts, restarts and time-outs, and there is no run directory."
        )
    if dry_run:
        return 0
    # A file in memory: after exec nobody is left to remove one on disk.
    descriptor = os.memfd_create("mylaunch-job", 0)
    with open(descriptor, "w", closefd=False) as file:
        json.dump(job.to_json(), file)
    environ["MYLAUNCH_JOB"] = f"/proc/{os.getpid()}/fd/{descriptor}"
    environ.pop("MYLAUNCH_RUN_DIR", None)
    command = boot.command("worker.main")
    os.execve(command[0], command, environ)


def from_variables(job: Job, environ: Mapping[str, str]) -> Job:
    """Take the node count, rank and address that Kubeflow or an Indexed Job has set."""
    if forced(job, "nnodes") == 1:
        return job
    # Kubeflow's WORLD_SIZE and RANK count pods, unless the PET_ variables are there too.
    bare = all(environ.get(name) for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))
    sources = {
        "nnodes": ("PET_NNODES", *(["WORLD_SIZE"] if bare else [])),
        "node_rank": ("PET_NODE_RANK", "JOB_COMPLETION_INDEX", *(["RANK"] if bare else [])),
        "nproc_per_node": ("PET_NPROC_PER_NODE",),
    }
    for key, names in sources.items():
        name = next((name for name in names if environ.get(name)), None)
        # The pods of an Indexed Job may as well be separate jobs, as in a sweep.
        if name and (key != "node_rank" or _nodes(job) > 1):
            job = allocate(job, name, quiet=False, **{key: _count(name, environ[name], key)})
    if _nodes(job) == 1:
        return job
    job = allocate(job, "the environment", rdzv_endpoint=_endpoint(environ))
    if not given(job, "node_rank") and environ.get("PET_RDZV_ENDPOINT"):
        job = allocate(job, "the pod's name", node_rank=_worker_index(socket.gethostname()))
    return job


def _nodes(job: Job) -> int:
    setting = given(job, "nnodes")
    return setting.value if setting else 1


def _count(name: str, text: str, key: str) -> int | None:
    if key == "nproc_per_node" and text in ("auto", "gpu", "cpu"):
        return None
    least, _, most = text.partition(":")
    if not least.isdecimal() or (int(least) == 0 and key != "node_rank"):
        raise Refusal(f"{name}={text} in the environment is not a valid number for launch.{key}.")
    if most not in ("", least):
        raise Refusal(
            f"{name}={text} asks for a changing number of nodes, but a ZeRO job has a fixed size. "
            "Make minReplicas and maxReplicas equal."
        )
    return int(least)


def _endpoint(environ: Mapping[str, str]) -> str | None:
    if endpoint := environ.get("PET_RDZV_ENDPOINT"):
        return endpoint
    host = environ.get("PET_MASTER_ADDR") or environ.get("MASTER_ADDR")
    port = environ.get("PET_MASTER_PORT") or environ.get("MASTER_PORT") or DEFAULT_PORT
    return format_endpoint(host.strip("[]"), port) if host else None


def _worker_index(pod: str) -> int | None:
    """Under an elastic policy Kubeflow sets no rank, and names its pods JOB-worker-N."""
    _, found, index = pod.partition(".")[0].rpartition("-worker-")
    return int(index) if found and index.isdecimal() else None
