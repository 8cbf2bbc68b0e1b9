"""Run a script in this process, as `python script.py` or `python -m module` would."""

import argparse
import builtins
import os
import pkgutil
import runpy
import sys
import types
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader
from typing import Any

from ..errors import Refusal

# The process id of a rank that runs an installed command.
COMMAND_VARIABLE = "MYLAUNCH_COMMAND"


def run(script: str, arguments: Sequence[str], *, is_module: bool) -> None:
    sys.argv[:] = [script, *arguments]
    # runpy.run_path would put our own __main__ back when the script ends, under the script's
    # threads and exit handlers, and would leave __file__ relative.
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    path = os.path.abspath(script)
    if is_module:
        _search_first(os.getcwd())
        _run_module(script)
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


def is_python(program: str) -> bool:
    """Whether an installed command is a Python script. pip starts a long one through the shell."""
    with open(program, "rb") as file:
        head = file.read(512)
    return head.startswith(b"#!") and (b"python" in head.partition(b"\n")[0] or b"'''exec'" in head)


def fill_local_rank() -> None:
    """The `deepspeed` command passes --local_rank, and torchrun's scripts would refuse it.

    So it becomes the default of any parser that declares it.
    """
    add_action = argparse._ActionsContainer._add_action

    def with_local_rank(container: Any, action: Any) -> Any:
        if {"--local_rank", "--local-rank"} & {*action.option_strings} and action.nargs != 0:
            # argparse converts a default that is text, just as it does an argument.
            action.default, action.required = os.environ["LOCAL_RANK"], False
        return add_action(container, action)

    argparse._ActionsContainer._add_action = with_local_rank  # type: ignore[method-assign, assignment]
