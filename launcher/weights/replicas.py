"""At stages 0 to 2 each rank has whole weights, and a step overwrites them from the fp32 copy.

Here a script's writes go into that copy first, also those that only one rank has made.
"""

from collections.abc import Iterator
from typing import Any

import torch

from ..runtime import ranks
from ..runtime.zero import has_fp32_copy
from . import write_log


def watch(engine: Any) -> list[Any]:
    """The weights to give to `take_in_writes`."""
    if not has_fp32_copy(engine) or engine.zero_optimization_partition_weights():
        return []
    weights = [weight for weight in engine.module.parameters() if weight.requires_grad]
    for weight in weights:
        write_log.watch(weight)
    return weights


@torch.no_grad()
def take_in_writes(engine: Any, weights: list[Any]) -> None:
    written = set(_share_writes(engine, weights)) if weights else ()
    # NumPy shares the memory of a weight on a CPU, and torch does not count its writes.
    may_be_shared = bool(weights) and weights[0].is_cpu
    for weight, new, master in (
        _masters(engine.optimizer, weights) if written or may_be_shared else ()
    ):
        if weight in written or (may_be_shared and not new.equal(master.to(new.dtype))):
            master.copy_(write_log.merge_into(master, new))


def _share_writes(engine: Any, weights: list[Any]) -> Iterator[Any]:
    """The weights that any rank has written. All get the values of the lowest such rank."""
    dist, group = torch.distributed, engine.seq_data_parallel_group
    nobody, rank = dist.get_world_size(), dist.get_rank()
    own = [rank if write_log.was_written(weight) else nobody for weight in weights]
    writers = ranks.vote(own, device=engine.device, group=group)
    for weight, writer in zip(weights, writers, strict=True):
        if writer != nobody:
            if getattr(weight, "allreduce", True):  # DeepSpeed's experts differ by rank
                weight.data.copy_(_from_rank(writer, weight.data.contiguous(), group))
            yield weight


def _from_rank(rank: int, tensor: torch.Tensor, group: Any) -> torch.Tensor:
    torch.distributed.broadcast(tensor, rank, group)
    return tensor


def _masters(optimizer: Any, weights: list[Any]) -> Iterator[tuple[Any, Any, Any]]:
    """Each weight, the part of it that this rank has an fp32 copy of, and that copy."""
    for weight in weights:
        if mapping := getattr(weight, "_hp_mapping", None):
            part = mapping.lp_fragment_address
            yield weight, weight.flatten().narrow(0, part.start, part.numel), mapping.hp_fragment
    # Without ZeRO, a 16-bit optimizer keeps whole copies: one a weight, or one a group.
    for number, group in enumerate(getattr(optimizer, "fp16_groups", ())):
        if hasattr(optimizer, "fp32_groups"):
            copies = optimizer.fp32_groups[number]
        else:
            copies = optimizer.fp32_groups_flat[number].split([w.numel() for w in group])
        for weight, copy in zip(group, copies, strict=True):
            yield weight, weight.view_as(copy), copy
