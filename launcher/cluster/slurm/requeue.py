"""Ask Slurm about this job's pre-emption, and for a requeue.

https://github.com/SchedMD/slurm/blob/slurm-24-11-5-1/src/slurmctld/proc_req.c
"""

import os
import re
import subprocess

# From this release on, Slurm itself requeues a job that ends in its grace time.
REQUEUES_FROM = (24, 5)


def is_preempted() -> bool:
    """Pre-emption and scancel both send SIGTERM. Only the first leaves the job running."""
    state = _run("scontrol", "show", "job", _own_id()).stdout
    return "JobState=RUNNING" in state and bool(re.search(r"\bPreemptTime=[0-9]", state))


def is_automatic() -> bool:
    """Whether Slurm requeues this pre-empted job when it ends.

    To ask as well would leave the job marked as pre-empted, and it would run once more when done.
    """
    config = _run("scontrol", "show", "config").stdout
    version = re.findall(r"[0-9]+", _field(config, "SLURM_VERSION"))
    return tuple(map(int, version)) >= REQUEUES_FROM and "REQUEUE" in _preempt_mode(config).upper()


def ask() -> str | None:
    """Returns why it failed."""
    answer = _run("scontrol", "requeue", _own_id())
    return answer.stdout.strip() if answer.returncode else None


def _preempt_mode(config: str) -> str:
    if _field(config, "PreemptType") != "preempt/qos":
        partition = _run("scontrol", "show", "partition", os.environ["SLURM_JOB_PARTITION"])
        return _field(partition.stdout, "PreemptMode")
    name = f"name={os.environ.get('SLURM_JOB_QOS', 'normal')}"
    mode = _run("sacctmgr", "-nP", "show", "qos", name, "format=PreemptMode").stdout.strip()
    return _field(config, "PreemptMode") if mode == "cluster" else mode


def _field(text: str, name: str) -> str:
    found = re.search(rf"\b{name} *= *(\S+)", text)
    return found[1] if found else ""


def _own_id() -> str:
    """One task of an array has the array's own number, which would mean all of them."""
    array, task = (os.environ.get(f"SLURM_ARRAY_{part}_ID") for part in ("JOB", "TASK"))
    return f"{array}_{task}" if array and task else os.environ["SLURM_JOB_ID"]


def _run(*command: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace", timeout=60
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(command, 1, str(error))
