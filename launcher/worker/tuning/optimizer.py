"""The fused kernel for torch's Adam and AdamW: one pass over the weights, and no temporaries."""

from typing import Any

import torch

from .. import ranks
from ..recording import recorder


def fuse(optimizer: Any, config: dict[str, Any]) -> None:
    zero = config["zero_optimization"]
    offloaded = (zero.get("offload_optimizer") or {}).get("device", "none") != "none"
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW) or optimizer.state:
        return
    if offloaded or zero["stage"] == 0 or ranks.device_type() not in ("cpu", "cuda"):
        return
    groups = optimizer.param_groups
    if any(
        g["fused"] is not None or g["foreach"] is not None or g["differentiable"] for g in groups
    ):
        return
    for group in groups:
        group["fused"] = True
    recorder.tuned(f"fused {type(optimizer).__name__}", True)
