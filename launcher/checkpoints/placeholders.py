"""A file of ZeRO-3's empty placeholders is written without complaint (torch 2.13, safetensors 0.8).

This catches what `state_dicts` cannot mend, such as a dict made from `named_parameters()`.
https://github.com/pytorch/pytorch/blob/v2.13.0/torch/serialization.py
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ..runtime.seams import wraps
from ..runtime.zero import engines
from .saving import engine_checkpoint
from .whole import save_rescue_copy

FIX = (
    "would write ZeRO-3's empty placeholders in place of weights. Save model.state_dict(), or call "
    "model.save_pretrained(folder) or accelerator.save_model(model, folder)."
)


@wraps("torch", "save")
@wraps("safetensors.torch", "save_file")
@wraps("safetensors.torch", "save")
def refuse_placeholders(original: Any, *args: Any, **kwargs: Any) -> Any:
    saved = args[0] if args else kwargs.get("obj", kwargs.get("tensors"))
    if engines() and not engine_checkpoint.active:
        empty = list(_empty_entries(saved, ""))
        # The newest that trains comes first: a reference model has the same names.
        likeliest = sorted(engines(), key=lambda engine: engine.basic_optimizer is not None)[::-1]
        for engine in likeliest if empty else ():
            names = [n for n, p in engine.module.named_parameters() if getattr(p, "ds_numel", 0)]
            if any(_may_be(entry, name) for entry in empty for name in names):
                call = f"{original.__module__.partition('.')[0]}.{original.__name__}"
                raise save_rescue_copy(engine.module.state_dict(keep_vars=True), call, FIX)
    return original(*args, **kwargs)


def _may_be(entry: str, name: str) -> bool:
    """A library may have renamed it, as diffusers does an adapter's."""
    return (
        not entry
        or entry.endswith(".weight")
        or f".{entry}".endswith(f".{name}")
        or f".{name}".endswith(f".{entry}")
    )


def _empty_entries(value: Any, key: str, depth: int = 4) -> Iterator[str]:
    """The keys under which empty weights stand; "" for one that has no key."""
    if isinstance(value, torch.Tensor):
        if getattr(value, "is_lazy", False):
            yield ""
        elif value.shape == (0,) and value.is_floating_point() and (key or hasattr(value, "ds_id")):
            yield key
    elif isinstance(value, torch.nn.Module):
        yield from _empty_entries(dict(value.named_parameters()), "")
    elif isinstance(value, Mapping) and depth:
        for name, item in value.items():
            yield from _empty_entries(item, str(name), depth - 1)
    elif isinstance(value, list | tuple) and depth:
        for item in value[:1000]:
            yield from _empty_entries(item, "", depth - 1)
