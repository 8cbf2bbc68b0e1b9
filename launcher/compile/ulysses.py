"""Ulysses' attention runs between a block's two graphs.

It changes its own attributes and calls collectives, so traced it would break into many more:
https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/runtime/sequence_parallel/ulysses_sp.py
"""

from typing import Any

import torch

from ..runtime.seams import replaces


@replaces(
    "deepspeed.runtime.sequence_parallel.ulysses_sp", "UlyssesSPAttentionHF.forward", optional=True
)
def between_graphs(original: Any) -> Any:
    return torch.compiler.disable(original, reason="Ulysses exchanges heads with the other ranks")
