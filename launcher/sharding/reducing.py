"""ZeRO's reduces of gradients: in one order on all ranks, noted for the path check, and timed.

ZeRO reduces gradients in the order in which they arrive, and pairs them across ranks by position:
https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/runtime/zero/stage_1_and_2.py
"""

import contextlib
import weakref
from typing import Any

import torch

from ..runs import clock
from ..runtime import ranks
from ..runtime.seams import wraps
from ..runtime.zero import OPTIMIZER, STAGE3, STAGE_1_AND_2
from . import barrier, check, postponed
from .direct_reduce import queue_of
from .model import model_of
from .weight import record_of


@wraps("deepspeed.utils.torch", "register_grad_hook", "param", "hook")
def reduce_in_turn(original: Any, param: Any, hook: Any) -> Any:
    """Python cannot free a cycle through such a hook. ZeRO keeps the handle, so that holds it."""
    is_zeros = hook.__module__.startswith(("deepspeed.runtime.", "deepspeed.utils.nvtx"))
    weak = weakref.ref(hook) if is_zeros else lambda: hook

    def gradient_is_ready(weight: Any) -> None:
        if (reduce := weak()) is None:
            return
        if torch.compiler.is_compiling():
            postponed.soon(_at_once, reduce, weight)
        else:
            postponed.now(barrier.call_in_turn, reduce, weight)

    handle = original(param, gradient_is_ready)
    handle.hook = hook
    return handle


def _at_once(hook: Any, weight: Any) -> None:
    if record := record_of(weight):
        record.got_gradient = True
    hook(weight)


@wraps(STAGE3, f"{OPTIMIZER}._{OPTIMIZER}__reduce_and_partition_ipg_grads")
def reduce_a_bucket_at_stage_3(original: Any, optimizer: Any, dtype: torch.dtype) -> None:
    weights = optimizer.ipg_buckets[dtype].params
    model = model_of(optimizer.module)
    if model and model.check:
        # DeepSpeed sorts the bucket, unless it reduces one flat buffer.
        is_sorted = optimizer.reduce_scatter or not optimizer.contiguous_gradients
        ids = [weight.ds_id for weight in weights]
        model.check.note_reduce(weights, sorted(ids) if is_sorted else ids)
    with clock.phase(clock.WAITING):
        original(optimizer, dtype)


@wraps(STAGE3, f"{OPTIMIZER}.independent_gradient_partition_epilogue")
def finish_at_stage_3(original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    model, queue = model_of(optimizer.module), queue_of(optimizer)
    if model is None or queue is None:
        return original(optimizer, *args, **kwargs)
    if optimizer.is_gradient_accumulation_boundary():
        model.held.put_in_buckets(optimizer, list(model.held.sums))  # the last backward missed them
    with queue.drained(optimizer), contextlib.ExitStack() as stack:
        # DeepSpeed gives zeros to one that is frozen now, whatever earlier micro-batches gave it.
        for weight in (w for group in optimizer.fp16_groups for w in group if not w.requires_grad):
            stack.callback(weight.requires_grad_().requires_grad_, False)
        return original(optimizer, *args, **kwargs)


@wraps(STAGE_1_AND_2, "DeepSpeedZeroOptimizer.reduce_ipg_grads")
def reduce_a_bucket_at_stage_2(original: Any, optimizer: Any, comm_dtype: Any = None) -> None:
    groups = optimizer.bit16_groups
    buckets = [b for dtype, b in optimizer.ipg_buckets.items() if comm_dtype in (None, dtype)]
    if watcher := check.watcher_of(group[0] for group in groups if group):
        entries = [entry for bucket in buckets for entry in bucket.params]
        weights = [groups[group][index] for group, index, _ in entries]
        watcher.note_reduce(weights, [number for *_, number in entries])
        if ranks.on_cpu():
            watcher.comparison.compare()  # gloo would abort the rank before the thread has looked
    if optimizer.contiguous_gradients and not all(bucket.buffer for bucket in buckets):
        optimizer.setup_buckets()  # the backward has reached no weight
    with clock.phase(clock.WAITING):
        original(optimizer, comm_dtype)


@wraps(STAGE_1_AND_2, "DeepSpeedZeroOptimizer.reduce_gradients")
def reduce_all_at_stage_1(original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """Stage 1 reduces after the backward, in a fixed order. It only leaves out unused weights."""
    optimizer.setup_buckets()  # in case the backward has reached no weight
    for group in optimizer.bit16_groups if not optimizer.overlap_comm else ():
        for weight in group:
            if weight.requires_grad and optimizer.get_gradient_for_reduction(weight) is None:
                weight.grad = torch.zeros_like(weight)
                if optimizer.use_grad_accum_attribute:
                    optimizer._fill_param_grad_accum_attribute(weight)
    return original(optimizer, *args, **kwargs)
