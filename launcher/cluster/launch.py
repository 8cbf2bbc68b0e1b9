"""Choose how a job starts: under Slurm, over ssh, on this node, or as another launcher's rank."""

import os

from ..config.plan import Job
from ..console import say
from ..supervision.rank_variables import JOB_VARIABLE, RANK_COMMAND, job_file
from . import kubernetes
from .devices import gpu_count, require_compiler
from .layout import Layout
from .node import rank_environment, run_here
from .slurm import allocation, step
from .ssh import fanout

# With all of these, torchrun or a launcher like it has started this process as one of its ranks.
RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def launch(job: Job, *, dry_run: bool = False) -> int:
    layout = Layout.of(job)
    if all(os.environ.get(name) for name in RANK_VARIABLES):
        return _become_rank(job, dry_run=dry_run)
    if layout.forced("hostfile"):
        return fanout.run(job, dry_run=dry_run)
    if slurm := allocation.current(os.environ):
        return step.run(job, slurm, dry_run=dry_run)
    if layout.given("hostfile") and layout.forced("node_rank") is None:
        return fanout.run(job, dry_run=dry_run)
    return run_here(job, kubernetes.from_variables(layout, os.environ), dry_run=dry_run)


def _become_rank(job: Job, *, dry_run: bool) -> int:
    environ = rank_environment(job)
    require_compiler(job.plan.config, gpu_count(environ), environ)
    if environ["RANK"] == "0" or dry_run:
        say(
            f"started as rank {environ['RANK']} of {environ['WORLD_SIZE']} by another launcher "
            "(RANK and LOCAL_RANK are set), so no ranks are started. That launcher decides "
            "counts, restarts and time-outs, and there is no run directory."
        )
    if dry_run:
        return 0
    environ.pop("MYLAUNCH_RUN_DIR", None)
    os.execve(RANK_COMMAND[0], RANK_COMMAND, environ | {JOB_VARIABLE: job_file(job)})
