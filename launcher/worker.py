"""The program of a rank: put it under supervision, turn the integration on, run the script."""

import builtins
import json
import os
import pkgutil
import runpy
import sys
import types
from importlib.machinery import SourceFileLoader
from pathlib import Path

from .config.plan import Job
from .errors import Refusal
from .integration.activate import activate, finish
from .runs.records import TRIAL_VARIABLE
from .supervision.in_rank import script_ended, supervised
from .supervision.rank_variables import JOB_VARIABLE


def main() -> int:
    with supervised() as watched:
        job = Job.from_json(json.loads(Path(os.environ[JOB_VARIABLE]).read_bytes()))
        activate(job.plan, supervised=watched)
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
    """Run the script as `python script.py` or `python -m module` would."""
    arguments = list(job.arguments)
    if job.plan.config.launch.local_rank_argument:
        arguments.insert(0, f"--local_rank={os.environ['LOCAL_RANK']}")
    sys.argv[:] = [job.script, *arguments]

    # runpy.run_path would put our own __main__ back when the script ends, under the script's
    # threads and exit handlers, and would leave __file__ relative.
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    path = os.path.abspath(job.script)
    if job.is_module:
        _search_first(os.getcwd())
        _run_module(job.script)
    elif pkgutil.get_importer(path) is not None:
        sys.path.insert(0, path)  # a folder or zip file with a __main__.py
        _run_module("__main__")
    else:
        _search_first(os.path.dirname(os.path.realpath(path)))
        loader = SourceFileLoader("__main__", path)
        vars(main).update(__file__=path, __cached__=None, __loader__=loader)
        exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))


def _search_first(folder: str) -> None:
    if not sys.flags.safe_path:
        sys.path.insert(0, folder)


def _run_module(name: str) -> None:
    try:
        runpy._run_module_as_main(name, alter_argv=name != "__main__")  # type: ignore[attr-defined]
    except SystemExit as stop:
        if isinstance(stop.__context__, runpy._Error):  # type: ignore[attr-defined]
            raise Refusal(f"{stop.__context__}. Check the name, and the working folder.") from None
        raise
