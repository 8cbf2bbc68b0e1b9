"""Which way in is this? Each of them ends in `run_here` on every node."""

import os

from ..config.plan import Job
from . import environment
from .local import forced, given, run_here
from .slurm import allocation, step
from .ssh import fanout


def launch(job: Job, *, dry_run: bool = False) -> int:
    if environment.is_rank(os.environ):
        return environment.become_rank(job, dry_run=dry_run)
    if forced(job, "hostfile"):
        return fanout.run(job, dry_run=dry_run)
    if slurm := allocation.current(os.environ):
        return step.run(job, slurm, dry_run=dry_run)
    if given(job, "hostfile") and forced(job, "node_rank") is None:
        return fanout.run(job, dry_run=dry_run)
    return run_here(environment.from_variables(job, os.environ), dry_run=dry_run)
