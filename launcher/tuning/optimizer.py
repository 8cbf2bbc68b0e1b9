"""A cheaper optimizer step: torch's fused Adam, on ZeRO-3's gradients where they lie.

DeepSpeed copies all gradients though they are in one buffer already, and again for their norm:
https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/runtime/zero/stage3.py
"""

from typing import Any

import torch

from ..runs import recorder
from ..runtime import ranks
from ..runtime.seams import wraps
from ..runtime.zero import OPTIMIZER, STAGE3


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


NORM_CHUNK = 1 << 16


@wraps(STAGE3, f"{OPTIMIZER}._setup_for_real_optimizer")
def step_in_place(original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
    original(optimizer, *args, **kwargs)
    if not optimizer.offload_optimizer:
        copy_flat = optimizer.flatten
        optimizer.flatten = lambda parts: _as_one(parts) if _adjacent(parts) else copy_flat(parts)
        recorder.tuned("step on gradients in place", True)


def _adjacent(parts: Any) -> bool:
    if not isinstance(parts, list) or not parts or any(p.dim() != 1 for p in parts):
        return False
    base, offset = parts[0]._base, parts[0].storage_offset()
    for part in parts:
        if base is None or part._base is not base or part.storage_offset() != offset:
            return False
        offset += part.numel()
    return True


def _as_one(parts: list[torch.Tensor]) -> torch.Tensor:
    return parts[0].as_strided((sum(part.numel() for part in parts),), (1,))


@wraps(STAGE3, f"{OPTIMIZER}.get_grad_norm_direct", "gradients", "params", "norm_type")
def norm_in_one_pass(
    original: Any, optimizer: Any, gradients: Any, params: Any, norm_type: float = 2
) -> Any:
    # On other model-parallel ranks, DeepSpeed picks which gradients count.
    all_count = optimizer.model_parallel_rank == 0
    if all_count and norm_type == 2:
        whole = [_as_one(gradients)] if _adjacent(gradients) else gradients
        gradients = [torch.stack(_partial_norms(whole))]
    return original(optimizer, gradients, params, norm_type)


def _partial_norms(gradients: list[torch.Tensor]) -> list[torch.Tensor]:
    """Numbers that have the same 2-norm. DeepSpeed sums them in float64."""
    if not all(gradient.is_cpu for gradient in gradients):
        return list(torch._foreach_norm(gradients, 2, dtype=torch.float32))
    # A CPU adds in sequence, so its chunks have to be short for a float32 sum.
    chunks = (chunk.float() for whole in gradients for chunk in whole.split(NORM_CHUNK))
    return [chunk.dot(chunk).sqrt() for chunk in chunks]
