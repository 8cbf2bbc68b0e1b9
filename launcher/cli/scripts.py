"""Whether there is something to run, found out without running or importing any of it."""

import os
import shutil
import sys
import sysconfig
from collections.abc import Iterable
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from ..config.findings import nearest
from ..config.reading.text import where_is


def installed(name: str) -> str | None:
    """The path of a command such as `trl`. That of our own environment comes first."""
    is_a_launcher = name in ("torchrun", "accelerate", "deepspeed") or name.startswith("python")
    if is_a_launcher or (os.path.exists(name) and not _is_program(name)):
        return None
    found = shutil.which(name, path=sysconfig.get_path("scripts")) or shutil.which(name)
    return found and os.path.abspath(found)


def _is_program(path: str) -> bool:
    """As in `$(which trl)`, or a folder that only shares the command's name."""
    if os.path.isdir(path):
        return not os.path.exists(os.path.join(path, "__main__.py"))
    return os.sep in path and not path.endswith((".py", ".pyz", ".zip"))


def script_problem(script: str, commands: Iterable[str]) -> str | None:
    if os.path.isdir(script):
        if not os.path.exists(os.path.join(script, "__main__.py")):
            return f"{script}: this is a directory. Name the script in it."
    elif not os.path.exists(script):
        if command := nearest(script, commands, cutoff=0.75):
            return f"{script}: no such script. For the command, start with `mylaunch {command}`."
        if script in ("launch", "run", "torchrun", "accelerate", "deepspeed") or script.startswith(
            "python"
        ):
            return f"{script}: no such script. Leave this word out, and name the script itself."
        return f"{script}: no such script. {where_is(Path(script))}"
    elif not os.access(script, os.R_OK):
        return f"{script}: cannot read this script. Check its permissions."
    elif script.endswith((".sh", ".bash", ".sbatch", ".ipynb", ".json", ".yaml", ".yml")):
        return f"{script}: this is not a Python script. Name the script that trains."
    return None


def module_problem(module: str) -> str | None:
    if module.endswith(".py") and os.path.exists(module):
        return f"-m {module}: this is a file. Leave out -m, or name the module without .py."
    top = module.partition(".")[0]
    if not all(module.split(".")) or os.sep in module:
        return f"-m {module}: expected a module's name, as in -m package.train."
    spec = PathFinder.find_spec(top, [os.getcwd(), *sys.path]) or find_spec(top)
    # A package may widen its own path when it is imported, so only the top level is certain.
    return None if spec else f"-m {module}: no module named {top} here or on PYTHONPATH."
