"""Sequence bounds for flash attention, worked out once a forward and outside the graphs.

transformers derives them from the values of the padding mask or the position ids, in every layer.
Each time that is a graph break and a device sync. Here they are derived before the first block
runs, with transformers' own functions, and enter the graphs as inputs.
https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/modeling_flash_attention_utils.py
"""

import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx.experimental.sym_node import DynamicInt

from ..runtime.seams import wraps
from ..runtime.zero import Module
from .call import Bounds, current

MODULE = "transformers.modeling_flash_attention_utils"


# The bounds of the forward in progress, and the blocks that have used them.
_known: dict[Any, Bounds] = {}
_users: set[int] = set()


def configs_of(block: Module) -> list[Any]:
    """The transformers configs in `block`. A script may switch their attention at any time."""
    configs = (vars(module).get("config") for module in block.modules())
    return list({id(c): c for c in configs if hasattr(c, "_attn_implementation")}.values())


def bounds_for(block: Module, configs: list[Any], arguments: Mapping[str, Any]) -> list[Bounds]:
    if MODULE not in sys.modules or not any(
        "flash" in str(c._attn_implementation) for c in configs
    ):
        return []
    # A block that comes again starts a new forward, whose mask may be the same buffer refilled.
    if id(block) in _users:
        _known.clear()
        _users.clear()
    _users.add(id(block))
    found = []
    for name, value in arguments.items():
        if isinstance(value, torch.Tensor) and value.dim() == 2 and not value.is_floating_point():
            if name == "position_ids":
                found.append(_once(_of_position_ids, value))
            elif "mask" in name:
                found.append(_once(_of_mask, value))
    return found


def _once(derive: Callable[[torch.Tensor], Bounds], tensor: torch.Tensor) -> Bounds:
    """ZeRO's hooks hand each block a new alias of a tensor, so it is known by its memory."""
    version = None if tensor.is_inference() else tensor._version
    key = derive, tensor.data_ptr(), tensor.shape, tensor.stride(), version
    if key not in _known:
        _known[key] = derive(tensor)
    return _known[key]._replace(tensor=tensor)


def _of_mask(mask: torch.Tensor) -> Bounds:
    indices, cumulative, longest = _upstream("_get_unpad_data")(mask)
    # These change with each batch, so a graph for their first values would be wasted.
    torch._dynamo.maybe_mark_dynamic(indices, 0)
    return Bounds(mask, unpadded=(indices, cumulative, DynamicInt(int(longest))))


def _of_position_ids(position_ids: torch.Tensor) -> Bounds:
    # transformers looks for packed sequences only in a batch of one row.
    if len(position_ids) != 1:
        return Bounds(position_ids)
    if not _upstream("_is_packed_sequence")(position_ids, 1):
        return Bounds(position_ids, is_packed=False)
    (cumulative, _), (longest, _) = _upstream("prepare_fa_kwargs_from_position_ids")(position_ids)
    torch._dynamo.maybe_mark_dynamic(cumulative, 0)
    longest = DynamicInt(int(longest))
    return Bounds(position_ids, is_packed=True, packed=((cumulative,) * 2, (longest,) * 2))


def _upstream(name: str) -> Any:
    return inspect.unwrap(getattr(sys.modules[MODULE], name))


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
        if bounds is kwargs.get("cu_seqlens_q") and bounds is not None:
            kwargs["cu_seqlens_k"] = bounds.clone()
        return varlen(*args, **kwargs)

    return (dense, varlen_with_a_copy, *others), rest
