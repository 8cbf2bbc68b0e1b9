"""Under ZeRO-3 `state_dict()` holds empty tensors, which get saved as they are (DeepSpeed 0.20).

Here a script's `state_dict()` holds whole weights, on any rank that asks, also on one alone.
https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/runtime/zero/partition_parameters.py
"""

from typing import Any

from ..runtime.callers import called_by_a_library
from ..runtime.seams import wraps
from ..runtime.zero import GATHERED_BY_SCRIPT
from ..tensors import shard_server, weight_access
from .whole import with_whole_weights


@wraps("torch.nn.modules.module", "Module.state_dict", "destination", "keep_vars")
def state_dict(original: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
    nested = args or kwargs.get("destination") is not None
    if nested or kwargs.get("keep_vars") or not shard_server.serving():
        return original(module, *args, **kwargs)
    if called_by_a_library():  # it wants only the names, or knows of the shards
        return original(module, **kwargs)
    weights = original(module, **kwargs | {"keep_vars": True})
    state = with_whole_weights(weights, "state_dict()")
    for name, weight in weights.items():
        if hasattr(weight, "ds_id") and not hasattr(weight, GATHERED_BY_SCRIPT):
            state[name] = weight_access.snapshot(weight, state[name])
    return state
