"""mylaunch: DeepSpeed ZeRO and torch.compile from one config, for unchanged scripts.

The names in `__all__` are the whole Python interface. Everything else is private.
"""

from __future__ import annotations

import sys

from .errors import MylaunchError

TYPE_CHECKING = False  # `mylaunch --help` comes through here, and has no use for `typing`
if TYPE_CHECKING:
    from collections.abc import Sequence
    from os import PathLike
    from typing import Any

    from .config.plan import Plan

__version__ = "0.1.0"
__all__ = ["MylaunchError", "__version__", "activate", "load_config", "resolve"]


def load_config(path: str | PathLike[str], overrides: Sequence[str] = ()) -> Plan:
    """Read and check a config file. `overrides` are "KEY=VALUE" strings, as for --set."""
    from .config.load import load_plan
    from .console import say

    plan = load_plan(path, overrides)
    for note in plan.notes:
        say(note)
    return plan


def resolve(config: Plan) -> dict[str, Any]:
    """The `dynamo`, `deepspeed` and `sources` that `mylaunch explain --json` gives."""
    from .cli.stack import resolve_plan
    from .config.settings import dotted
    from .console import warn

    resolved, warnings = resolve_plan(config)
    for warning in warnings:
        warn(warning)
    sources = {dotted(key): setting.source for key, setting in resolved.settings.items()}
    return {"dynamo": resolved.dynamo, "deepspeed": resolved.deepspeed, "sources": sources}


def activate(config: Plan) -> None:
    """Turn the integration on in this process, before it builds an Accelerator, Init or engine."""
    from .boot import PRIVATE_NAME
    from .console import say
    from .integration.activate import activate_in_foreign_process

    if PRIVATE_NAME in sys.modules:
        say("mylaunch started this process, so its --config holds, and activate() does nothing.")
    else:
        activate_in_foreign_process(config)
