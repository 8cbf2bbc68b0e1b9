"""The program of a rank: put it under supervision, turn the integration on, run the script."""

import atexit
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from . import boot
from .config.plan import Job
from .integration.activate import activate, finish
from .runs.records import ESTIMATE_VARIABLE, TRIAL_VARIABLE
from .runtime import script
from .supervision.in_rank import script_ended, supervised
from .supervision.rank_variables import JOB_VARIABLE

CHILD_SITE = os.path.join(boot.FOLDER, "child_site")


def _read_job() -> Job:
    return Job.from_json(json.loads(Path(os.environ[JOB_VARIABLE]).read_bytes()))


def _activate(job: Job, *, supervised: bool) -> None:
    if ESTIMATE_VARIABLE in os.environ:
        from .estimate import in_rank

        in_rank.begin()
    elif TRIAL_VARIABLE in os.environ:
        from . import isolation

        isolation.in_rank(tempfile.gettempdir())
    activate(job.plan, supervised=supervised)


def main() -> int:
    with supervised() as watched:
        job = _read_job()
        _activate(job, supervised=watched)
        if TRIAL_VARIABLE in os.environ:
            from .runs import trial

            trial.begin()
        success = False
        try:
            run(job)
            success = True
        except SystemExit as stop:
            success = not stop.code
            raise
        finally:
            finish(success=success, before_waiting=script_ended)
    return 0


def run(job: Job) -> None:
    arguments, passes_rank = list(job.arguments), job.plan.config.launch.local_rank_argument
    if passes_rank:
        arguments.insert(0, f"--local_rank={os.environ['LOCAL_RANK']}")
    elif passes_rank is None:
        script.fill_local_rank()
    if job.is_command:
        path = filter(None, [CHILD_SITE, os.environ.get("PYTHONPATH")])
        os.environ["PYTHONPATH"] = os.pathsep.join(path)
        os.environ[script.COMMAND_VARIABLE] = str(os.getpid())
        if not script.is_python(job.script):
            sys.exit(subprocess.call([job.script, *arguments]))
    script.run(job.script, arguments, is_module=job.is_module)


def join() -> None:
    """In a Python child of an installed command. It may be the one that trains."""
    job = _read_job()
    _activate(job, supervised=False)
    if job.plan.config.launch.local_rank_argument is None:
        script.fill_local_rank()
    # Python sets `last_value` when it ends on an exception.
    atexit.register(lambda: finish(success=not hasattr(sys, "last_value"), is_child=True))
