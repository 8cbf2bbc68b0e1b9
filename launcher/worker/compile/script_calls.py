"""A script's own `torch.compile` on its model: a request to the plugin, not a second compile."""

import weakref
from typing import Any

from ...config.settings import Setting, Settings
from .. import session
from ..resolve import ENABLED
from .blocks import Module
from .engine import bring_up_to_date, engine_of

# Modules that were compiled before any engine had them. They may never get one.
_waiting: "weakref.WeakKeyDictionary[Module, tuple[dict[str, Any], str]]"
_waiting = weakref.WeakKeyDictionary()


def as_request(arguments: dict[str, Any], source: str) -> Settings:
    fields = ("backend", "mode", "fullgraph", "dynamic", "options", "disable")
    typed = session.dynamo_settings({name: arguments.get(name) for name in fields}, source)
    return typed if arguments.get("disable") else typed | {ENABLED: Setting(True, source)}


def absorb(module: Module, arguments: dict[str, Any], source: str) -> bool:
    """True if `module` belongs to an engine, and so needs no compile of the script's."""
    engine = engine_of(module)
    if engine is None:
        _waiting[module] = arguments, source
        return False
    session.current().request(as_request(arguments, source))
    bring_up_to_date(engine)
    return True


def take_over(model: Module) -> Module:
    """Undo the script's compile of `model` and its parts, keep its settings, and return it."""
    from torch._dynamo import OptimizedModule

    while isinstance(model, OptimizedModule):
        model = model._orig_mod
    if model in _waiting:
        session.current().request(as_request(*_waiting.pop(model)))
        model._compiled_call_impl = None
        original = getattr(vars(model).get("forward"), "_torchdynamo_orig_callable", None)
        if original is not None:
            model.forward = original
    for name, child in model._modules.items():
        if child is not None:
            model._modules[name] = take_over(child)
    return model
