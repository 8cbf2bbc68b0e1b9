"""ZeRO-3's gradient reduce: the mean of each gradient, of which each rank keeps its part.

DeepSpeed packs a bucket with a Python slice for each gradient and rank. On CPU ranks its backward
then waits for the result, since `overlap_comm` needs a device's streams:
https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/runtime/zero/stage3.py

Here a few CPU ranks send the parts straight to their owners, and store the result a few buckets
later. All other ranks pack the bucket in one call.
"""

import contextlib
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

from ..runs import recorder
from ..runtime.seams import wraps
from ..runtime.zero import OPTIMIZER, STAGE3, set_gradient
from . import gloo
from .block import block_of

# Whole gradients are held while under way: one bucket always, and more within both limits.
MOST_BUCKETS, MOST_ELEMENTS = 4, 16_000_000
QUEUE = "_mylaunch_reduces"


@wraps(STAGE3, "reduce_scatter_coalesced", "tensors", "group")
def reduce(original: Any, tensors: list[torch.Tensor], group: Any = None) -> Any:
    if group is None:
        return original(tensors, group)
    if gloo.suits(group, tensors):
        return DirectReduce(tensors, group).wait()
    flat = [tensor.view(-1) for tensor in tensors]
    if group.size() == 1:
        return flat
    if len(flat) == 1 or any(not t.numel() or t.dtype != flat[0].dtype for t in flat):
        return original(tensors, group)
    return _packed_reduce(flat, group)


def _packed_reduce(flat: list[torch.Tensor], group: Any) -> list[torch.Tensor]:
    import deepspeed.comm

    recorder.tuned("buckets packed in one call", True)
    count, rank = group.size(), group.rank()
    packed = torch._chunk_cat(flat, 0, count).div_(count)
    deepspeed.comm.reduce_scatter_fn(packed[rank], packed.view(-1), group=group)
    sizes = [tensor.numel() for tensor in flat]
    lengths = [-(-size // count) for size in sizes]
    return [
        part[: max(size - rank * length, 0)] if size % count else part
        for part, size, length in zip(packed[rank].split(lengths), sizes, lengths, strict=True)
    ]


class DirectReduce:
    """A reduce that is under way. The mean is written over this rank's part of each gradient."""

    def __init__(self, gradients: list[torch.Tensor], group: Any) -> None:
        parts = list(zip(*(_split(g.view(-1), group.size()) for g in gradients), strict=True))
        self.own = list(parts[group.rank()])
        self.transfers = gloo.Transfers(group, gloo.REDUCE, gradients)
        self.received = [list(map(torch.empty_like, self.own)) for _ in self.transfers.peers]
        for peer, theirs in zip(self.transfers.peers, self.received, strict=True):
            self.transfers.receive(theirs, peer)
            self.transfers.send(list(parts[peer]), peer)

    @torch.no_grad()
    def wait(self) -> list[torch.Tensor]:
        """This rank's part of each mean. The last ranks' parts may be short or empty."""
        self.transfers.finish()
        for count, theirs in enumerate(self.received, start=2):
            torch._foreach_lerp_(self.own, theirs, 1 / count)  # a running mean: no overflow in fp16
        self.received = []
        return self.own


def _split(flat: torch.Tensor, ranks: int) -> tuple[torch.Tensor, ...]:
    length = -(-flat.numel() // ranks)
    return flat.tensor_split([rank * length for rank in range(1, ranks)])


def _takes_a_plain_mean(optimizer: Any, parameters: list[Any]) -> bool:
    return (
        type(optimizer).__name__ == OPTIMIZER
        and not (optimizer.contiguous_gradients or optimizer.offload_optimizer or optimizer.zenflow)
        and optimizer.gradient_predivide_factor == optimizer.sequence_parallel_size == 1
        and optimizer.all2all_process_group is None
        and optimizer._autoep_expert_parallel_group(parameters) is None
    )


@wraps(STAGE3, f"{OPTIMIZER}._{OPTIMIZER}__avg_scatter_grads", "params_to_reduce")
def start_without_waiting(
    original: Any, optimizer: Any, parameters: list[Any], dtype: torch.dtype
) -> Any:
    queue = queue_of(optimizer)
    if queue and queue.is_open and _takes_a_plain_mean(optimizer, parameters):
        group = optimizer._get_param_partition_group(parameters[0])
        gradients = [parameter.grad for parameter in parameters]
        if gradients[0].dtype == dtype and gloo.suits(group, gradients):
            recorder.tuned("reduce during the backward", True)
            return DirectReduce(gradients, group)
    return original(optimizer, parameters, dtype)


@wraps(STAGE3, f"{OPTIMIZER}.partition_grads", "params_to_release", "grad_partitions")
def store_later(original: Any, optimizer: Any, parameters: list[Any], reduce: Any) -> Any:
    queue = queue_of(optimizer)
    if queue and isinstance(reduce, DirectReduce):
        return queue.add(optimizer, parameters, reduce)
    return original(optimizer, parameters, reduce)


class ReduceQueue:
    """A model's reduces that are under way, the oldest first."""

    def __init__(self) -> None:
        self.is_open = True
        self._under_way: deque[tuple[list[Any], DirectReduce]] = deque()

    def add(self, optimizer: Any, parameters: list[Any], reduce: DirectReduce) -> None:
        for parameter in parameters:
            parameter.grad = (
                None  # or a later gradient would be added to the one that is being sent
            )
        self._under_way.append((list(parameters), reduce))
        fitting = MOST_ELEMENTS // max(optimizer.reduce_bucket_size, 1)
        self._store(optimizer, leave=min(fitting, MOST_BUCKETS) or 1)

    @contextlib.contextmanager
    def drained(self, optimizer: Any) -> Iterator[None]:
        """All results are stored, and so is that of a reduce which starts meanwhile."""
        self._store(optimizer, leave=0)
        self.is_open = False
        try:
            yield
        finally:
            self.is_open = True

    @torch.no_grad()
    def _store(self, optimizer: Any, leave: int) -> None:
        while len(self._under_way) > leave:
            parameters, reduce = self._under_way.popleft()
            newer = [parameter.grad for parameter in parameters]
            optimizer.partition_grads(parameters, reduce.wait())  # which also drops each `grad`
            for parameter, gradient in zip(parameters, newer, strict=True):
                if gradient is not None:
                    set_gradient(parameter, gradient)


def queue_of(optimizer: Any) -> ReduceQueue | None:
    if block_of(optimizer.module) and QUEUE not in vars(optimizer):
        vars(optimizer)[QUEUE] = ReduceQueue()
    return vars(optimizer).get(QUEUE)
