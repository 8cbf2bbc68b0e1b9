"""ZeRO-3's hooks redo work at each call (DeepSpeed 0.20). A GPU with small blocks waits for it.

https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/runtime/zero/partitioned_param_coordinator.py
"""

import inspect
from typing import Any

import torch

from ..runtime.seams import replaces, wraps
from ..runtime.zero import COORDINATOR, OFFLOAD, PARTITION

# Kept on the module: its weights point back to it, so a weak dictionary would never let go.
WALK = "_mylaunch_walk"
_forwards = 0


@replaces(PARTITION, "print_rank_0", "debug", "force")
def ask_for_the_rank_last(original: Any) -> Any:
    def print_rank_0(message: str, debug: bool = False, force: bool = False) -> None:
        if debug or force:
            original(message, debug, force)

    return print_rank_0


@wraps(OFFLOAD, "DeepSpeedZeRoOffload._register_deepspeed_module", "module")
def keep_signatures(original: Any, offload: Any, module: Any, *args: Any, **kwargs: Any) -> None:
    """torch inspects these two functions each time that it applies them."""
    original(offload, module, *args, **kwargs)
    for function in (module.pre_bwd_fn.forward, module.post_bwd_fn.forward):
        function.__signature__ = inspect.signature(function)


@wraps(COORDINATOR, "get_all_parameters", "sub_module", "recurse")
def walk_once(original: Any, sub_module: Any, recurse: bool = False) -> Any:
    if not recurse or torch.compiler.is_compiling():
        return original(sub_module, recurse)
    walked_in, weights = vars(sub_module).get(WALK, (None, []))
    if walked_in != _forwards:
        weights = list(sub_module.named_parameters())
        vars(sub_module)[WALK] = _forwards, weights
    return [*weights, *sub_module.ds_external_parameters()]


@wraps(COORDINATOR, "PartitionedParameterCoordinator.reset_step")
@torch._disable_dynamo
def walk_anew(original: Any, coordinator: Any) -> None:
    """At the start of each forward, since a script may change its model between two."""
    global _forwards
    _forwards += 1
    original(coordinator)
