"""Keep transformers' key-value cache out of the graphs.

A block finds its place in the cache by its layer index, so dynamo would compile it once a layer.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch

from ..runs import recorder
from ..runtime.zero import Module

CACHE_ARGUMENTS = ("use_cache", "cache", "past_key_values")


class FirstPass:
    """Stands in for an empty cache, which gives back just what it is given."""

    def __init__(self) -> None:
        self.updates: list[tuple[torch.Tensor, torch.Tensor]] = []

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> Any:
        self.updates.append((keys, values))
        return keys, values


_needs_real_cache: set[type] = set()


def call(
    block: Module,
    compiled: Callable[..., Any],
    eager: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    caches = sys.modules.get("transformers.cache_utils")
    values = (*args, *kwargs.values()) if caches else ()
    cache = next((value for value in values if isinstance(value, caches.Cache)), None)  # type: ignore[union-attr]
    if cache is None:
        return compiled(block, *args, **kwargs)

    layer = _empty_layer(block, cache, caches)
    if layer is not None:
        stand_in = FirstPass()
        try:
            output = compiled(
                block,
                *(stand_in if value is cache else value for value in args),
                **{name: stand_in if value is cache else value for name, value in kwargs.items()},
            )
        except (AttributeError, TypeError):
            _needs_real_cache.add(type(block))
        else:
            for keys, states in stand_in.updates:
                cache.update(keys, states, layer)
            return output
    recorder.ran_eager(
        f"{type(block).__name__} runs eager in calls that use a key-value cache, such as "
        "generate. Pass use_cache=False where no cache is needed."
    )
    return eager(block, *args, **kwargs)


def _empty_layer(block: Module, cache: Any, caches: Any) -> int | None:
    """The block's layer index, if its part of the cache is a plain one and empty."""
    if type(cache) is not caches.DynamicCache or type(block) in _needs_real_cache:
        return None
    plain = (caches.DynamicLayer, caches.DynamicSlidingWindowLayer)
    if any(type(layer) not in plain for layer in cache.layers):
        return None
    indices = {vars(module).get("layer_idx") for module in block.modules()} - {None}
    index = indices.pop() if len(indices) == 1 else None
    return index if isinstance(index, int) and not cache.get_seq_length(index) else None


def skip_unwanted_cache(model: Module) -> bool:
    """Add `use_cache=False` to calls that only want a loss. True if the model has a cache."""
    config = getattr(model, "config", None)
    parameters = inspect.signature(model.forward).parameters
    takes_it = "use_cache" in parameters or any(
        "use_cache" in inspect.signature(module.forward).parameters
        for module in model.modules()
        if getattr(module, "config", None) is config and hasattr(module, "generation_config")
    )
    open_ended = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    from_transformers = hasattr(config, "model_type") and hasattr(model, "save_pretrained")
    if not (from_transformers and takes_it and (open_ended or "use_cache" in parameters)):
        return False
    if _without_cache not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(_without_cache, with_kwargs=True)
    return True


def _without_cache(model: Module, args: Any, kwargs: dict[str, Any]) -> Any:
    if kwargs.get("labels") is None or len(args) > 2 or not torch.is_grad_enabled():
        return None
    if any(kwargs.get(name) is not None for name in CACHE_ARGUMENTS):
        return None
    return args, {**kwargs, "use_cache": False}
