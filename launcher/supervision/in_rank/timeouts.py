"""Keeps the process groups' own time-outs out of the way of `launch.timeout`.

Theirs count the time that another rank spends compiling, fire in the ranks that are not at fault,
and are set group by group: DeepSpeed's extra groups never see the default group's.
https://github.com/pytorch/pytorch/blob/v2.13.0/torch/distributed/distributed_c10d.py
"""

from datetime import timedelta
from typing import Any

from ...runtime.seams import bind, wraps

# About as long as fits in the 32-bit milliseconds that poll() takes.
NEVER = timedelta(days=24)
C10D = "torch.distributed.distributed_c10d"


# Every other way to make a group ends in the second, or inherits its parent's time-out.
@wraps(C10D, "init_process_group", "timeout")
@wraps(C10D, "_new_group_with_tag", "timeout")
def without_timeout(original: Any, *args: Any, **kwargs: Any) -> Any:
    call = bind(original, *args, **kwargs)
    call.arguments["timeout"] = NEVER
    return original(*call.args, **call.kwargs)
