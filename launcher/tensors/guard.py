"""Give ZeRO-3's parameters the class in `access` whenever the script has them to itself.

In a forward, a backward or a step they are plain, so compiled code and ZeRO's hooks pay nothing.
Alone, a script reads an empty placeholder there, and what it writes is lost:
https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/runtime/zero/partition_parameters.py
"""

import contextlib
import functools
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from ..runtime.callers import KNOW_OF_SHARDS, is_users_file
from ..runtime.seams import never_compiled, replaces, wraps
from ..runtime.zero import (
    GATHERED_BY_SCRIPT,
    PARTITION,
    Module,
    is_gathered,
    outside_inference_mode,
)
from . import empty_errors, shard_server, untracked_writes, views, write_log
from .weight_access import MODIFIABLE, Weight

_LIBRARIES = (*KNOW_OF_SHARDS, "torch.", "accelerate.", "transformers.", "peft.")
_weights: dict[int, "weakref.ref[Any]"] = {}
# How many calls that need plain weights are in progress, one inside the other.
_depth = 0
# Weights that are guarded all the same, by the depth of the call that has listed them.
_listed: dict[int, set[Any]] = {}


def add(weight: Any) -> None:
    write_log.watch(weight)
    if type(weight) is torch.nn.Parameter:  # a quantized weight has a class of its own
        key = id(weight)
        _weights[key] = weakref.ref(weight, lambda _: _weights.pop(key, None))
        if not _depth:
            weight.__class__ = Weight


def are_plain() -> bool:
    return _depth > 0


def _set_depth(depth: int) -> None:
    global _depth
    for level, weights in list(_listed.items()):
        for weight in weights:
            weight.__class__ = Weight if depth == level else torch.nn.Parameter
        if depth < level:
            del _listed[level]
    if bool(depth) != bool(_depth):
        shard_server.place.mark(busy=bool(depth))
        cls = torch.nn.Parameter if depth else Weight
        for reference in list(_weights.values()):
            if (weight := reference()) is not None:
                weight.__class__ = cls
    _depth = depth


@replaces("torch.nn.modules.module", "Module.named_parameters")
def guard_what_a_forward_lists(original: Any) -> Any:
    """A forward may walk over all weights, for a penalty or a norm, and most are not gathered."""

    @never_compiled
    @functools.wraps(original)
    def named_parameters(module: Module, *args: Any, **kwargs: Any) -> Any:
        pairs = original(module, *args, **kwargs)
        if torch.compiler.is_compiling() or not _depth:
            return pairs
        caller: Any = sys._getframe(1)
        caller = caller.f_back if caller.f_code.co_name == "parameters" else caller
        is_a_library = caller.f_globals.get("__name__", "").startswith(_LIBRARIES)
        return pairs if is_a_library else map(_guard_if_empty, pairs)

    return named_parameters


@never_compiled
def _guard_if_empty(pair: tuple[str, Any]) -> tuple[str, Any]:
    even_in_a_call(pair[1])
    return pair


@never_compiled
def even_in_a_call(weight: Any) -> None:
    """Until the present call ends."""
    if id(weight) in _weights and _depth and not is_gathered(weight):
        weight.__class__ = Weight
        _listed.setdefault(_depth, set()).add(weight)


@contextlib.contextmanager
def plain_parameters() -> Iterator[None]:
    outer = _depth
    if not outer:
        untracked_writes.refuse_lost_writes()
    _set_depth(outer + 1)
    try:
        yield
    except (RuntimeError, IndexError, AssertionError, AttributeError) as error:
        if not outer and _weights:
            empty_errors.explain(error)
        raise
    finally:
        _set_depth(outer)


@replaces("torch.nn.parameter", "Parameter.__new__", "data")
def from_whole_values(original: Any) -> Any:
    """A new parameter may be made of a weight, as by `weight_norm`. torch takes no subclass."""

    @functools.wraps(original)
    def new(cls: Any, data: Any = None, *args: Any, **kwargs: Any) -> Any:
        return original(cls, views.plain(data), *args, **kwargs)

    return staticmethod(new)


@replaces("torch.nn.parameter", "Parameter.data")
def logged_data(original: Any) -> property:
    """torch counts a tensor's writes, but `weight.data` has a count of its own."""

    @never_compiled
    def get(weight: Any) -> torch.Tensor:
        alias, caller = original.__get__(weight), sys._getframe(1)
        if caller.f_globals.get("__name__", "").startswith(KNOW_OF_SHARDS):
            return alias
        if not alias.numel() and is_users_file(caller.f_code.co_filename):  # as in a hook
            even_in_a_call(weight)
            return original.__get__(weight)
        write_log.note_alias(weight, alias)
        return alias

    @never_compiled
    def assign(weight: Any, value: Any) -> None:
        if not sys._getframe(1).f_globals.get("__name__", "").startswith(KNOW_OF_SHARDS):
            if getattr(value, "is_lazy", False):
                value = value.view(value.shape)  # gathers the weight that it stands for
            write_log.note_write(weight)
        original.__set__(weight, value)

    return property(get, assign)


@wraps(PARTITION, "GatheredParameters.__enter__")
def gather(original: Any, context: Any) -> None:
    if not context.enabled:
        return
    if all(_is_served_by_an_outer(context, weight) for weight in context.params):
        context.enabled = False  # DeepSpeed would raise, as it does for HuBERT's initialization
        return
    was_busy = shard_server.place.busy
    shard_server.place.mark(busy=True)
    try:
        with outside_inference_mode():
            original(context)
    finally:
        shard_server.place.busy = was_busy
    for weight in context.params if context.src_rank is not None else ():
        vars(weight)[MODIFIABLE] = context.src_rank


def _is_served_by_an_outer(context: Any, weight: Any) -> bool:
    is_inside = vars(weight).get(GATHERED_BY_SCRIPT, 0) > 0
    return is_inside and context.src_rank in (None, vars(weight).get(MODIFIABLE))


@wraps(PARTITION, "GatheredParameters.__exit__")
def release(original: Any, context: Any, *exception: Any) -> Any:
    with outside_inference_mode():
        result = original(context, *exception)
    if context.enabled and context.src_rank is not None:
        for weight in context.params:
            vars(weight).pop(MODIFIABLE, None)
        if all(map(shard_server.can_fetch, context.params)):
            shard_server.weights_changed()
    return result
