"""The memory of sharded tensors: each rank has one range of a flat storage, which may be empty."""

import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ..errors import Refusal
from ..runtime.callers import in_script
from ..runtime.zero import name_of
from ..sharding.layout import Layout
from . import quorum, shard_server, side_stream

_numbers = itertools.count()


@dataclass(frozen=True, eq=False)
class Cuts:
    """Rank r has the elements from `bounds[r]` to `bounds[r + 1]`."""

    pool: "Pool"
    weight: Any
    bounds: tuple[int, ...]
    # One rank has all of it. Otherwise it is cut as `weight` is.
    is_owned: bool = False

    @property
    def own(self) -> slice:
        return slice(*self.bounds[self.pool.rank : self.pool.rank + 2])

    @property
    def lengths(self) -> list[int]:
        return [end - start for start, end in itertools.pairwise(self.bounds)]


class Shard:
    """This rank's part of a storage. All views of a tensor share it."""

    def __init__(self, local: torch.Tensor, cuts: Cuts, number: int | None = None) -> None:
        """All ranks make the same shards in the same order, except those that bring a `number`."""
        self.local, self.cuts = local, cuts
        self.number = cuts.pool.register(self) if number is None else number

    def set_apart(self) -> None:
        """Before its memory is used for other values."""
        self.local = self.local.clone()


class Pool:
    """One engine's shards, and the way to the other ranks' parts of them."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        self.layout, self.rank, self._device = layout, layout.rank, device
        # In a step all ranks do the same. Outside one, a script may read on one rank alone.
        self.is_stepping = False
        self.gathered_bytes = self._version = 0
        # The part of the shard with this negative number. It may not have been made on this rank.
        self.find_unmade: Callable[[int], torch.Tensor | None] = lambda _: None
        self._shards: weakref.WeakValueDictionary[int, Shard] = weakref.WeakValueDictionary()
        self._count, self._name = itertools.count(), f"optimizer/{next(_numbers)}"
        shard_server.sources[self._name] = self

    def register(self, shard: Shard) -> int:
        self._shards[number := next(self._count)] = shard
        return number

    def cuts_of(self, weight: Any) -> Cuts:
        lengths = (length for _, length in self.layout.pieces[weight].ranges)
        return Cuts(self, weight, (0, *itertools.accumulate(lengths)))

    def changed(self) -> None:
        side_stream.note_write()
        self._version += 1

    def whole(self, shard: Shard) -> torch.Tensor:
        """A flat copy of the storage."""
        local, cuts = shard.local, shard.cuts
        if self.is_stepping or quorum.all_come_soon(f"{self._name}/{shard.number}"):
            self.gathered_bytes += cuts.bounds[-1] * local.element_size()
            return self.joined(local, cuts.own, cuts.bounds[-1])
        flat = shard_server.current().fetch_pieces(
            self._name, shard.number, self._version, cuts.lengths
        )
        if flat is None:
            raise Refusal(
                f"{in_script('One rank alone')} reads the optimizer's state of "
                f"{name_of(cuts.weight)}, which the other ranks have changed since. Read it on all "
                "ranks, or follow the reads with accelerator.wait_for_everyone()."
            )
        return flat.to(local)

    def joined(self, local: torch.Tensor, place: slice, length: int) -> torch.Tensor:
        """A collective. It is a sum of bytes and zeros, since the parts have any length."""
        flat = torch.zeros(length, dtype=local.dtype, device=self._device)
        flat[place] = local
        torch.distributed.all_reduce(flat.view(torch.uint8), group=self.layout.group)
        return flat.to(local.device)

    def has_reached(self, version: int) -> bool:
        return self._version >= version

    def piece_for_a_reader(self, number: int, version: int) -> torch.Tensor | None:
        """On the thread that serves. None if this rank has gone on and changed its state."""
        shard = self._shards.get(number)
        local = shard.local if shard else self.find_unmade(number) if number < 0 else None
        if local is None or self._version != version:
            return None
        with side_stream.entered(self._device):
            piece = local.to("cpu", torch.float32, copy=True)
        return piece if self._version == version else None
