"""The positions of a padded batch that a call has to compute."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from ...sharding.block import runs_eager

MASK, IGNORED_LABEL = "attention_mask", -100


class Needs(NamedTuple):
    """On the host, by row and position."""

    needed: torch.Tensor
    # What decides in some models whether a pad is read: one that comes before a token, one that
    # a label reads, and a row that has nothing else.
    layout: tuple[bool, bool, bool]


def needs_of(arguments: Mapping[str, Any]) -> Needs:
    """The one device sync. A label is read at its own position, or at the one before."""
    mask = arguments[MASK]
    labels = (arguments.get(name) for name in ("labels", "shift_labels"))
    marks = [
        (each != IGNORED_LABEL).to(mask.device)
        for each in labels
        if isinstance(each, torch.Tensor) and each.shape == mask.shape
    ]
    real, *labelled = torch.stack([mask != 0, *marks]).cpu()
    read = torch.zeros_like(real)
    for each in labelled:
        read |= each | _before(each)
    # A script's own loss may predict a row's first token from the pad before it.
    leading = _before(real) & ~real
    layout = leading.any(), (read & ~real).any(), ~real.any(1).all()
    return Needs(real | read | leading, (bool(layout[0]), bool(layout[1]), bool(layout[2])))


def _before(marks: torch.Tensor) -> torch.Tensor:
    return F.pad(marks[:, 1:], (0, 1))


@dataclass(frozen=True)
class Tokens:
    # The positions to compute, counted through all rows.
    take: torch.Tensor
    # By row and position, the index of its result among those. The last pad is computed for all.
    # Where a model zeroes its pads, a product of two has no gradient and needs just that value.
    put: torch.Tensor
    is_pad: torch.Tensor
    # Its gradient says whether any has reached a pad, and whether any has reached a position.
    # None in a call without gradients.
    witness: torch.Tensor | None
    # The block runs eager and a linear layer at a time, for `watch`.
    is_watched: bool = False


def tokens_for(needed: torch.Tensor, witness: Any, device: Any, *, is_a_check: bool) -> Tokens:
    """A check computes every position, with the graphs that later calls use."""
    computed = (torch.ones_like(needed) if is_a_check else needed.clone()).flatten()
    last_pad = (~needed).flatten().nonzero()[-1]
    computed[last_pad] = True
    places = computed.cumsum(0) - 1
    places = places.where(computed, places[last_pad])
    on_host = computed.nonzero().flatten(), places.view(needed.shape), ~needed
    take, put, is_pad = (each.to(device, non_blocking=True) for each in on_host)
    torch._dynamo.maybe_mark_dynamic(take, 0)
    return Tokens(take, put, is_pad, witness)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.tokens: Tokens | None = None


current = _Thread()


@contextlib.contextmanager
def computing(tokens: Tokens | None) -> Iterator[None]:
    outer, current.tokens = current.tokens, tokens
    try:
        with runs_eager.entered() if tokens and tokens.is_watched else contextlib.nullcontext():
            yield
    finally:
        current.tokens = outer


def on_the_same_tokens(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a checkpoint, whose recompute comes after the call has ended."""
    tokens = current.tokens
    if tokens is None:
        return function

    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        with computing(tokens):
            return function(*args, **kwargs)

    return checkpointed
