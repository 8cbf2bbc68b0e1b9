"""Sequence bounds for flash attention, worked out once a forward and outside the graphs.

transformers derives them from the values of the padding mask or the position ids, in every layer.
Each time that is a graph break and a device sync. Here they are derived before the first block
runs, with transformers' own functions, and enter the graphs as inputs.
"""

import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.sym_node import DynamicInt

from .blocks import Module

MODULE = "transformers.modeling_flash_attention_utils"


class Bounds(NamedTuple):
    """What transformers' functions return for one tensor. None stands for not worked out."""

    tensor: torch.Tensor
    unpadded: tuple[torch.Tensor, torch.Tensor, int] | None = None
    is_packed: bool | None = None
    packed: tuple[tuple[torch.Tensor, torch.Tensor], tuple[int, int]] | None = None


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
