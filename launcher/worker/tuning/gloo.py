"""ZeRO-3's gather and reduce for a few CPU ranks, as sends from source to destination.

gloo's reduce-scatter is a copy and a whole all-reduce, its all-gather copies its result, and
DeepSpeed concatenates before and after both.
"""

from typing import Any

import torch

# Each rank talks to every other, which does not scale as gloo's rings do.
MOST_RANKS = 8
GATHER_TAG, REDUCE_TAG = 0x6D01, 0x6D02


def suits(group: Any, tensors: list[torch.Tensor]) -> bool:
    return (
        1 < group.size() <= MOST_RANKS
        and all(tensor.is_cpu and tensor.is_contiguous() for tensor in tensors)
        and torch.distributed.get_backend(group) == "gloo"
    )


def _peers(group: Any) -> list[int]:
    return [peer for peer in range(group.size()) if peer != group.rank()]


class Gather:
    """Has the interface of DeepSpeed's all-gather handles."""

    def __init__(self, parameters: list[Any], group: Any) -> None:
        self.transfers, self.gathered = [], []
        for parameter in parameters:
            shard = parameter.ds_tensor.detach()
            whole = shard.new_empty((group.size(), shard.numel()))
            for peer in _peers(group):
                self.transfers.append(group.recv([whole[peer]], peer, GATHER_TAG))
                self.transfers.append(group.send([shard], peer, GATHER_TAG))
            whole[group.rank()].copy_(shard)
            parameter.ds_status = type(parameter.ds_status).INFLIGHT
            self.gathered.append((parameter, whole))

    def wait(self, **_: Any) -> None:
        for transfer in self.transfers:
            transfer.wait()
        for parameter, whole in self.gathered:
            parameter.data = whole.view(-1)[: parameter.ds_numel].view(parameter.ds_shape)
            parameter.ds_status = type(parameter.ds_status).AVAILABLE
        self.transfers, self.gathered = [], []


def average_and_scatter(gradients: list[torch.Tensor], group: Any) -> list[torch.Tensor]:
    """This rank's part of the mean of each gradient. The last parts may be short or empty."""
    ranks = group.size()
    transfers, sums = [], []
    for gradient in gradients:
        flat, length = gradient.view(-1), -(-gradient.numel() // ranks)
        parts = [flat[rank * length : (rank + 1) * length] for rank in range(ranks)]
        own = parts[group.rank()]
        theirs = [torch.empty_like(own) for _ in range(ranks - 1)]
        for peer, buffer in zip(_peers(group), theirs, strict=True):
            if own.numel():
                transfers.append(group.recv([buffer], peer, REDUCE_TAG))
            if parts[peer].numel():
                transfers.append(group.send([parts[peer]], peer, REDUCE_TAG))
        sums.append((own, theirs))
    for transfer in transfers:
        transfer.wait()
    for own, theirs in sums:
        for count, other in enumerate(theirs, start=2):
            own.lerp_(other, 1 / count)  # a running mean: one pass, and no overflow in fp16
    return [own for own, _ in sums]
