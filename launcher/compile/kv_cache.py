"""Keep transformers' key-value cache out of the graphs.

A block finds its place in the cache by its layer index, so dynamo would compile it once a layer.
"""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch

from ..errors import Refusal
from ..runs import recorder
from ..runtime.callers import in_script
from ..runtime.seams import never_compiled
from ..runtime.zero import Module, is_checkpointing

CACHE_ARGUMENTS = ("use_cache", "cache", "past_key_values")
# On a model: whether its present call would have built a cache without us.
OWES_A_CACHE = "_mylaunch_owes_a_cache"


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
        model.register_forward_hook(_with_an_unbuilt_cache, prepend=True)
    return True


@never_compiled
def _without_cache(model: Module, args: Any, kwargs: dict[str, Any]) -> Any:
    vars(model)[OWES_A_CACHE] = False
    config: Any = model.config
    if kwargs.get("labels") is None or len(args) > 2 or not torch.is_grad_enabled():
        return None
    is_a_tuple = kwargs.get("return_dict") is False or config.return_dict is False
    if is_a_tuple or any(kwargs.get(name) is not None for name in CACHE_ARGUMENTS):
        return None
    would_build = getattr(config.get_text_config(), "use_cache", False)
    vars(model)[OWES_A_CACHE] = would_build and not (model.training and is_checkpointing(model))
    return args, {**kwargs, "use_cache": False}


@never_compiled
def _with_an_unbuilt_cache(model: Module, args: Any, output: Any) -> Any:
    """Given None, the model would take a continuation for the start of a text."""
    names = [n for n in getattr(output, "__dataclass_fields__", ()) if n in CACHE_ARGUMENTS]
    if not (vars(model).get(OWES_A_CACHE) and names):
        return None
    return dataclasses.replace(output, **{names[0]: _unbuilt_cache()})


@functools.cache
def _unbuilt_cache() -> Any:
    from transformers import Cache

    class UnbuiltCache(Cache):
        def __init__(self) -> None:
            pass

        def __repr__(self) -> str:
            return "UnbuiltCache()"

        @property
        def layers(self) -> Any:
            raise Refusal(
                f"{in_script('The script')} uses the key-value cache of a training call with "
                "`labels`, which was left out to save memory. Pass use_cache=True in that call, "
                "or --set tuning.skip_kv_cache=false."
            )

    return UnbuiltCache()
