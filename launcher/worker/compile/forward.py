"""Compile the forward of each kind of block once, for all its repeats.

The forward is compiled and not the module, so hooks stay outside the graph and names stay as
they are.
"""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch

from ...errors import MylaunchError
from ..patches.nested_init import init_suspended
from ..recording import compiles
from . import kv_cache
from .blocks import Module, kind

Forward = Callable[..., Any]


def compile_blocks(blocks: dict[str, Module], options: dict[str, Any]) -> None:
    graphs: dict[Any, Forward] = {}
    for name, block in blocks.items():
        eager = _eager_forward(block)
        key = kind(block), eager
        if key not in graphs:
            graphs[key] = torch.compile(_own_frame(eager, type(block).__name__), **options)
        # A bound method, so that a deep copy of the model runs on its own weights.
        block.forward = types.MethodType(_dispatcher(name, eager, graphs[key]), block)


def _eager_forward(block: Module) -> Forward:
    """The block's forward as a function of the block."""
    forward = block.forward
    if inspect.ismethod(forward) and forward.__self__ is block:
        return getattr(forward.__func__, "eager_forward", forward.__func__)
    return lambda _, *args, **kwargs: forward(*args, **kwargs)


def _own_frame(eager: Forward, name: str) -> Forward:
    """Dynamo counts recompiles per code object, and decorators give many classes the same one."""

    def block_forward(block: Module, /, *args: Any, **kwargs: Any) -> Any:
        return eager(block, *args, **kwargs)

    code = getattr(inspect.unwrap(eager), "__code__", None)
    compiles.block_places[name] = f"{code.co_filename}:{code.co_firstlineno}" if code else ""
    block_forward.__code__ = block_forward.__code__.replace(co_name=name, co_qualname=name)
    return block_forward


def _dispatcher(name: str, eager: Forward, compiled: Forward) -> Forward:
    from torch._dynamo.exc import TorchDynamoException

    @functools.wraps(eager)
    def forward(block: Module, /, *args: Any, **kwargs: Any) -> Any:
        try:
            with init_suspended():
                return kv_cache.call(block, compiled, eager, args, kwargs)
        except TorchDynamoException as error:
            failure = error
        # A mistake in the model shows as its own error, not as the compiler's.
        eager(block, *args, **kwargs)
        raise cannot_compile(name, type(block).__name__, failure) from failure

    forward.__name__ = "forward"  # pickle looks a method up by this name
    vars(forward)["eager_forward"] = eager
    return forward


def cannot_compile(name: str, class_name: str, error: Exception) -> MylaunchError:
    reason = "\n".join(str(error).strip().splitlines()[:8])
    return MylaunchError(
        f"The block {name or 'model'} ({class_name}) cannot be compiled:\n{reason}\n"
        f"To run this kind of block eager, pass --set 'eager_blocks=[{class_name}]'."
    )
