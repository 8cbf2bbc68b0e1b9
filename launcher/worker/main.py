"""One rank: hook in, run the script."""

import json
import os
from pathlib import Path

from ..config.plan import Job
from ..runs.records import TRIAL_VARIABLE
from . import script
from .activate import activate, finish
from .supervision import supervised


def main() -> int:
    with supervised():
        job = Job.from_json(json.loads(Path(os.environ["MYLAUNCH_JOB"]).read_text("utf-8")))
        activate(job.plan)
        if TRIAL_VARIABLE in os.environ:
            from .recording import trial

            trial.begin()
        success = False
        try:
            script.run(job)
            success = True
        except SystemExit as stop:
            success = not stop.code
            raise
        finally:
            finish(success=success)
    return 0
