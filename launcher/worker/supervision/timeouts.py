"""Keeps the process groups' own time-outs out of the way of `launch.timeout`.

Theirs count the time that another rank spends compiling, fire in the ranks that are not at fault,
and are set group by group: DeepSpeed's extra groups never see the default group's.
"""

import functools
import inspect
from collections.abc import Callable
from datetime import timedelta
from types import ModuleType
from typing import Any

import wrapt

from ...console import warn

# About as long as fits in the 32-bit milliseconds that poll() takes.
NEVER = timedelta(days=24)
# Every other way to make a group ends in the second, or inherits its parent's time-out.
GROUP_MAKERS = ("init_process_group", "_new_group_with_tag")


def install() -> None:
    wrapt.register_post_import_hook(_patch, "torch.distributed.distributed_c10d")


def _patch(c10d: ModuleType) -> None:
    for name in GROUP_MAKERS:
        original = getattr(c10d, name, None)
        if original and "timeout" in inspect.signature(original).parameters:
            setattr(c10d, name, _without_timeout(original))
        else:
            warn(
                f"this torch has no {name}(timeout=), so a group may time out before launch.timeout"
            )


def _without_timeout(make_group: Callable[..., Any]) -> Callable[..., Any]:
    position = list(inspect.signature(make_group).parameters).index("timeout")

    @functools.wraps(make_group)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if len(args) > position:
            return make_group(*args[:position], NEVER, *args[position + 1 :], **kwargs)
        return make_group(*args, **{**kwargs, "timeout": NEVER})

    return wrapper
