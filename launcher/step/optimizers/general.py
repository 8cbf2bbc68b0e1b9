"""Run any optimizer's own code on all ranks, over sharded weights, gradients and state."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ...runtime import ranks
from ...runtime.zero import full_shape, weights_of
from ...tensors import guard
from ...tensors.sharded import cannot, cut
from ...tensors.storage import Pool
from .kinds import Member
from .masters import GradientOf, Left, Masters


def optimizers_in(optimizer: Any) -> list[Any]:
    """Itself, and those that it wraps."""
    found = [optimizer]
    for outer in found:
        for value in vars(outer).values():
            for each in value if isinstance(value, list | tuple) else [value]:
                if isinstance(each, torch.optim.Optimizer) and each not in found:
                    found.append(each)
    return found


class General:
    def __init__(self, member: Member, pool: Pool, device: torch.device) -> None:
        self._member, self._pool, self._device = member, pool, device
        self.masters = Masters([w for w in member.weights if w in pool.layout.pieces], pool)
        self._has_told = False
        self.take_in()

    def call(
        self,
        method: Callable[[], Any],
        gradient_of: GradientOf | None = None,
        left: Left | None = None,
    ) -> None:
        """A collective."""
        pool = self._pool
        self.take_in()
        for weight in weights_of(self._member.optimizer):
            if weight not in pool.layout.pieces:
                guard.even_in_a_call(weight)
        pool.gathered_bytes, pool.is_stepping = 0, True
        try:
            with self._same_draws(), self.masters.as_the_weights(gradient_of, left):
                method()
        except RuntimeError as error:
            if "data pointer" not in str(error):
                raise
            raise cannot("hands a kernel the memory of a tensor") from error
        finally:
            pool.is_stepping = False
        if pool.gathered_bytes and pool.layout.ranks > 1 and not self._has_told:
            self._has_told = True
            ranks.tell(
                f"{self._member.name} needs whole tensors: its step has gathered "
                f"{pool.gathered_bytes / 2**20:,.1f} MiB, and each rank repeats the work on them."
            )

    def take_in(self) -> None:
        """A collective. Shard whole state of a weight's shape, as from `load_state_dict`."""
        pieces, flat = self._pool.layout.pieces, self._pool.layout.flats[0]
        states = (optimizer.state for optimizer in optimizers_in(self._member.optimizer))
        found = [
            (weight, entries, name)
            for state in states
            for weight, entries in state.items()
            if isinstance(weight, torch.Tensor) and weight in pieces and isinstance(entries, dict)
            for name in entries
            if _is_whole(entries[name], weight)
        ]
        if not found:
            return
        # Garbage may still refer to a tensor on only some ranks.
        own = [_is_unshared(entries, name) for _, entries, name in found]
        agreed = ranks.vote(own, device=self._device, group=self._pool.layout.group)
        for weight, entries, name in itertools.compress(found, agreed):
            tensor = cut(entries[name], self._pool.cuts_of(weight))
            is_short = tensor.dtype in (torch.bfloat16, torch.float16)
            dtype = flat.dtype if is_short and weight.dtype == tensor.dtype else None
            tensor.shard.local = tensor.shard.local.to(flat.device, dtype)
            entries[name] = type(tensor)(tensor.shard, tensor.shape)

    @contextlib.contextmanager
    def _same_draws(self) -> Iterator[None]:
        """A random projection must be one for all parts, also if the ranks' seeds differ."""
        layout = self._pool.layout
        generators: list[Any] = [torch] + [torch.cuda] * (self._device.type == "cuda")
        own = [generator.get_rng_state() for generator in generators]
        shared = torch.cat(own).to(self._device)
        torch.distributed.broadcast(shared, group=layout.group, group_src=0)
        pairs = zip(generators, own, shared.cpu().split(list(map(len, own))), strict=True)
        differing = [each for each in pairs if not each[1].equal(each[2])]
        for generator, _, state in differing:
            generator.set_rng_state(state.clone())
        yield
        for generator, state, _ in differing:
            generator.set_rng_state(state)


def _is_whole(value: Any, weight: Any) -> bool:
    return type(value) is torch.Tensor and value.numel() > 1 and value.shape == full_shape(weight)


def _is_unshared(entries: dict[str, Any], name: str) -> bool:
    """Whatever else refers to the tensor, or to its memory, would not see a shard change."""
    if sys.getrefcount(entries[name]) > 2:
        return False
    return torch._C._storage_Use_Count(entries[name].untyped_storage()._cdata) <= 2
