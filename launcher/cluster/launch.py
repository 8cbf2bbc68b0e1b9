"""Choose how a job starts: under a scheduler, over ssh, here, or as another launcher's rank."""

import os
from collections.abc import Mapping

from ..config.plan import Job
from ..console import release, say
from ..supervision.rank_variables import JOB_VARIABLE, RANK_COMMAND, job_file
from . import kubernetes, mpi
from .devices import gpu_count, require_compiler
from .layout import Layout
from .node import rank_environment, run_here
from .slurm import allocation, step
from .ssh import fanout

# With all of these, torchrun or a launcher like it has started this process as one of its ranks.
RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def launch(job: Job, *, dry_run: bool = False) -> int:
    layout, launch = Layout.of(job), job.plan.config.launch
    if _is_anothers_rank(os.environ):
        return _become_rank(job, dry_run=dry_run)
    # Inside a Slurm job, mpirun's daemons are the tasks of a step, so its variables mislead.
    if task := mpi.current(os.environ):
        return mpi.run(job, task, dry_run=dry_run)
    if layout.given("hostfile") and not launch.ssh:
        return run_here(job, fanout.own_layout(job), dry_run=dry_run)
    if layout.forced("hostfile"):
        return fanout.run(job, dry_run=dry_run)
    if slurm := allocation.current(os.environ):
        return step.run(job, slurm, dry_run=dry_run)
    if layout.given("hostfile") and layout.forced("node_rank") is None:
        return fanout.run(job, dry_run=dry_run)
    return run_here(job, kubernetes.from_variables(layout, os.environ), dry_run=dry_run)


def _is_anothers_rank(environ: Mapping[str, str]) -> bool:
    """pyxis and enroot copy each task's numbers into the same variables, and start no rank."""
    copies = {"RANK": "SLURM_PROCID", "LOCAL_RANK": "SLURM_LOCALID"}
    are_copies = all(environ.get(ours) == environ.get(slurms) for ours, slurms in copies.items())
    by_torchrun = "TORCHELASTIC_RUN_ID" in environ or "CROSS_RANK" in environ
    return all(map(environ.get, RANK_VARIABLES)) and (by_torchrun or not are_copies)


def _become_rank(job: Job, *, dry_run: bool) -> int:
    environ = rank_environment(job)
    require_compiler(job.plan.config, gpu_count(environ), environ)
    if environ["RANK"] == "0" or dry_run:
        say(
            f"started as rank {environ['RANK']} of {environ['WORLD_SIZE']} by another launcher "
            "(RANK and LOCAL_RANK are set), so no ranks are started. That launcher decides "
            "counts, restarts and time-outs, and there is no run directory."
        )
    release()
    if dry_run:
        return 0
    environ.pop("MYLAUNCH_RUN_DIR", None)
    os.execve(RANK_COMMAND[0], RANK_COMMAND, environ | {JOB_VARIABLE: job_file(job)})
