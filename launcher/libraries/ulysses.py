"""Ulysses' attention runs between a block's two graphs, and its batches are dense.

That attention changes its own attributes and calls collectives, so traced it would break into more:
https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/runtime/sequence_parallel/ulysses_sp.py
"""

from typing import Any

import torch

from ..runtime.seams import replaces, wraps

MODULE = "deepspeed.runtime.sequence_parallel.ulysses_sp"


@replaces(MODULE, "UlyssesSPAttentionHF.forward", optional=True)
def between_graphs(original: Any) -> Any:
    return torch.compiler.disable(original, reason="Ulysses exchanges heads with the other ranks")


@wraps(MODULE, "UlyssesSPDataLoaderAdapter.__next__")
def in_one_piece(original: Any, loader: Any) -> Any:
    """A rank's part of several rows is a strided slice, and transformers' loss takes a view."""
    batch = original(loader)
    return {name: x.contiguous() if torch.is_tensor(x) else x for name, x in batch.items()}
