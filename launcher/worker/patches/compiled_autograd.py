"""Compiled autograd traces into ZeRO's hooks and fails (torch 2.13, pytorch issue 140091).

DeepSpeed 0.20 also takes the backward's backend from the accelerator, not from the user.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from .. import session
from .seam import wraps

OFFLOAD = "deepspeed.runtime.zero.parameter_offload"


@wraps("deepspeed.runtime.engine", "compiled_autograd", "enabled", "kwargs")
@contextlib.contextmanager
def with_the_plugins_backend(original: Any, enabled: bool, kwargs: Any) -> Iterator[None]:
    fixed = session.current().fixed
    if not enabled or fixed is None:
        yield
        return
    # The hooks are breaks by design, so `fullgraph` cannot hold for the backward.
    compiler = torch.compile(**{**kwargs, "backend": fixed[0]["backend"], "fullgraph": False})
    with torch._dynamo.compiled_autograd._enable(compiler):
        yield


@wraps("deepspeed.utils.torch", "register_grad_hook", "param", "hook")
def reduce_outside_the_graph(original: Any, param: Any, hook: Any) -> Any:
    return original(param, torch.compiler.disable(hook))


@wraps(OFFLOAD, "DeepSpeedZeRoOffload.pre_sub_module_backward_function")
@wraps(OFFLOAD, "DeepSpeedZeRoOffload.post_sub_module_backward_function")
@wraps("deepspeed.runtime.engine", "DeepSpeedEngine._backward_prologue")
@wraps("deepspeed.runtime.engine", "DeepSpeedEngine._backward_post_hook")
@torch._disable_dynamo
def outside_the_graph(original: Any, *args: Any) -> Any:
    return original(*args)
