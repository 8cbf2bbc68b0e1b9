"""Whether running a block changes the block. Then its recompute is part of the result."""

from collections import OrderedDict
from typing import Any

import torch

from ...runtime.zero import Module

# DeepSpeed's and our own hooks keep their counts on the modules.
BOOKKEEPING = ("ds_", "_mylaunch", "applied_pre_backward_ref_cnt")
PLAIN = (bool, int, float, str)
# Most of a module's attributes are torch's own tables, which are passed over without a call.
TABLES = {dict, OrderedDict, set, type(None)}


def has_state(block: Module) -> bool:
    """A buffer that goes into checkpoints may begin to change at any step, as after a warm-up."""
    return any(
        value is not None and name not in part._non_persistent_buffers_set
        for part in block.modules()
        for name, value in part._buffers.items()
    )


def snapshot(block: Module) -> list[Any]:
    """Equal before and after a call that leaves the block's buffers and attributes alone."""
    return [
        (name, mark)
        for part in block.modules()
        for attributes in (vars(part), part._buffers)
        for name, value in attributes.items()
        if type(value) not in TABLES
        if (mark := _mark(value)) is not None and not name.startswith(BOOKKEEPING)
    ]


def _mark(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return id(value), value.is_inference() or value._version
    return value if type(value) in PLAIN else len(value) if type(value) is list else None
