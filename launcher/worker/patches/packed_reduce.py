"""ZeRO-3 packs a bucket with a Python slice for each gradient and rank (DeepSpeed 0.20).

A lone rank packs and reduces too.
"""

from typing import Any

import torch

from .. import session
from ..recording import recorder
from .optimizer_step import STAGE3
from .seam import wraps


def applies() -> bool:
    return session.tuning().collectives


@wraps(STAGE3, "reduce_scatter_coalesced", "tensors", "group")
def pack_in_one_call(original: Any, tensors: list[torch.Tensor], group: Any = None) -> Any:
    import deepspeed.comm

    if group is None:
        return original(tensors, group)
    count, rank = group.size(), group.rank()
    flat = [tensor.view(-1) for tensor in tensors]
    if count == 1:
        return flat
    sizes = [tensor.numel() for tensor in flat]
    if len(flat) == 1 or 0 in sizes or len({tensor.dtype for tensor in flat}) > 1:
        return original(tensors, group)

    recorder.tuned("buckets packed in one call", True)
    packed = torch._chunk_cat(flat, 0, count).div_(count)
    deepspeed.comm.reduce_scatter_fn(packed[rank], packed.view(-1), group=group)
    lengths = [-(-size // count) for size in sizes]
    return [
        part[: max(size - rank * length, 0)] if size % count else part
        for part, size, length in zip(packed[rank].split(lengths), sizes, lengths, strict=True)
    ]
