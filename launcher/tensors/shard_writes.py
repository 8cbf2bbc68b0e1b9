"""Put a whole value into this rank's shard, and into the optimizer's fp32 copy of it.

DeepSpeed drops a gathered weight with whatever was written to it. Under `modifier_rank` it keeps
the write, but the next step brings the old value back from the optimizer's copy:
https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/runtime/zero/partition_parameters.py
"""

from typing import Any

import torch

from ..runtime.seams import wraps
from ..runtime.zero import PARTITION, engines, is_gathered
from ..sharding.weight import record_of
from . import write_log

WRITES, IN_TRAINING = "_mylaunch_writes", "_mylaunch_written_in_training"
_optimizer_steps = 0


def stepped() -> None:
    global _optimizer_steps
    _optimizer_steps += 1


def stamp(weight: Any) -> tuple[int, int]:
    """It changes whenever the weight's values may have changed."""
    return _optimizer_steps, vars(weight).get(WRITES, 0)


def was_written_in_training(weight: Any) -> bool:
    return IN_TRAINING in vars(weight)


def finish_prefetch(weight: Any) -> None:
    if weight.ds_status.name == "INFLIGHT":
        for engine in engines():
            if handle := getattr(engine.module, "ds_inflight_param_registry", {}).get(weight):
                handle.wait()


def write(weight: Any, whole: torch.Tensor) -> None:
    """No collective: each rank keeps its own part. A weight that was gathered stays so."""
    finish_prefetch(weight)
    status, users = weight.ds_status, weight.ds_active_sub_modules
    whole = whole.detach().to(weight.device)
    if not torch.distributed.is_initialized():
        _write_after_the_group(weight, whole)
        return
    if is_gathered(weight):
        with torch.inference_mode(weight.is_inference()):
            whole = weight.data.copy_(whole) if whole.dtype == weight.dtype else whole.clone()
    weight.data, weight.ds_status, weight.ds_active_sub_modules = whole, status.AVAILABLE, set()
    weight.partition(has_been_updated=True)
    weight.ds_active_sub_modules = users
    if status == status.AVAILABLE:
        weight.data, weight.ds_status = whole, status


@torch.no_grad()
def _write_after_the_group(weight: Any, whole: torch.Tensor) -> None:
    """As after `accelerator.end_training()`. DeepSpeed needs the group, and no step follows."""
    vars(weight)[WRITES] = vars(weight).get(WRITES, 0) + 1
    shard = weight.ds_tensor
    own = whole.reshape(-1)[weight.ds_process_group.rank() * shard.ds_numel :][: shard.ds_numel]
    shard[: len(own)].copy_(own)
    if is_gathered(weight):
        weight.data.copy_(whole)


@wraps(PARTITION, "Init._partition", "param_list", "has_been_updated")
def keep_writes(
    original: Any, init: Any, param_list: Any, has_been_updated: bool = False, **options: Any
) -> None:
    for weight in param_list:
        written = write_log.was_written(weight) or has_been_updated
        if written := written and is_gathered(weight):
            _before_update(weight)
        original(init, [weight], has_been_updated=written or has_been_updated, **options)
        # DeepSpeed gathers on a stream that does not wait for this one.
        if written and weight.is_cuda and engines():
            torch.cuda.current_stream().synchronize()


@torch.no_grad()
def _before_update(weight: Any) -> None:
    vars(weight)[WRITES] = vars(weight).get(WRITES, 0) + 1
    if record_of(weight):
        vars(weight)[IN_TRAINING] = True
    shard = weight.ds_tensor
    optimizer: Any = getattr(weight, "_z3_optimizer", None)
    if getattr(shard, "final_location", None) == "nvme" and shard.status.name == "NOT_AVAILABLE":
        weight.nvme_swapper.swap_in([weight], async_op=False)
    if (
        weight.ds_id not in getattr(optimizer, "grad_position", ())
        or weight.shape != weight.ds_shape
    ):
        return
    length = weight.partition_numel()
    own = weight.data.reshape(-1)[weight.ds_process_group.rank() * length :][:length]
    own = torch.nn.functional.pad(own, (0, length - own.numel()))
    # DeepSpeed's accessors pass over a weight that has been frozen since, but its step does not.
    trains, weight.requires_grad = weight.requires_grad, True
    # They also wait for the stream of the reduce, which leaves the fp32 copy alone. That may be the
    # default stream, and a barrier may hold it until this write has landed.
    reduce_stream = optimizer.reduce_and_partition_stream
    if weight.is_cuda:
        optimizer.reduce_and_partition_stream = torch.cuda.current_stream()
    try:
        master = optimizer.get_local_fp32_param(weight)
        optimizer.set_local_hp_param(write_log.merge_into(master, own), weight)
    finally:
        weight.requires_grad, optimizer.reduce_and_partition_stream = trains, reduce_stream
