"""An open `zero.Init` outlives its exit.

It leaves its linear function in torch after the last exit, and strips a class that was defined
meanwhile of its decorators' work. And transformers does not see an Init that the script opened.
https://github.com/deepspeedai/DeepSpeed/issues/3202
"""

import functools
import importlib
from typing import Any

import torch

from ..runtime import ranks
from ..runtime.seams import wraps
from ..runtime.zero import PARTITION, open_init
from ..step import step

CONTEXT = "InsertPostInitMethodToModuleSubClasses"


@wraps(PARTITION, f"{CONTEXT}.__enter__")
def enter(original: Any, init: Any) -> Any:
    outer = open_init()
    if init.enabled:
        step.make_room_for_a_model()
    if init.enabled and outer is None:
        # Optimizers and transformers import it on first use, which fails on Init's tensor wrappers.
        importlib.import_module("torch._dynamo")
        init.linear_before = torch.nn.functional.linear
        init.transformers_config = _tell_transformers(getattr(init, "resolved_config", None))
    elif init.enabled and init.dtype != outer.dtype:
        ranks.warn(
            f"A nested zero.Init asks for {init.dtype}; the outer one's {outer.dtype} holds."
        )
    return original(init)


@wraps(PARTITION, f"{CONTEXT}.__exit__")
def leave(original: Any, init: Any, *exception: Any) -> Any:
    outer = open_init()
    result = original(init, *exception)
    if outer is not None and open_init() is None:
        # A ZeRO-3 engine puts the memory-saving linear back: see zero_linear.py.
        if not outer.quantized_initialization and not getattr(outer, "engine_built", False):
            torch.nn.functional.linear = outer.linear_before
        outer.transformers_config = None
    return result


@wraps(PARTITION, f"{CONTEXT}.patch_init_and_builtins")
def watch_new_classes(original: Any, init: Any) -> None:
    original(init)
    init.new_classes = []
    upstream = vars(torch.nn.Module)["__init_subclass__"].__func__

    def init_subclass(cls: Any, **_: Any) -> None:
        init.new_classes.append(cls)
        if plain := vars(cls).get("__init__"):
            upstream(cls)
            sharding = cls.__init__
            # A decorator may wrap this one, and then it cannot be taken off again.
            cls.__init__ = functools.wraps(plain)(
                lambda *args, **kwargs: (sharding if init.patched else plain)(*args, **kwargs)
            )

    torch.nn.Module.__init_subclass__ = classmethod(init_subclass)


@wraps(PARTITION, f"{CONTEXT}.unpatch_init_and_builtins")
def keep_new_classes(original: Any, init: Any) -> None:
    for cls in vars(init).pop("new_classes", ()):
        cls._old_init = cls.__init__  # what DeepSpeed puts back
    original(init)


def _tell_transformers(config: dict[str, Any] | None) -> Any:
    """Make `from_pretrained` load into shards, for as long as the result is kept."""
    from transformers.integrations import HfDeepSpeedConfig, deepspeed_config

    if config is None or deepspeed_config() is not None:
        return None
    return HfDeepSpeedConfig(config) if config["zero_optimization"]["stage"] == 3 else None
