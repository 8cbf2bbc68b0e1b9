"""Make ZeRO-3 obey a block's `keeps_weights` and `holds_gradients`, which the budget sets.

DeepSpeed's `stage3_max_reuse_distance` looks no further than the end of one backward:
https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/runtime/zero/partitioned_param_coordinator.py
"""

from typing import Any

from ..runtime.seams import wraps
from ..runtime.zero import COORDINATOR, OPTIMIZER, STAGE3, Module, full_bytes, is_gathered
from .block import is_kept, owner_of
from .model import model_holding, model_of

CLASS = "PartitionedParameterCoordinator"


@wraps(COORDINATOR, f"{CLASS}._{CLASS}__release_param", "param")
def release_unless_kept(original: Any, coordinator: Any, param: Any, *args: Any) -> None:
    if is_kept(param) and not param.ds_persist:
        return
    was_gathered, model = is_gathered(param), model_holding(param)
    original(coordinator, param, *args)
    if model and model.lead and was_gathered and not is_gathered(param):
        model.lead.released(full_bytes(param))


@wraps(COORDINATOR, f"{CLASS}.release_and_reset_all", "module")
def release_the_kept_too(original: Any, coordinator: Any, module: Module) -> None:
    owners = filter(None, map(owner_of, module.parameters()))
    keeping = {block for block in owners if block.keeps_weights}
    for block in keeping:
        block.keeps_weights = False
    original(coordinator, module)
    for block in keeping:
        block.keeps_weights = True


@wraps(STAGE3, f"{OPTIMIZER}.reduce_ready_partitions_and_remove_grads", "param")
def reduce_unless_held(original: Any, optimizer: Any, param: Any) -> None:
    owner, model = owner_of(param), model_holding(param)
    may_hold = owner and owner.holds_gradients and param.grad is not None
    if not (model and may_hold and model.held.hold(optimizer, param)):
        original(optimizer, param)


@wraps(STAGE3, f"{OPTIMIZER}.zero_grad")
def drop_the_sums_too(original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
    if model := model_of(optimizer.module):
        model.held.sums.clear()
    original(optimizer, *args, **kwargs)


@wraps(STAGE3, f"{OPTIMIZER}.get_fp32_grad_partitions")
@wraps(STAGE3, f"{OPTIMIZER}._get_fp32_grad_state_partition")
def reduce_before_a_script_looks(original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """These serve `safe_get_full_grad` and its kin."""
    model = model_of(optimizer.module)
    if model and not optimizer.is_gradient_accumulation_boundary():
        model.held.are_read_early = True
        model.held.reduce(optimizer, list(model.held.sums))
    return original(optimizer, *args, **kwargs)
