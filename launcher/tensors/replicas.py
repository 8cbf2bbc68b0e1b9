"""At stages 0 to 2 each rank has whole weights, and a step overwrites them from the fp32 copy.

Here a script's writes go into that copy first, also those that only one rank has made.
"""

from collections.abc import Iterator
from typing import Any

import torch

from ..runtime import ranks
from ..runtime.zero import has_fp32_copy
from . import write_log


class Replicas:
    def __init__(self, engine: Any) -> None:
        has_them = has_fp32_copy(engine) and not engine.zero_optimization_partition_weights()
        self._weights = [w for w in engine.module.parameters() if has_them and w.requires_grad]
        for weight in self._weights:
            write_log.watch(weight)
        self.note_values()

    def note_values(self) -> None:
        """When the weights have got the values of the fp32 copy."""
        self._checksums = self._take_checksums()

    @torch.no_grad()
    def take_in_writes(self, engine: Any) -> None:
        if not self._weights:
            return
        # torch does not count a write through NumPy, DLPack or a kernel. On a GPU, a look at each
        # weight would wait for the device each time.
        now = self._take_checksums()
        written = set(_share_writes(engine, self._weights))
        may_differ = now is None or self._checksums is None or not now.equal(self._checksums)
        masters = _masters(engine.optimizer, self._weights) if written or may_differ else ()
        for weight, new, master in masters:
            if weight in written or (may_differ and not master.to(new).equal(new)):
                master.copy_(write_log.merge_into(master, new))

    def _take_checksums(self) -> torch.Tensor | None:
        if not self._weights or self._weights[0].is_cpu:
            return None
        flats = {weight.untyped_storage().data_ptr(): weight for weight in self._weights}.values()
        wholes = (weight.new_empty(0).set_(weight.untyped_storage()) for weight in flats)
        return torch.stack(list(map(write_log.checksum, wholes)))


def take_the_first_ranks_buffers(engine: Any) -> None:
    """As DDP does. DeepSpeed sends only the weights, so a random buffer would differ by rank."""
    for buffer in engine.module.buffers() if ranks.world_size() > 1 else ():
        if type(buffer) is torch.Tensor and buffer.numel() and not buffer.is_sparse:
            own = buffer.detach().to(engine.device).contiguous()
            _from_rank(0, own.view(-1).view(torch.uint8), None)
            if own.data_ptr() != buffer.data_ptr():
                buffer.data = own.to(buffer.device)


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
