"""The call of a compiled block that is in progress, for the patches that run inside it."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from .random_ops import Ops


class Bounds(NamedTuple):
    """Flash attention's sequence bounds for one tensor. None stands for not worked out."""

    tensor: torch.Tensor
    unpadded: tuple[torch.Tensor, torch.Tensor, int] | None = None
    is_packed: bool | None = None
    packed: tuple[tuple[torch.Tensor, torch.Tensor], tuple[int, int]] | None = None


@dataclass
class BlockCall:
    bounds: list[Bounds]
    # The outputs that transformers collects in this forward, such as "router_logits".
    collected: tuple[str, ...]
    # Runs a checkpointed function compiled. None where the block's own code runs eager.
    run_checkpointed: Callable[..., Any] | None
    # Whether the block has BatchNorm or the like.
    keeps_statistics: bool = False
    # Whether none of the block has run yet, so that it can still be run eager instead.
    may_start_over: bool = False
    # The ops for whose sake it has to be.
    to_watch: Ops | None = None
    # The calls of transformers' collecting hooks, which are made once the block has returned.
    postponed: list[tuple[Any, ...]] = field(default_factory=list)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.call: BlockCall | None = None


current = _Thread()


@contextlib.contextmanager
def entered(call: BlockCall | None) -> Iterator[None]:
    outer, current.call = current.call, call
    try:
        yield
    finally:
        current.call = outer
