"""Flash attention reads the mask's or the positions' values in every layer (transformers 5.27).

Source: transformers/modeling_flash_attention_utils.py. See compile/flash_attention.py.
"""

from typing import Any

import torch

from ..compile.call import current
from ..compile.flash_attention import MODULE, Bounds
from .seam import wraps


def _bounds_of(tensor: Any) -> Bounds:
    for bounds in current.call.bounds if current.call is not None else ():
        if bounds.tensor is tensor:
            return bounds
    return Bounds(tensor)


@wraps(MODULE, "_get_unpad_data", "attention_mask", optional=True)
def unpadded(original: Any, attention_mask: Any) -> Any:
    known = _bounds_of(attention_mask).unpadded
    return original(attention_mask) if known is None else known


@wraps(MODULE, "_is_packed_sequence", "position_ids", "batch_size", optional=True)
def is_packed(original: Any, position_ids: Any, batch_size: int) -> Any:
    known = _bounds_of(position_ids).is_packed if batch_size == 1 else None
    return original(position_ids, batch_size) if known is None else known


@wraps(MODULE, "prepare_fa_kwargs_from_position_ids", "position_ids", optional=True)
def packed(original: Any, position_ids: Any) -> Any:
    known = _bounds_of(position_ids).packed
    return original(position_ids) if known is None else known


@wraps(MODULE, "lazy_import_flash_attention", optional=True)
def with_two_bounds(original: Any, *args: Any, **kwargs: Any) -> Any:
    """transformers passes one tensor as the bounds of both queries and keys.

    flash-attn hands both to an autograd function, and dynamo traces none that gets a tensor twice.
    """
    found = original(*args, **kwargs)
    (dense, varlen, *others), rest = found
    if varlen is None or not torch.compiler.is_dynamo_compiling():
        return found

    def varlen_with_a_copy(*args: Any, **kwargs: Any) -> Any:
        bounds = kwargs.get("cu_seqlens_k")
        if bounds is not None and bounds is kwargs.get("cu_seqlens_q"):
            kwargs["cu_seqlens_k"] = bounds.clone()
        return varlen(*args, **kwargs)

    return (dense, varlen_with_a_copy, *others), rest
