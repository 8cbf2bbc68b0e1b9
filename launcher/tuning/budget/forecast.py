"""The memory that a micro-batch will need, from those that were measured."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

# For each input of a micro-batch's forwards: its elements, and those of one sample.
Sizes = dict[Hashable, tuple[int, int]]
MOST_MEASUREMENTS = 32


def sizes_of(value: Any, key: tuple[Hashable, ...]) -> Sizes:
    """The tensors in a forward's arguments. Those in a list count as one batch."""
    if isinstance(value, torch.Tensor):
        elements = value.values().numel() if value.is_nested else value.numel()
        samples = value.size(0) if value.dim() > 1 else 1
        return {key: (elements, elements // max(samples, 1))}
    if isinstance(value, str):
        return {key: (len(value), len(value))}
    sizes: Sizes = {}
    if isinstance(value, list | tuple):
        for item in value:
            for name, (elements, sample) in sizes_of(item, key).items():
                total, longest = sizes.get(name, (0, 0))
                sizes[name] = total + elements, max(longest, sample)
    elif isinstance(value, Mapping):
        for name, item in value.items():
            sizes |= sizes_of(item, (*key, name))
    elif len(key) < 6 and hasattr(value, "__dict__") and not callable(value):
        sizes = sizes_of(vars(value), key)  # a dataclass or a cache; it may refer to itself
    return sizes


def growth(sizes: Sizes, measured: Sizes) -> float:
    """At most how many times the memory. Attention may need the square of a sample's length."""
    if not sizes.keys() <= measured.keys():
        return math.inf
    pairs = ((sizes[key], measured[key]) for key in sizes)
    ratios = (new[0] / max(old[0], 1) * max(new[1] / max(old[1], 1), 1) for new, old in pairs)
    return max(ratios, default=1)


@dataclass
class Measurement:
    sizes: Sizes
    # In use when the micro-batch began, and how far above that its peak was.
    base: int
    transient: int
    # False if it may be too high: it holds a compile, or a guess for DeepSpeed's first steps.
    is_exact: bool = True
    # For each checkpointed block: how far the peak was above the memory in use at its call, and
    # an estimate of the activations that it would keep.
    of_block: dict[Any, tuple[float, float]] = field(default_factory=dict)

    def need(self, sizes: Sizes) -> float:
        """A smaller batch is not taken to need less: a part of the need is the same for any."""
        return max(self.transient, 1) * max(growth(sizes, self.sizes), 1)


class Forecast:
    def __init__(self) -> None:
        self.measurements: list[Measurement] = []

    def add(self, new: Measurement) -> None:
        same = [old for old in self.measurements if old.sizes == new.sizes]
        new.transient = max([new.transient, *(old.transient for old in same if old.is_exact)])
        others = [old for old in self.measurements if old.sizes != new.sizes]
        self.measurements = [*others, new][-MOST_MEASUREMENTS:]

    def nearest(self, sizes: Sizes) -> Measurement | None:
        """The one that gives the lowest bound. None if no earlier micro-batch had these inputs."""
        known = [m for m in self.measurements if growth(sizes, m.sizes) < math.inf]
        return min(known, key=lambda m: (growth(sizes, m.sizes) > 1, m.need(sizes)), default=None)
