"""Step an optimizer on whole weights. Each has an owner rank, which also keeps its state.

The ranks send their pieces of the fp32 copy and of the gradient to the owner, and get the new piece
back. They do so in rounds, so that a rank holds only a few whole weights at a time.
"""

import contextlib
import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ...runtime.zero import full_shape, set_gradient
from ...tensors import write_log
from ...tensors.sharded import Sharded, own_part
from ...tensors.storage import Cuts, Pool, Shard
from .kinds import Member
from .runs import placed
from .twins import given, twin_of

# For each rank in one round, or else one weight. A round holds about four fp32 copies of that.
ROUND_ELEMENTS = 1 << 25
# For each rank, the weights that it owns in one round.
Round = list[list[Any]]
PieceOf = Callable[[Any], torch.Tensor]


class Owners:
    def __init__(self, member: Member, pool: Pool, device: torch.device) -> None:
        self._member, self._pool, self._layout, self._device = member, pool, pool.layout, device
        self._twin = twin_of(member.optimizer)
        self._weights = [weight for weight in member.weights if weight in pool.layout.pieces]
        self._owned = _share_out(self._weights, pool.layout.ranks)
        self._owner = {weight: rank for rank, own in enumerate(self._owned) for weight in own}
        self.take_in()

    def cuts_of(self, weight: Any, size: int) -> Cuts:
        ranks = range(self._layout.ranks + 1)
        return Cuts(
            self._pool, weight, tuple(size * (r > self._owner[weight]) for r in ranks), True
        )

    def take_in(self) -> None:
        """On all ranks. Move state that the script has set or loaded to its owner."""
        flat, state = self._layout.flats[0], self._member.optimizer.state
        for weight in filter(state.get, self._weights):
            for name, value in state[weight].items():
                is_in_place = isinstance(value, Sharded) and value.is_flat
                is_in_place = is_in_place and value.shard.cuts.pool is self._pool
                if not torch.is_tensor(value) or (
                    is_in_place and value.shard.cuts.weight is weight
                ):
                    continue
                cuts = self.cuts_of(weight, value.numel())
                local = placed(own_part(value, cuts), name, flat, self._twin)
                local = local.to(flat.dtype) if _is_short(local) else local
                state[weight][name] = Sharded(Shard(local, cuts), value.shape)

    def step(self, gradient_of: PieceOf, skipped: set[Any]) -> None:
        """A collective."""
        self.take_in()
        shown, rank = self._member.optimizer.state, self._layout.rank
        own = [weight for weight in self._owned[rank] if weight not in skipped]
        state: Any = defaultdict(dict)
        for weight in filter(shown.get, own):
            state[weight] = {name: _at_its_owner(value) for name, value in shown[weight].items()}
        for owned in self._rounds(skipped):
            values = self._to_owners(owned, self._layout.master)
            gradients = self._to_owners(owned, gradient_of)
            chosen = [[w for w in group if w in values] for group in self._member.groups]
            with _in_place_of_their_own(values, gradients), given(self._twin, chosen, state):
                self._twin.step()
            del gradients
            self._from_owners(owned, values, rank)
        # torch's own keep only tensors, which stay the same ones after a weight's first step.
        is_torchs = type(self._twin).__module__.startswith("torch.")
        if not (is_torchs and all(w in skipped or shown.get(w) for w in self._weights)):
            self._show(state)

    def _show(self, state: dict[Any, dict[str, Any]]) -> None:
        """A collective: all ranks learn what entries there are."""
        numbers = {weight: number for number, weight in enumerate(self._weights)}
        own = {numbers[w]: {k: _described(v) for k, v in state[w].items()} for w in state}
        everyones: list[Any] = [None] * self._layout.ranks
        torch.distributed.all_gather_object(everyones, own, self._layout.group)
        device = self._layout.flats[0].device
        for number, entries in (pair for each in everyones for pair in each.items()):
            weight = self._weights[number]
            for name, (value, tensor) in entries.items():
                if tensor:
                    shape, dtype, is_cpu = tensor
                    nothing = torch.empty(0, dtype=dtype, device="cpu" if is_cpu else device)
                    local = state[weight][name].reshape(-1) if weight in state else nothing
                    value = Sharded(Shard(local, self.cuts_of(weight, math.prod(shape))), shape)
                self._member.optimizer.state[weight][name] = value

    def _rounds(self, skipped: set[Any]) -> list[Round]:
        chunks = [_in_chunks([w for w in own if w not in skipped]) for own in self._owned]
        count = max(map(len, chunks))
        return [[own[n] if n < len(own) else [] for own in chunks] for n in range(count)]

    def _to_owners(self, owned: Round, piece_of: PieceOf) -> dict[Any, torch.Tensor]:
        pieces, own = self._layout.pieces, owned[self._layout.rank]
        sent = [[piece_of(weight) for weight in weights] for weights in owned]
        lengths = [[pieces[w].ranges[rank][1] for w in own] for rank in range(len(owned))]
        received = self._exchange(sent, lengths)
        device = self._layout.flats[0].device
        return {
            weight: torch.cat(parts).view(full_shape(weight)).to(device)
            for weight, parts in zip(own, zip(*received, strict=True), strict=True)
        }

    def _from_owners(self, owned: Round, values: dict[Any, torch.Tensor], rank: int) -> None:
        pieces = self._layout.pieces
        flat = {weight: value.reshape(-1) for weight, value in values.items()}
        sent = [
            [flat[weight].narrow(0, *pieces[weight].ranges[peer]) for weight in owned[rank]]
            for peer in range(len(owned))
        ]
        lengths = [[pieces[weight].length for weight in weights] for weights in owned]
        for weights, parts in zip(owned, self._exchange(sent, lengths), strict=True):
            for weight, part in zip(weights, parts, strict=True):
                self._layout.master(weight).copy_(part)

    def _exchange(self, sent: list[list[torch.Tensor]], lengths: list[list[int]]) -> list[Any]:
        """`sent` has the parts for each rank, and `lengths` those of the parts from each."""
        nothing = torch.empty(0, dtype=torch.float32, device=self._device)
        outgoing = torch.cat([nothing, *(part.to(nothing) for parts in sent for part in parts)])
        sizes = list(map(sum, lengths))
        incoming = nothing.new_empty(sum(sizes))
        own_sizes = [sum(map(len, parts)) for parts in sent]
        torch.distributed.all_to_all_single(
            incoming, outgoing, sizes, own_sizes, self._layout.group
        )
        pairs = zip(incoming.split(sizes), lengths, strict=True)
        return [message.split(parts) if parts else () for message, parts in pairs]


