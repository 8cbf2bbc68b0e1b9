"""A tensor that shared a weight's memory before the engine was built goes on doing so.

DeepSpeed gives each weight new memory, which cuts off an earlier `weight.data` or state dict.
"""

import gc
import weakref
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from . import views, write_log
from .weight_access import WeightCopy


@dataclass
class Alias:
    tensor: Any
    weight: Any
    # In elements, from the start of the weight.
    offset: int

    def follow_the_weight(self) -> None:
        """Once the engine is built."""
        tensor, weight, offset = self.tensor, self.weight, self.offset
        size, strides = tensor.shape, tensor.stride()

        def part_of(whole: torch.Tensor) -> torch.Tensor:
            return whole.as_strided(size, strides, whole.storage_offset() + offset)

        if hasattr(weight, "ds_id"):
            tensor.source, tensor.steps, tensor.is_lazy = WeightCopy(weight), (part_of,), False
            tensor.__class__ = views.View
        elif weight.is_contiguous():
            # A NumPy array may still point into the old memory.
            weakref.finalize(tensor, lambda _: None, tensor.untyped_storage())
            tensor.data = part_of(weight.detach())
            write_log.note_alias(weight, tensor)


def find(weights: Iterable[Any], device: torch.device) -> list[Alias]:
    """A weight that moves to another device leaves its aliases behind in plain torch too."""
    sharing = defaultdict(list)
    for weight in weights:
        is_whole = type(weight) is torch.nn.Parameter and not hasattr(weight, "ds_id")
        if is_whole and weight.device == device and weight.is_contiguous():
            memory = weight.untyped_storage()
            if torch._C._storage_Use_Count(memory._cdata) > 2:  # the weight and `memory`
                sharing[memory._cdata].append(weight)
    found = []
    for tensor in gc.get_objects() if sharing else ():
        if type(tensor) is torch.Tensor and torch._C._has_storage(tensor) and not tensor.grad_fn:
            for weight in sharing.get(tensor.untyped_storage()._cdata, ()):
                offset = tensor.storage_offset() - weight.storage_offset()
                span = sum(
                    (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
                )
                if tensor.dtype == weight.dtype and 0 <= offset <= offset + span < weight.numel():
                    found.append(Alias(tensor, weight, int(offset)))
    return found
