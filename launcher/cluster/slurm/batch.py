"""The program of a submitted job: run the frozen job on the allocation, and requeue it if asked.

Queued scripts name this module, so it must keep its path.
"""

import json
import os
import signal
import sys
from dataclasses import replace
from typing import Any

from ...config.plan import NOT_STORED, Job, Plan
from ...config.settings import flatten
from ...console import hold, say
from ...errors import MylaunchError, Refusal
from ..node import entry_point
from . import requeue, step
from .allocation import current
from .script import ENV_VARIABLE, FORMAT

ENV_PREFIX = "launch.env."
TOLD_TO_SAVE = 128 + signal.SIGUSR1


@entry_point
def main() -> int:
    job, slurm = thaw(json.load(sys.stdin)), current(os.environ)
    if not slurm:
        raise Refusal("This script is for sbatch, and there is no Slurm job here.")
    hold()
    allowed = job.plan.config.launch.max_requeues
    used = int(os.environ.get("SLURM_RESTART_COUNT", 0))
    if allowed and used > allowed:
        raise MylaunchError(
            f"Slurm has requeued job {slurm.job_id} {used} times, and launch.max_requeues is "
            f"{allowed}. Submit it again to go on."
        )
    if used:
        say(f"job {slurm.job_id} starts again (requeue {used})")
    received: list[int] = []
    # Also on one node: Slurm warns a job's steps of pre-emption, and not its batch script.
    status = step.run_step(job, slurm, received=received)
    warned = signal.SIGUSR1 in received or status == TOLD_TO_SAVE
    preempted = bool(allowed and (warned or status) and requeue.is_preempted())
    if not allowed or not (warned or preempted):
        return status
    if preempted and used < allowed and requeue.is_automatic():
        say(f"job {slurm.job_id} was pre-empted, and Slurm requeues it ({used + 1} of {allowed})")
        return status
    if not status:
        say(f"not requeued: the script has finished. Exit {TOLD_TO_SAVE} asks for a requeue.")
        return status
    if used == allowed:
        say(f"not requeued: launch.max_requeues ({allowed}) is used up. Submit again to go on.")
        return status
    say(f"requeueing job {slurm.job_id} ({used + 1} of {allowed})")
    # Slurm answers by stopping this very job.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if (why := requeue.ask()) is not None:
        say(f"the requeue failed: {why}")
    return status


def thaw(frozen: dict[str, Any]) -> Job:
    if frozen.get("format") not in (1, FORMAT):
        raise Refusal("Another version of mylaunch submitted this job. Submit it again.")
    job, values = Job.from_json(frozen), json.loads(os.environ.pop(ENV_VARIABLE, "{}"))
    if frozen["format"] == 1:
        # It hid only launch.env, whose keys it left out of the plan and named without a prefix.
        unset = flatten(dict.fromkeys(frozen["env"], NOT_STORED), "submit", ("launch", "env"))
        job = replace(job, plan=Plan(job.plan.settings | unset))
        frozen = frozen | {"hidden": [ENV_PREFIX + name for name in frozen["env"]]}
        values = {ENV_PREFIX + name: value for name, value in values.items()}
    values = {ENV_PREFIX + name: value for name, value in os.environ.items()} | values
    if missing := [label for label in frozen["hidden"] if label not in values]:
        raise Refusal(
            f"The script holds no secrets, and so no values for: {', '.join(missing)}. Queue it "
            "with mylaunch submit. For launch.env, you can also export them before sbatch."
        )
    return job.with_values({label: values[label] for label in frozen["hidden"]})