@contextlib.contextmanager
def _in_place_of_their_own(values: dict[Any, torch.Tensor], gradients: Any) -> Iterator[None]:
    """The optimizer gets the script's very parameters, since it may know them by identity."""
    own = {weight: weight.data for weight in values}
    for weight, value in values.items():
        weight.grad, weight.data = None, value
        if weight in gradients:
            set_gradient(weight, gradients[weight])
    try:
        yield
    finally:
        for weight, data in own.items():
            values[weight], weight.grad, weight.data = weight.data, None, data
            write_log.was_written(weight)  # so that the step does not pass for the script's write


def _at_its_owner(value: Any) -> Any:
    return value.shard.local.view(value.shape) if isinstance(value, Sharded) else value


def _described(value: Any) -> tuple[Any, Any]:
    is_a_tensor = torch.is_tensor(value)
    return (None, (value.shape, value.dtype, value.is_cpu)) if is_a_tensor else (value, None)


def _is_short(tensor: torch.Tensor) -> bool:
    return tensor.dtype in (torch.bfloat16, torch.float16)


def _size(weight: Any) -> int:
    return math.prod(full_shape(weight))


def _share_out(weights: list[Any], ranks: int) -> list[list[Any]]:
    """The largest first, each to the rank that has least so far."""
    owned: list[list[Any]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for weight in sorted(weights, key=_size, reverse=True):
        load, rank = loads[0]
        owned[rank].append(weight)
        heapq.heapreplace(loads, (load + _size(weight), rank))
    return owned


def _in_chunks(weights: list[Any]) -> list[list[Any]]:
    chunks: list[list[Any]] = [[]]
    elements = 0
    for weight in weights:
        if chunks[-1] and elements + _size(weight) > ROUND_ELEMENTS:
            chunks.append([])
            elements = 0
        chunks[-1].append(weight)
        elements += _size(weight)
    return chunks
