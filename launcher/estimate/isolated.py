"""The program that an estimate starts: it cuts itself off from real files, and becomes the rank."""

import json
import os
from pathlib import Path

from ..config.plan import Job
from ..isolation import kernel
from ..runs.records import ESTIMATE_VARIABLE
from ..supervision.rank_variables import JOB_VARIABLE, RANK_COMMAND, job_file


def main() -> int:
    folder = Path(json.loads(os.environ[ESTIMATE_VARIABLE])["folder"])
    # An isolated process cannot open the files of one that is not.
    job = Job.from_json(json.loads(Path(os.environ[JOB_VARIABLE]).read_bytes()))
    os.environ[JOB_VARIABLE] = job_file(job)
    kernel.enter(folder, [])
    os.execv(RANK_COMMAND[0], RANK_COMMAND)
