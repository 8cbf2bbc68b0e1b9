"""With DeepSpeed on CPUs, accelerate 1.16 finds no backend, and every rank thinks it is 0 of 1.

All ranks then train on the same data.
https://github.com/huggingface/accelerate/blob/v1.16.0/src/accelerate/state.py
"""

import os
from typing import Any

import torch

from ..runtime.seams import wraps
from ..tensors import views

TOKENS = "peft.tuners.trainable_tokens.layer"


@wraps("accelerate.state", "PartialState._prepare_backend")
def gloo(original: Any, state: Any, *args: Any, **kwargs: Any) -> Any:
    from accelerate import DistributedType

    backend, kind = original(state, *args, **kwargs)
    if kind == DistributedType.NO and "LOCAL_RANK" in os.environ:
        state.device = state.device or torch.device("cpu")
        return "gloo", DistributedType.MULTI_CPU
    return backend, kind


@wraps(TOKENS, "TrainableTokensLayer._collect_token_weights", "weight", "rows", optional=True)
def rows_without_cuda(original: Any, layer: Any, weight: Any, rows: Any, embed_dim: int) -> Any:
    """Under ZeRO-3 PEFT passes these rows on through a GPU."""
    return views.plain(weight).detach()[rows].clone()
