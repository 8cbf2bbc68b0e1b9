"""The flags that describe a job, for every subcommand that takes one.

`--help` passes through here, so the config package is imported only once there is a file to read.
"""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, Any

from ..console import say
from ..errors import Refusal
from . import COMMANDS, foreign_values
from .foreign_flags import NOT_NEEDED, SHORT, SWITCHES, TRANSLATED
from .parser import Parser

if TYPE_CHECKING:
    from ..config.plan import Job, Plan

_LAUNCH_FLAGS = {
    "nproc-per-node": ("N", "ranks on each node (default: the GPUs, or 2 on CPU)"),
    "nnodes": ("N", "nodes (default: the allocation or the hostfile, or 1)"),
    "node-rank": ("R", "this node's number, when each is started by hand"),
    "rdzv-endpoint": ("HOST:PORT", "where node 0 listens"),
    "hostfile": ("FILE", "start on all its `host slots=N` lines over ssh"),
    "run-dir": ("DIR", "where logs and records go (default: in ./mylaunch-runs)"),
}


class _SetsKey(argparse.Action):
    """Appends (flag as typed, key, value) to `flags`. A flag without a key is not needed here."""

    def __call__(self, parser: Any, args: Any, value: Any, flag: str | None = None) -> None:
        key, fixed = self.const
        args.flags = [*args.flags, (flag, key, fixed if self.nargs == 0 else value)]


class _Once(argparse.Action):
    def __call__(self, parser: Any, args: Any, value: Any, flag: str | None = None) -> None:
        if args.config not in (None, value):
            raise Refusal(
                f"two configs: {args.config} and {value}. Pass one. To put a DeepSpeed file on top "
                "of it, use --set deepspeed=FILE."
            )
        args.config = value


def plan_parser(prog: str, description: str, **options: Any) -> Parser:
    """--config, --set and the launch flags."""
    parser = Parser(prog, description, **options)
    parser.set_defaults(flags=[], starts_here=False)
    parser.add_argument(
        "--config",
        metavar="FILE",
        action=_Once,
        help="our YAML, a DeepSpeed JSON or an accelerate config (default: the script's)",
    )
    parser.add_argument(
        "--config_file", "--config-file", dest="config", action=_Once, help=argparse.SUPPRESS
    )
    parser.add_argument(
        "--set",
        metavar="KEY=VALUE",
        action="append",
        default=[],
        help="override one key, as in dynamo.backend=eager; repeatable",
    )

    def add(*flags: str, key: str | None, value: str = "", **options: Any) -> None:
        options = {"const": (key, value), "dest": "flags", "help": argparse.SUPPRESS} | options
        parser.add_argument(*dict.fromkeys(flags), action=_SetsKey, **options)

    for name, (metavar, summary) in _LAUNCH_FLAGS.items():
        key = f"launch.{name.replace('-', '_')}"
        add(f"--{name}", key=key, metavar=metavar, help=summary, default=[])
        if "-" in name:
            add(_spellings(name)[1], key=key)
    for flag, name in SHORT.items():
        add(flag, key=f"launch.{name}")
    for name, key in TRANSLATED.items():
        add(*_spellings(name), key=key)
    for name, (key, value) in SWITCHES.items():
        add(*_spellings(name), key=key, value=value, nargs=0)
    for name, takes_value in NOT_NEEDED.items():
        add(*_spellings(name), key=None, nargs=None if takes_value else 0)
    return parser


def job_parser(prog: str, description: str) -> Parser:
    """`plan_parser`, and then a script with its own arguments."""
    usage = "%(prog)s [--config FILE] [options] (SCRIPT | COMMAND | -m MODULE) [its arguments]"
    parser = plan_parser(prog, description, usage=usage)
    parser.add_argument(
        "-m", "--module", action="store_true", help="run a module, as `python -m` does"
    )
    # One remainder for the script and its arguments: argparse would eat a `--` between two.
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def plan_from(args: argparse.Namespace) -> Plan:
    """Load the config with the flags on top, and print what was overridden or is not used."""
    from ..config.load import load_plan

    flags, config = flags_from(args), args.config
    if config is None:
        config = foreign_values.accelerates_default([flag for flag, _, _ in flags])
    if config is None and args.starts_here:
        flags += foreign_values.default_hostfile(flags)
    plan = load_plan(config, args.set, flags)
    unneeded = [flag for flag, key, _ in args.flags if key is None]
    if unneeded:
        say(f"not needed with mylaunch, and not used: {', '.join(unneeded)}")
    for note in plan.notes:
        say(note)
    return plan


def flags_from(args: argparse.Namespace) -> list[tuple[str, str, str]]:
    # `--standalone` first, so that an `--nnodes` beside it wins wherever it stands.
    typed = sorted(args.flags, key=lambda flag: flag[0] != "--standalone")
    return [new for flag in typed if flag[1] for new in foreign_values.translate(*flag)]


def job_from(args: argparse.Namespace) -> Job:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    from .scripts import installed

    program = installed(command[0]) if command and not args.module else None
    problems = [] if program else _script_problems(command, args)
    if problems and not args.config:
        raise Refusal(*problems)
    try:
        plan = plan_from(args)
    except Refusal as refusal:
        raise Refusal(*refusal.problems, *problems) from None
    if problems:
        raise Refusal(*problems)
    from ..config.plan import Job

    return Job(plan, program or command[0], tuple(command[1:]), args.module, program is not None)


def _script_problems(command: list[str], args: argparse.Namespace) -> list[str]:
    if not command:
        return ["nothing to run. Use `mylaunch SCRIPT`, or see `mylaunch --help`."]
    from .scripts import module_problem, script_problem

    problem = module_problem(command[0]) if args.module else script_problem(command[0], COMMANDS)
    return [problem] if problem else []


def _spellings(name: str) -> tuple[str, str]:
    return f"--{name}", f"--{name.replace('-', '_')}"
