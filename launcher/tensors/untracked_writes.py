"""Writes that cannot reach the shards: to a storage, through DLPack, or to an assigned tensor."""

from typing import Any, NamedTuple

import torch

from ..errors import Refusal
from ..runtime.callers import in_script
from ..runtime.zero import name_of
from .write_log import checksum, version_of

FIX = "Write through the weight, as in weight.data.copy_(value) or weight.grad.copy_(value)."


class Watched(NamedTuple):
    place: str
    weight: Any
    tensor: torch.Tensor
    checksum: torch.Tensor
    # None if torch would not count the write.
    version: int | None


# Since the last forward, backward or step.
_watched: list[Watched] = []


def refuse_writes_to(storage: Any, weight: Any) -> None:
    """Libraries ask for the empty placeholder's storage only to see which tensors share one."""
    place = in_script("The script")

    def refuse(*args: Any, **kwargs: Any) -> None:
        raise Refusal(
            f"{place} writes to the storage of {name_of(weight)}, which is sharded. {FIX}"
        )

    storage.copy_ = storage.fill_ = refuse


def watch(what: str, weight: Any, tensor: torch.Tensor, *, is_counted: bool) -> None:
    """In plain torch `tensor` would share its memory with the weight, or with its gradient."""
    # A loop over all weights must not hold the whole model.
    for number in reversed(range(len(_watched))):
        if torch._C._storage_Use_Count(_watched[number].tensor.untyped_storage()._cdata) <= 2:
            _refuse_a_change(_watched.pop(number))
    own, version = tensor.detach(), version_of(tensor) if is_counted else None
    _watched.append(Watched(in_script(what), weight, own, checksum(own), version))


def refuse_lost_writes() -> None:
    while _watched:
        _refuse_a_change(_watched.pop())


def _refuse_a_change(each: Watched) -> None:
    # The views of one buffer share a count, so that alone does not tell.
    if each.version != version_of(each.tensor) and not checksum(each.tensor).equal(each.checksum):
        _watched.clear()
        raise Refusal(
            f"{each.place} has left a copy of the sharded {name_of(each.weight)} or its gradient, "
            f"and the later write to that copy is lost. {FIX}"
        )
