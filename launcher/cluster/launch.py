"""Which way in is this? Each ends in `run_here` on every node."""

from ..config.plan import Job
from .local import run_here


def launch(job: Job, *, dry_run: bool = False) -> int:
    return run_here(job, dry_run=dry_run)
