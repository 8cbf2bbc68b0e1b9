"""The `type` and `params` of the optimizer and the scheduler, which go to a constructor."""

import inspect
from functools import cache
from typing import Any

import torch
from deepspeed.runtime import config, lr_schedules

from .deepspeed_layout import Layout

# What the engine takes out of an optimizer's params for itself.
_FOR_THE_ENGINE = {"torch_adam": False, "adam_w_mode": True, "fp32_optimizer_states": True}


def types(section: str) -> list[str]:
    if section == "scheduler":
        theirs = _subclasses(torch.optim.lr_scheduler, torch.optim.lr_scheduler.LRScheduler)
        return [*lr_schedules.VALID_LR_SCHEDULES, *theirs]
    return [*config.DEEPSPEED_OPTIMIZERS, *_subclasses(torch.optim, torch.optim.Optimizer)]


def is_type(section: str, name: Any) -> bool:
    ours = section == "optimizer" and str(name).lower() in config.DEEPSPEED_OPTIMIZERS
    return ours or name in types(section)


@cache
def params_layout(section: str, name: str) -> Layout:
    """The arguments of the classes that DeepSpeed may pick for this type."""
    keys: dict[str, Any] = {}
    if section == "scheduler":
        classes = [getattr(lr_schedules, name, None) or getattr(torch.optim.lr_scheduler, name)]
    elif name.lower() in ("adam", "adamw"):
        from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam

        classes, keys = [torch.optim.AdamW, DeepSpeedCPUAdam, FusedAdam], dict(_FOR_THE_ENGINE)
    elif name.lower() in config.DEEPSPEED_OPTIMIZERS:
        return Layout()
    else:
        classes = [getattr(torch.optim, name)]
    for kind in classes:
        for parameter in list(inspect.signature(kind).parameters.values())[1:]:
            if parameter.kind is parameter.VAR_KEYWORD:
                return Layout()
            default = parameter.default
            keys.setdefault(parameter.name, None if default is parameter.empty else default)
    return Layout(keys, strict=True)


def _subclasses(module: Any, base: type) -> list[str]:
    members = inspect.getmembers(module, inspect.isclass)
    return [n for n, kind in members if issubclass(kind, base) and kind is not base and n[0] != "_"]
