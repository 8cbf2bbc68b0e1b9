"""When all ranks come to save, whole weights travel in the job's own backend.

On GPUs that is NCCL, which is many times as fast as the link that `exchange` has for a lone rank.
"""

import threading
from typing import Any

import torch
import torch.distributed as dist

from ..runtime import ranks
from . import shard_server
from .rank_rendezvous import all_come

# How long the ranks wait for one another, before one that can goes on alone.
PATIENCE_SECONDS = 5
DONE = -1
_is_served = False


def fetch(parameters: list[Any], *, others_may_call: bool) -> list[torch.Tensor]:
    """The whole weights, on the CPU."""
    if _is_served:
        return [_as_whole(_gather(_broadcast(p.ds_id), to=0), p) for p in parameters]
    if others_may_call and _all_come(f"fetch/{hash(tuple(p.ds_id for p in parameters))}"):
        return [_as_whole(_gather(p.ds_id, to=None), p) for p in parameters]
    return shard_server.current().fetch(parameters)


def begin_save(*, writes: bool) -> bool:
    """If all ranks come and rank 0 would write, the others stay here until its `end_save`.

    Returns whether this rank is still to write. If all would, rank 0 does for all.
    """
    global _is_served
    if _is_served or not _all_come("save"):
        return writes
    writers = ranks.vote([int(writes and ranks.rank() == 0), int(writes)], "SUM", device=_device())
    if writers not in ([1, 1], [1, dist.get_world_size()]):
        return writes
    _is_served = ranks.rank() == 0
    while not _is_served and (number := _broadcast(DONE)) != DONE:
        _gather(number, to=0)
    return _is_served


def is_served() -> bool:
    return _is_served


def end_save() -> None:
    global _is_served
    if _is_served:
        _is_served = False
        _broadcast(DONE)


def _all_come(call: str) -> bool:
    """Not from a script's thread, nor from a hook: a step's collectives would get between."""
    is_free = threading.current_thread() is threading.main_thread() and not shard_server.place.busy
    is_possible = is_free and shard_server.serving() and dist.is_initialized()
    return is_possible and all_come(call, PATIENCE_SECONDS)


def _device() -> str:
    from deepspeed.accelerator import get_accelerator

    return get_accelerator().current_device_name()


def _broadcast(number: int) -> int:
    dist.broadcast(message := torch.tensor(number, device=_device()), 0)
    return int(message)


def _gather(number: int, to: int | None) -> Any:
    """All ranks' shards of a weight, on the rank `to`, or else on all."""
    shard = shard_server.shard(number).detach().to(_device())
    if shard.is_cpu and to not in (None, ranks.rank()):
        return dist.gather(shard, dst=to)
    shards = shard.new_empty((dist.get_world_size(), shard.numel()))
    # For a gather, NCCL would connect each pair of ranks, and keep memory for each.
    if shard.is_cpu and to is not None:
        dist.gather(shard, list(shards), dst=to)
    else:
        dist.all_gather_into_tensor(shards.view(-1), shard)
    return shards


def _as_whole(shards: torch.Tensor, parameter: Any) -> torch.Tensor:
    return shard_server.without_padding(shards.cpu(), parameter)
