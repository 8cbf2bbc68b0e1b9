"""What to use a number of spare bytes for."""

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple


class Allocation(NamedTuple):
    """How many of each are kept, from the start of its list."""

    weights: int = 0
    gradients: int = 0
    activations: int = 0


class Prices(NamedTuple):
    """The bytes that each thing on offer takes."""

    weights: Sequence[float]
    gradients: Sequence[float]
    activations: Sequence[float]

    def of(self, allocation: Allocation) -> list[float]:
        return [sum(prices[:count]) for prices, count in zip(self, allocation, strict=True)]

    @property
    def everything(self) -> Allocation:
        return Allocation(*map(len, self))


def choose(room: float, prices: Prices, order: Sequence[str]) -> Allocation:
    """`order` names the kinds, the one that saves most time for a byte first."""
    counts = {}
    for kind in order:
        totals = list(itertools.accumulate(getattr(prices, kind)))
        counts[kind] = count = bisect.bisect_right(totals, room)
        room -= totals[count - 1] if count else 0
    return Allocation(**counts)


def best_first(
    transfer: float, recompute: float, micro_batches: int, gathers: int, frozen: float = 0
) -> list[str]:
    """`transfer` is the seconds lost for a byte that is sent, `recompute` for one not kept.

    `gathers` is how often a micro-batch gathers a weight when none is kept, and `frozen` the
    share of the weights that stay through the step.
    """
    saved = {
        "activations": recompute * micro_batches,
        "weights": transfer * (gathers * micro_batches - 1 + frozen),
        "gradients": transfer * (micro_batches - 1),
    }
    return sorted(saved, key=lambda kind: -saved[kind])
