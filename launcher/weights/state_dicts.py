"""Under ZeRO-3 `state_dict()` holds empty tensors, which get saved as they are (DeepSpeed 0.20).

Here a script's `state_dict()` and PEFT's adapter dict hold whole weights, on
any rank that asks, also on one alone.
https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/runtime/zero/partition_parameters.py
"""

import warnings
from typing import Any

from ..runtime.callers import called_by_a_library
from ..runtime.seams import bind, wraps
from ..runtime.zero import GATHERED_BY_SCRIPT
from . import access, exchange
from .whole import with_whole_weights


@wraps("torch.nn.modules.module", "Module.state_dict", "destination", "keep_vars")
def state_dict(original: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
    nested = args or kwargs.get("destination") is not None
    if nested or kwargs.get("keep_vars") or not exchange.serving():
        return original(module, *args, **kwargs)
    if called_by_a_library():  # it wants only the names, or knows of the shards
        return original(module, **kwargs)
    weights = original(module, **kwargs | {"keep_vars": True})
    state = with_whole_weights(weights, "state_dict()")
    for name, weight in weights.items():
        if hasattr(weight, "ds_id") and not hasattr(weight, GATHERED_BY_SCRIPT):
            state[name] = access.snapshot(weight, state[name])
    return state


@wraps("peft.utils.save_and_load", "get_peft_model_state_dict", "model", "state_dict")
def adapter_state_dict(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Only the adapter is fetched, not the frozen model under it."""
    call = bind(original, *args, **kwargs)
    if call.arguments.get("state_dict") is not None or not exchange.serving():
        return original(*args, **kwargs)
    call.arguments["state_dict"] = call.arguments["model"].state_dict(keep_vars=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*ZeRO")  # PEFT warns that the weights are empty
        adapter = original(*call.args, **call.kwargs)
    return with_whole_weights(adapter, "save_pretrained")
