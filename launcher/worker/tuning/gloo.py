"""ZeRO-3's gather and reduce for a few CPU ranks, as sends from source to destination.

gloo's reduce-scatter is a copy and a whole all-reduce, its all-gather copies its result, and
DeepSpeed concatenates before and after both.
"""

from typing import Any

import torch

# Each rank talks to every other, which does not scale as gloo's rings do.
MOST_RANKS = 8
# Parts with fewer elements travel together: a message costs more than a copy of them.
SMALL = 32_768
GATHER_TAG, REDUCE_TAG = 0x6D01, 0x6D02


def suits(group: Any, tensors: list[torch.Tensor]) -> bool:
    return (
        1 < group.size() <= MOST_RANKS
        and all(t.is_cpu and t.is_contiguous() and t.dtype == tensors[0].dtype for t in tensors)
        and torch.distributed.get_backend(group) == "gloo"
    )


class Transfers:
    """Sends and receives under way. A receiver lists its parts as the sender does."""

    def __init__(self, group: Any, tag: int) -> None:
        self.group, self.tag = group, tag
        self.peers = [peer for peer in range(group.size()) if peer != group.rank()]
        self._pending: list[Any] = []
        self._to_unpack: list[tuple[list[torch.Tensor], torch.Tensor]] = []

    def send(self, parts: list[torch.Tensor], peer: int) -> None:
        small, large = _by_size(parts)
        for message in [torch.cat(small), *large] if small else large:
            self._pending.append(self.group.send([message], peer, self.tag))

    def receive(self, parts: list[torch.Tensor], peer: int) -> None:
        small, messages = _by_size(parts)
        if small:
            messages.insert(0, small[0].new_empty(sum(part.numel() for part in small)))
            self._to_unpack.append((small, messages[0]))
        for message in messages:
            self._pending.append(self.group.recv([message], peer, self.tag))

    def finish(self) -> None:
        for transfer in self._pending:
            transfer.wait()
        for parts, packed in self._to_unpack:
            torch._foreach_copy_(parts, packed.split([part.numel() for part in parts]))
        self._pending, self._to_unpack = [], []


def _by_size(parts: list[torch.Tensor]) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    return [p for p in parts if 0 < p.numel() < SMALL], [p for p in parts if p.numel() >= SMALL]


class Gather:
    """Has the interface of DeepSpeed's all-gather handles."""

    def __init__(self, parameters: list[Any], group: Any) -> None:
        shards = [parameter.ds_tensor.detach() for parameter in parameters]
        wholes = [shard.new_empty((group.size(), shard.numel())) for shard in shards]
        places = list(zip(*(whole.unbind() for whole in wholes), strict=True))
        self.transfers = Transfers(group, GATHER_TAG)
        for peer in self.transfers.peers:
            self.transfers.receive(list(places[peer]), peer)
            self.transfers.send(shards, peer)
        torch._foreach_copy_(places[group.rank()], shards)
        for parameter in parameters:
            parameter.ds_status = type(parameter.ds_status).INFLIGHT
        self.gathered = list(zip(parameters, wholes, strict=True))

    def wait(self, **_: Any) -> None:
        self.transfers.finish()
        for parameter, whole in self.gathered:
            padded = whole.numel() > parameter.ds_numel
            weights = whole.view(-1)[: parameter.ds_numel] if padded else whole
            parameter.data = weights.view(parameter.ds_shape)
            parameter.ds_status = type(parameter.ds_status).AVAILABLE
        self.gathered = []


class Reduce:
    """The mean of each gradient over the ranks, under way. It is written over the gradient."""

    def __init__(self, gradients: list[torch.Tensor], group: Any) -> None:
        parts = list(zip(*(_split(g.view(-1), group.size()) for g in gradients), strict=True))
        self.own = list(parts[group.rank()])
        self.transfers = Transfers(group, REDUCE_TAG)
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
