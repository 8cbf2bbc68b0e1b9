"""A script's own `torch.compile` or `engine.compile` is an input, and no second compile.

Alone, the first would compile the model twice, and a second `engine.compile` is silently ignored:
https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/runtime/engine.py
"""

import weakref
from typing import Any

import torch

from ..compile import engine as compiler
from ..config.settings import Setting, Settings
from ..runtime.callers import in_script
from ..runtime.seams import bind, wraps
from ..runtime.zero import ENGINE, Module, engine_of, init_suspended
from ..step.step import step_of
from . import session
from .resolve import ENABLED

# Modules that were compiled before any engine had them. They may never get one.
_waiting: "weakref.WeakKeyDictionary[Module, tuple[dict[str, Any], str]]"
_waiting = weakref.WeakKeyDictionary()


def _as_request(arguments: dict[str, Any], source: str) -> Settings:
    fields = ("backend", "mode", "fullgraph", "dynamic", "options", "disable")
    typed = session.dynamo_settings({name: arguments.get(name) for name in fields}, source)
    return typed if arguments.get("disable") else typed | {ENABLED: Setting(True, source)}


@wraps("torch", "compile", "model", "backend")
def torch_compile(original: Any, model: Any = None, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return original(model, **kwargs)
    if model is None:
        return lambda model: torch.compile(model, **kwargs)
    whole_call = getattr(model, "__name__", None) in ("forward", "_call_impl")
    module = getattr(model, "__self__", None) if whole_call else model
    if isinstance(module, torch.nn.Module) and not compiler.deepspeed_compiles.active:
        source = in_script("torch.compile")
        if (engine := engine_of(module)) is not None:
            dynamo = session.current().request(_as_request(kwargs, source)).dynamo
            step_of(engine).compile(dynamo)
            return model
        _waiting[module] = kwargs, source
    with init_suspended():
        return original(model, **kwargs)


def take_over(model: Module) -> Module:
    """Undo the script's compile of `model` and its parts, keep its settings, and return it."""
    from torch._dynamo import OptimizedModule

    while isinstance(model, OptimizedModule):
        model = model._orig_mod
    if model in _waiting:
        session.current().request(_as_request(*_waiting.pop(model)))
        model._compiled_call_impl = None
        original = getattr(vars(model).get("forward"), "_torchdynamo_orig_callable", None)
        if original is not None:
            model.forward = original
    for name, child in model._modules.items():
        if child is not None:
            model._modules[name] = take_over(child)
    return model


@wraps(ENGINE, "DeepSpeedEngine.compile", "backend", "compile_kwargs", "compiled_autograd_enabled")
def engine_compile(original: Any, engine: Any, *args: Any, **kwargs: Any) -> None:
    if engine_of(engine) is None:
        with compiler.deepspeed_compiles.entered():
            return original(engine, *args, **kwargs)
    given, current = bind(original, engine, *args, **kwargs).arguments, session.current()
    if not session.library_repeats.active:  # accelerate's `prepare` passes on the plugin's fields
        fields = {**given.get("compile_kwargs", {}), "backend": given.get("backend")}
        current.request(_as_request(fields, in_script("engine.compile")))
    step_of(engine).compile(current.resolve().dynamo, given.get("schedule"))
    if given.get("compiled_autograd_enabled") and not engine.is_deepcompile_active():
        engine._is_compiled_autograd_enabled = engine.is_compiled
    return None


@wraps("accelerate.utils.other", "compile_regions_deepspeed")
def regions_are_compiled_already(original: Any, module: Any, **kwargs: Any) -> None:
    if engine_of(module) is None:
        original(module, **kwargs)
