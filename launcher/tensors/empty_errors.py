"""Add the cause and the fix to the errors that torch and DeepSpeed raise for ZeRO-3's sake."""

import contextlib
import re
from collections.abc import Iterator
from traceback import walk_tb
from typing import Any

import torch

from ..runtime.zero import engines, is_gathered, name_of
from ..sharding.probing import nodes_below
from .unfreezing import added_too_late

_EMPTY = re.compile(r"\(0\)|\[0\]|\b0x\d|size 0\b|must be 2-D|a matrix, got 1-D|within num_embed")
_DTYPES = re.compile(r"same dtype|expected scalar type|should be the same", re.IGNORECASE)


def explain(error: Exception) -> None:
    if isinstance(error, AttributeError) and isinstance(error.obj, torch.nn.Parameter):
        if str(error.name).startswith(("ds_", "partition")):
            raise added_too_late(error.obj) from None
    elif _DTYPES.search(str(error)) and (name := _wider_buffer()):
        error.add_note(
            f"The buffer {name} is float32, and the weights are not. If its values reach this "
            "line, cast them there, or pass --set deepspeed.data_types.buffer_dtype=bf16 (or fp16)."
        )
    if not _EMPTY.search(str(error)):
        return
    frames = [frame for frame, _ in walk_tb(error.__traceback__)][::-1]
    values = [value for frame in frames for value in frame.f_locals.values()]
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    suspects = [*tensors, *_still_saved([tensor.grad_fn for tensor in tensors])]
    weight = next((t for t in suspects if hasattr(t, "ds_status") and not is_gathered(t)), None)
    error.add_note(
        f"{'A weight' if weight is None else name_of(weight)} may be ZeRO-3's empty placeholder "
        "here. A weight is whole only during a call of its module: call that module, or pass the "
        "weight to deepspeed.zero.register_external_parameter(the_module_that_uses_it, weight)."
    )


def _wider_buffer() -> str | None:
    narrow = (engine for engine in engines() if engine.bfloat16_enabled() or engine.fp16_enabled())
    buffers = (pair for engine in narrow for pair in engine.module.named_buffers())
    return next((name for name, buffer in buffers if buffer.dtype == torch.float32), None)


def _still_saved(roots: list[Any]) -> Iterator[Any]:
    """What the backward has not freed yet, beginning with the node at which it stopped."""
    for node in sorted(nodes_below(roots), key=lambda node: -node._sequence_nr()):
        # The raw ones, since to unpack a checkpoint's would run its forward again.
        for name in (name for name in dir(node) if name.startswith("_raw_saved_")):
            with contextlib.suppress(RuntimeError):  # it has been freed
                saved = getattr(node, name)
                yield from (one.data for one in (saved if isinstance(saved, tuple) else [saved]))
