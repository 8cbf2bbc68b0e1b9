"""With one task per GPU, the first task on a node starts that node's ranks for all of them."""

import contextlib
import os
from collections.abc import Mapping

import psutil

from ..tether import on_signals

_STEP_VARIABLES = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_NODEID")


def wait_for_first_task() -> int:
    """Stay as long as it does: a site may end a step soon after any of its tasks has ended."""
    wanted = {name: os.environ.get(name) for name in _STEP_VARIABLES} | {"SLURM_LOCALID": "0"}
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            environ = process.environ()
            if all(environ.get(name) == value for name, value in wanted.items()):
                found.append((process.create_time(), process.pid, process))
    if found:
        with on_signals(lambda _: None), contextlib.suppress(psutil.Error):
            min(found)[-1].wait()
    return 0


def take_cores_of_all_tasks(environ: Mapping[str, str]) -> None:
    """Slurm binds each task to its own cores, and the ranks would inherit the first task's."""
    if environ.get("SLURM_CPU_BIND_TYPE") != "mask_cpu:":
        return
    with contextlib.suppress(OSError, ValueError):
        masks = [int(mask, 16) for mask in environ.get("SLURM_CPU_BIND_LIST", "").split(",")]
        cores = {n for mask in masks for n in range(mask.bit_length()) if mask >> n & 1}
        os.sched_setaffinity(0, cores | os.sched_getaffinity(0))
