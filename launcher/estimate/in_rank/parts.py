"""Tell the stand-in's ledger what the tensors are that an engine holds."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ..observation import Part

# By the names of the attributes in DeepSpeed's optimizers. The first that fits holds.
HELD_AS = {
    Part.BUFFERS: "ipg",
    Part.GRADIENTS: "grad",
    Part.WEIGHTS: "16_",
    Part.OPTIMIZER: "fp32",
}


def count_as(value: Any, part: Part) -> None:
    for tensor in _tensors(value):
        torch.ops.standin.count_as(tensor, part)


def count_the_engines(engine: Any) -> None:
    held = vars(engine.optimizer) if engine.basic_optimizer is not None else {}
    # A later part wins, since in fp32 the optimizer's copy may be the weights themselves.
    for part, pattern in reversed(HELD_AS.items()):
        count_as([value for name, value in held.items() if re.search(pattern, name)], part)
    count_as([getattr(w, "ds_tensor", w) for w in engine.module.parameters()], Part.WEIGHTS)


def count_gradients(engine: Any) -> None:
    def count(gradient: torch.Tensor | None) -> None:
        count_as(gradient, Part.GRADIENTS)

    for weight in engine.module.parameters():
        if weight.requires_grad:
            with torch._C.DisableTorchFunction():
                torch.Tensor.register_hook(weight, count)


def state_bytes(engine: Any, by_weight: list[torch.Tensor]) -> int:
    """What this rank adds to a checkpoint for its optimizers."""
    tensors = _tensors([engine.optimizer.state_dict(), by_weight])
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors}.values())


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    for leaf in tree_leaves(value):
        buffer = getattr(leaf, "buffer", leaf) if type(leaf).__name__.startswith("IPG") else leaf
        yield from (item for item in tree_leaves(buffer) if isinstance(item, torch.Tensor))
