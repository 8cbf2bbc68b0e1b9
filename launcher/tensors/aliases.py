"""A tensor that shared a weight's memory before the engine was built goes on doing so.

DeepSpeed gives each weight new memory, which cuts off an earlier `weight.data` or state dict. What
cannot follow one weight stops the job when it is used.
"""

import gc
import traceback
import weakref
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..errors import Refusal
from ..runtime.callers import in_script
from . import views, write_log
from .weight_access import WeightCopy


@dataclass
class Alias:
    tensor: Any
    weight: Any
    # In elements, from the start of the weight. None if it is no part of that weight alone.
    offset: int | None

    def follow_the_weight(self) -> None:
        """Once the engine is built."""
        tensor, weight, offset = self.tensor, self.weight, self.offset
        if offset is None:
            with torch._C.DisableTorchFunction():
                if tensor.untyped_storage()._cdata != weight.untyped_storage()._cdata:
                    tensor.__class__ = CutOff
            return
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


class CutOff(torch.Tensor):
    """Such as the vector that was given to `vector_to_parameters`."""

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, access = views.name_of_call(function)
        if access != "__get__" or name in views.VIEW_PROPERTIES:
            raise Refusal(
                f"{in_script('The script')} uses a tensor that shared its memory with the model's "
                "weights before DeepSpeed gave them new memory. Give the model a clone of it, or "
                "read and write the weights themselves."
            )
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args)


def find(weights: Iterable[Any], device: torch.device) -> list[Alias]:
    """A weight that moves to another device leaves its aliases behind in plain torch too."""
    sharing, may_have_arrays = defaultdict(list), []
    for weight in weights:
        is_whole = type(weight) is torch.nn.Parameter and not hasattr(weight, "ds_id")
        if is_whole and weight.device == device and weight.is_contiguous():
            memory = weight.untyped_storage()
            if torch._C._storage_Use_Count(memory._cdata) > 2:  # the weight and `memory`
                sharing[memory._cdata].append(weight)
            # torch never resizes memory that it shares with NumPy.
            if weight.is_cpu and not memory.resizable():
                may_have_arrays.append(weight)
    if may_have_arrays:
        _make_arrays_read_only(may_have_arrays)
    found = []
    for tensor in gc.get_objects() if sharing else ():
        if type(tensor) is torch.Tensor and torch._C._has_storage(tensor) and not tensor.grad_fn:
            for weight in sharing.get(tensor.untyped_storage()._cdata, ()):
                (start, end), (first, last) = _bytes_of(tensor), _bytes_of(weight)
                if tensor.dtype == weight.dtype and first <= start < end <= last:
                    found.append(Alias(tensor, weight, (start - first) // weight.itemsize))
                elif max(start, first) < min(end, last):
                    found.append(Alias(tensor, weight, None))
    return found


def _bytes_of(tensor: torch.Tensor) -> tuple[int, int]:
    span = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    start, elements = tensor.data_ptr(), span + 1 if tensor.numel() else 0
    return start, start + elements * tensor.itemsize


def _make_arrays_read_only(weights: list[Any]) -> None:
    """The collector lists no array, no holder of only arrays, and no function's variables."""
    memories = [weight.detach().view(-1).view(torch.uint8).numpy() for weight in weights]
    holders = [*gc.get_objects(), *(dict(f.f_locals) for f, _ in traceback.walk_stack(None))]
    while held := [x for x in gc.get_referents(*holders) if not gc.is_tracked(x)]:
        for array in (x for x in held if type(x) is np.ndarray):
            if any(np.may_share_memory(array, memory) for memory in memories):
                array.flags.writeable = False
        holders = [x for x in held if type(x) in (dict, tuple)]
