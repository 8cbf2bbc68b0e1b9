"""On CPU ranks the backward stops at each bucket until all ranks have reduced it (DeepSpeed 0.20).

`overlap_comm` needs a device's streams. Here a bucket is sent at once and stored a little later.
"""

import weakref
from collections import deque
from typing import Any

import torch

from ..recording import recorder
from ..tuning import gloo
from .cpu_collectives import applies  # noqa: F401 (this patch goes with that one)
from .optimizer_step import OPTIMIZER, STAGE3
from .seam import wraps

# Whole gradients are held while under way: one bucket always, and more within both limits.
MOST_BUCKETS, MOST_ELEMENTS = 4, 16_000_000
# For each optimizer, oldest first.
_under_way: "weakref.WeakKeyDictionary[Any, deque[Any]]" = weakref.WeakKeyDictionary()
_finishing: "weakref.WeakSet[Any]" = weakref.WeakSet()


def _takes_a_plain_mean(optimizer: Any, parameters: list[Any]) -> bool:
    return (
        type(optimizer).__name__ == OPTIMIZER
        and not (optimizer.contiguous_gradients or optimizer.offload_optimizer or optimizer.zenflow)
        and optimizer.gradient_predivide_factor == optimizer.sequence_parallel_size == 1
        and optimizer.all2all_process_group is None
        and optimizer._autoep_expert_parallel_group(parameters) is None
    )


@wraps(STAGE3, f"{OPTIMIZER}._{OPTIMIZER}__avg_scatter_grads", "params_to_reduce")
def start(original: Any, optimizer: Any, parameters: list[Any], dtype: torch.dtype) -> Any:
    if optimizer not in _finishing and _takes_a_plain_mean(optimizer, parameters):
        group = optimizer._get_param_partition_group(parameters[0])
        gradients = [parameter.grad for parameter in parameters]
        if gradients[0].dtype == dtype and gloo.suits(group, gradients):
            recorder.tuned("reduce during the backward", True)
            return gloo.Reduce(gradients, group)
    return original(optimizer, parameters, dtype)


@wraps(STAGE3, f"{OPTIMIZER}.partition_grads", "params_to_release", "grad_partitions")
def store_later(original: Any, optimizer: Any, parameters: list[Any], reduce: Any) -> Any:
    if not isinstance(reduce, gloo.Reduce):
        return original(optimizer, parameters, reduce)
    for parameter in parameters:
        parameter.grad = None  # or a later gradient would be added to the one that is being sent
    _under_way.setdefault(optimizer, deque()).append((list(parameters), reduce))
    fitting = MOST_ELEMENTS // max(optimizer.reduce_bucket_size, 1)
    return _store(optimizer, leave=min(fitting, MOST_BUCKETS) or 1)


@torch.no_grad()
def _store(optimizer: Any, leave: int = 0) -> None:
    while len(_under_way.get(optimizer, ())) > leave:
        parameters, reduce = _under_way[optimizer].popleft()
        newer = [parameter.grad for parameter in parameters]
        optimizer.partition_grads(parameters, reduce.wait())  # which also drops each `grad`
        for parameter, gradient in zip(parameters, newer, strict=True):
            if gradient is not None:
                _give_back(parameter, gradient)


def _give_back(parameter: Any, gradient: torch.Tensor) -> None:
    """torch takes only a gradient of the weight's present shape, and the weight may be released."""
    parameter.grad = torch.empty_like(parameter)
    parameter.grad.data = gradient


@wraps(STAGE3, f"{OPTIMIZER}.independent_gradient_partition_epilogue")
def store_all_first(original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    _store(optimizer)
    _finishing.add(optimizer)
    try:
        return original(optimizer, *args, **kwargs)
    finally:
        _finishing.discard(optimizer)
