"""Compiled autograd traces into ZeRO's hooks and fails.

DeepSpeed 0.20 also takes the backward's backend from the accelerator, not from the user.
https://github.com/pytorch/pytorch/issues/140091
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from ..runtime.seams import wraps
from ..runtime.zero import ENGINE, OFFLOAD

# The backend of the engines' compile block, once one has been compiled.
backend: str | None = None
# A gather has to break the graph. Reduces and releases can wait for the next gather, which saves
# a break, and a new trace of all that follows, for every parameter.
_postponed: list[tuple[Any, tuple[Any, ...]]] = []


@wraps(ENGINE, "compiled_autograd", "enabled", "kwargs")
@contextlib.contextmanager
def with_the_plugins_backend(original: Any, enabled: bool, kwargs: Any) -> Iterator[None]:
    if not enabled or backend is None:
        yield
        return
    # The hooks are breaks by design, so `fullgraph` cannot hold for the backward.
    compiler = torch.compile(**{**kwargs, "backend": backend, "fullgraph": False})

    def compile_backward(graph: Any) -> Any:
        compiled = compiler(graph)

        def backward(*args: Any) -> Any:
            result = compiled(*args)
            _run(lambda: None)  # what was postponed after the last gather
            return result

        return backward

    _postponed.clear()
    with torch._dynamo.compiled_autograd._enable(compile_backward):
        yield


@wraps("deepspeed.utils.torch", "register_grad_hook", "param", "hook")
def reduce_later(original: Any, param: Any, hook: Any) -> Any:
    return original(param, lambda param: _soon(hook, param))


@wraps(OFFLOAD, "DeepSpeedZeRoOffload.post_sub_module_backward_function")
def release_later(original: Any, *args: Any) -> None:
    _soon(original, *args)


def _soon(hook: Any, *args: Any) -> None:
    if torch.compiler.is_compiling():
        _postponed.append((hook, args))
    else:
        _run(hook, *args)


@wraps(OFFLOAD, "DeepSpeedZeRoOffload.pre_sub_module_backward_function")
@wraps(ENGINE, "DeepSpeedEngine._backward_prologue")
@wraps(ENGINE, "DeepSpeedEngine._backward_post_hook")
@torch._disable_dynamo
def _run(hook: Any, *args: Any) -> Any:
    while _postponed:
        earlier, its_args = _postponed.pop(0)
        earlier(*its_args)
    return hook(*args)
