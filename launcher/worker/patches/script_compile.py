"""A script's `torch.compile` or `engine.compile` bypasses the plugin (torch 2.13, DeepSpeed 0.20).

The first would compile the model a second time, and a second `engine.compile` is silently ignored.
accelerate's `prepare` makes one of these calls too.
"""

from typing import Any

import torch

from .. import session
from ..compile import script_calls
from ..compile.engine import bring_up_to_date, compile_if_waiting, engine_of
from ..origin import calling_module, in_script
from .nested_init import init_suspended
from .seam import bind, wraps

ENGINE = "deepspeed.runtime.engine"


@wraps("torch", "compile", "model", "backend")
def torch_compile(original: Any, model: Any = None, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return original(model, **kwargs)
    if model is None:
        return lambda model: torch.compile(model, **kwargs)
    whole_call = getattr(model, "__name__", None) in ("forward", "_call_impl")
    module = getattr(model, "__self__", None) if whole_call else model
    by_script = isinstance(module, torch.nn.Module) and not _by_our_engine()
    if by_script and script_calls.absorb(module, kwargs, in_script("torch.compile")):
        return model
    with init_suspended():
        return original(model, **kwargs)


def _by_our_engine() -> bool:
    return calling_module(skip="torch").startswith(("deepspeed.runtime", "deepspeed.compile"))


@wraps(ENGINE, "DeepSpeedEngine.compile", "backend", "compile_kwargs", "compiled_autograd_enabled")
def engine_compile(original: Any, engine: Any, *args: Any, **kwargs: Any) -> None:
    if engine_of(engine) is None:
        return original(engine, *args, **kwargs)
    given = bind(original, engine, *args, **kwargs).arguments
    if calling_module() != "accelerate.accelerator":  # it only repeats what the plugin says
        fields = {**given.get("compile_kwargs", {}), "backend": given.get("backend")}
        session.current().request(script_calls.as_request(fields, in_script("engine.compile")))
    bring_up_to_date(engine, given.get("schedule"))
    if given.get("compiled_autograd_enabled") and not engine.is_deepcompile_active():
        engine._is_compiled_autograd_enabled = engine.is_compiled
    return None


@wraps("accelerate.utils.other", "compile_regions_deepspeed")
def regions_are_compiled_already(original: Any, module: Any, **kwargs: Any) -> None:
    if engine_of(module) is None:
        original(module, **kwargs)


@wraps(ENGINE, "DeepSpeedEngine.forward")
@torch._disable_dynamo  # a compiled training step of the script's stops at the engine
def forward(original: Any, engine: Any, /, *args: Any, **kwargs: Any) -> Any:
    compile_if_waiting(engine)
    return original(engine, *args, **kwargs)
