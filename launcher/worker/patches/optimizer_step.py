"""ZeRO-3's step copies all gradients, though they lie in one buffer already (DeepSpeed 0.20).

On a CPU it also copies them to float64 for their norm.
"""

from typing import Any

import torch

from .. import session
from ..recording import recorder
from .seam import wraps

STAGE3 = "deepspeed.runtime.zero.stage3"
OPTIMIZER = "DeepSpeedZeroOptimizer_Stage3"
NORM_CHUNK = 1 << 16


@wraps(STAGE3, f"{OPTIMIZER}._setup_for_real_optimizer")
def step_in_place(original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
    original(optimizer, *args, **kwargs)
    if session.current().plan.config.tuning.optimizer and not optimizer.offload_optimizer:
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


@wraps(STAGE3, f"{OPTIMIZER}.get_grad_norm_direct", "gradients", "params")
def norm_by_chunks(original: Any, optimizer: Any, gradients: Any, *args: Any, **kwargs: Any) -> Any:
    if session.current().plan.config.tuning.optimizer:
        gradients = [_chunk_norms(gradient) for gradient in gradients]
    return original(optimizer, gradients, *args, **kwargs)


def _chunk_norms(gradient: torch.Tensor) -> torch.Tensor:
    """A short vector with the same 2-norm. Chunks are small enough for a float32 sum."""
    if not gradient.is_cpu or gradient.dtype != torch.float32 or gradient.numel() < NORM_CHUNK:
        return gradient
    return torch.stack([chunk.dot(chunk) for chunk in gradient.split(NORM_CHUNK)]).sqrt()
