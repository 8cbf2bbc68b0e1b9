"""Add up a weight's gradients on each rank, and reduce them once a step.

DeepSpeed's `coalesce_grad_reduction` does so for all weights or none, and leaves the sums in
`weight.grad`, where a script's `zero_grad` would drop them. This uses the same place in ZeRO-3:
https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/runtime/zero/stage3.py
"""

import weakref
from typing import Any

import torch

from ...runtime.seams import wraps
from ...runtime.zero import OPTIMIZER, STAGE3
from ..reduce import set_gradient
from .weights import Unit, size

_of_optimizer: "weakref.WeakKeyDictionary[Any, Gradients]" = weakref.WeakKeyDictionary()


class Gradients:
    def __init__(self, engine: Any, all_units: list[Unit], micro_batches: int) -> None:
        self.optimizer = weakref.proxy(optimizer := engine.optimizer)
        trained = {weight for group in optimizer.fp16_groups for weight in group}
        self.units = [u for unit in all_units if (u := [w for w in unit if w in trained])]
        self.limit: str | None = None
        if micro_batches == 1:
            self.units = []
        elif optimizer.gradient_accumulation_dtype != optimizer.dtype:
            self.units, self.limit = [], "data_types.grad_accum_dtype"
        self.prices = list(map(size, self.units))
        self.wanted: set[Any] = set()
        self.sums: dict[Any, torch.Tensor] = {}
        self._count = 0
        _of_optimizer[optimizer] = self

    def held_bytes(self) -> int:
        return sum(total.nbytes for total in self.sums.values())

    def keep(self, count: int) -> None:
        """A collective, if it is fewer than before."""
        if count != self._count:
            self._count = count
            self.wanted = {weight for unit in self.units[:count] for weight in unit}
            if self.hand_over([weight for weight in self.sums if weight not in self.wanted]):
                self.optimizer.independent_gradient_partition_epilogue()

    def hand_over(self, weights: list[Any]) -> bool:
        """Put these sums in ZeRO's buckets. True if there were any."""
        for weight in sorted(weights, key=lambda weight: weight.ds_id):
            set_gradient(weight, self.sums.pop(weight))
            self.optimizer.reduce_independent_p_g_buckets_and_remove_grads(weight)
        return bool(weights)


@wraps(STAGE3, f"{OPTIMIZER}.reduce_ready_partitions_and_remove_grads", "param")
def add_up_until_the_boundary(original: Any, optimizer: Any, param: Any) -> None:
    held = _of_optimizer.get(optimizer)
    if held and param in held.wanted and param.grad is not None:
        if (earlier := held.sums.pop(param, None)) is not None:
            param.grad.data.add_(earlier)
        script_adds_up = optimizer._coalesce_grad_reduction
        if not (optimizer.is_gradient_accumulation_boundary() or script_adds_up):
            held.sums[param], param.grad = param.grad.detach(), None
            return
    original(optimizer, param)


@wraps(STAGE3, f"{OPTIMIZER}.independent_gradient_partition_epilogue")
def reduce_what_the_last_backward_missed(original: Any, optimizer: Any, *args: Any) -> Any:
    if (held := _of_optimizer.get(optimizer)) and optimizer.is_gradient_accumulation_boundary():
        held.hand_over(list(held.sums))
    return original(optimizer, *args)


@wraps(STAGE3, f"{OPTIMIZER}.zero_grad")
def drop_the_sums_too(original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
    if held := _of_optimizer.get(optimizer):
        held.sums.clear()
    original(optimizer, *args, **kwargs)


@wraps(STAGE3, f"{OPTIMIZER}.get_fp32_grad_partitions")
@wraps(STAGE3, f"{OPTIMIZER}.get_fp32_grad_for_param")
@wraps(STAGE3, f"{OPTIMIZER}.set_fp32_grad_for_param")
@wraps(STAGE3, f"{OPTIMIZER}.get_local_fp32_grad_for_param")
@wraps(STAGE3, f"{OPTIMIZER}.set_local_grad_for_param")
def reduce_before_a_script_looks(original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """These serve `safe_get_full_grad` and its kin."""
    if (held := _of_optimizer.get(optimizer)) and not optimizer.is_gradient_accumulation_boundary():
        held.keep(0)
        held.units, held.prices, held.limit = [], [], "the script, which reads them early"
    return original(optimizer, *args, **kwargs)
