"""Keeps the process groups' own time-outs out of the way of the hang watch.

Theirs count the time that another rank spends compiling or that the job is suspended, fire in the
ranks that are not at fault, and are set group by group: DeepSpeed's extra groups never see the
default group's. A backend whose collectives the watch cannot read gets `launch.hard_timeout`.
https://github.com/pytorch/pytorch/blob/v2.13.0/torch/distributed/distributed_c10d.py
"""

from datetime import timedelta
from typing import Any

import torch

from ...runtime import ranks
from ...runtime.seams import bind, wraps
from .collectives import GLOO, are_recorded

C10D = "torch.distributed.distributed_c10d"


# Every other way to make a group ends in the second, or inherits its parent's time-out.
@wraps(C10D, "init_process_group", "backend", "timeout")
@wraps(C10D, "_new_group_with_tag", "backend", "timeout")
def with_our_timeout(original: Any, *args: Any, **kwargs: Any) -> Any:
    call, dist = bind(original, *args, **kwargs), torch.distributed
    ranks.note_timeout(call.arguments.get("timeout"))
    limit = timedelta(seconds=max(ranks.hard_timeout, ranks.asked_timeout))
    is_watched = are_recorded(str(call.arguments.get("backend") or _default_backend(dist)))
    call.arguments["timeout"] = ranks.NEVER if is_watched else min(limit, ranks.NEVER)
    return original(*call.args, **call.kwargs)


def _default_backend(dist: Any) -> str:
    if dist.is_initialized():
        return dist.get_backend_config()
    device = torch.accelerator.current_accelerator()
    return dist.Backend.default_device_backend_map.get(device.type, "") if device else GLOO


@wraps("deepspeed.comm.comm", "init_distributed", "timeout")
def also_when_the_group_exists(original: Any, *args: Any, **kwargs: Any) -> Any:
    ranks.note_timeout(kwargs.get("timeout"))
    return original(*args, **kwargs)
