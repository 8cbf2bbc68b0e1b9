"""Python loads this at its start, in the children of a rank that runs an installed command.

Such a command may train in a child process, which must not run without the job's config.
"""

import importlib.machinery
import importlib.util
import os
import runpy
import sys

HERE = os.path.dirname(os.path.abspath(__file__))


def _load_the_hidden_one() -> None:
    """This folder is first on PYTHONPATH, ahead of any other sitecustomize."""
    sys.path[:] = [folder for folder in sys.path if folder != HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


def _may_train() -> bool:
    """Not one of torch's or multiprocessing's helpers, nor a launcher of ours."""
    start = " ".join(sys.orig_argv[:5])
    helpers = ("from multiprocessing.", "/torch/_inductor/", "torch._inductor", "/boot.py ")
    return "MYLAUNCH_JOB" in os.environ and not any(mark in start for mark in helpers)


_load_the_hidden_one()
if _may_train():
    runpy.run_path(os.path.join(os.path.dirname(HERE), "boot.py"))["load"]("worker").join()
