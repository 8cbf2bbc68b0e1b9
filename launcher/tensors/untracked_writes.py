"""Writes that go past torch, to a weight's storage or through DLPack, cannot reach the shards."""

from typing import Any

import torch

from ..errors import Refusal
from ..runtime.callers import in_script
from ..runtime.zero import name_of

FIX = "Write through the weight, as in weight.data.copy_(value)."
# For each export since the last forward: where it was made, the weight, the copy and its sum.
_exported: list[tuple[str, Any, torch.Tensor, torch.Tensor]] = []


def refuse_writes_to(storage: Any, weight: Any) -> None:
    """Libraries ask for the empty placeholder's storage only to see which tensors share one."""
    place = in_script("The script")

    def refuse(*args: Any, **kwargs: Any) -> None:
        raise Refusal(
            f"{place} writes to the storage of {name_of(weight)}, which is sharded. {FIX}"
        )

    storage.copy_ = storage.fill_ = refuse


def watch(weight: Any, copy: torch.Tensor) -> None:
    _exported.append((in_script("DLPack"), weight, copy, _sum_of_bits(copy)))


def refuse_lost_writes() -> None:
    while _exported:
        place, weight, copy, then = _exported.pop()
        if not torch.equal(_sum_of_bits(copy), then):
            raise Refusal(
                f"{place} was given a copy of the sharded {name_of(weight)}, and the write to that "
                f"copy is lost. {FIX}"
            )


def _sum_of_bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().contiguous().view(-1).view(torch.uint8).sum()
