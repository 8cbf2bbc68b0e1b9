"""Find out whether a checkpointed function has an op that draws random numbers unknown to torch.

A recompute inside a graph replays only the ops that are tagged `nondeterministic_seeded`. Custom
ops seldom are, flash-attn's among them, so theirs would draw again and give wrong gradients.
An op that takes a dropout rate says by that what it does. Any other is watched in one eager call.
https://github.com/pytorch/pytorch/blob/v2.13.0/torch/_functorch/compile_utils.py
"""

import contextlib
import sys
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket
from torch.utils._python_dispatch import TorchDispatchMode

from ..runtime.seams import wraps

TORCHS_OWN = ("aten", "prims", "profiler", "_c10d_functional", "c10d", "higher_order", "streams")
TRANSPARENT = ("torch", "_operator", "operator", "builtins", "math")
# Each op, with the options that may turn its draws on or off.
Ops = frozenset[tuple[Any, tuple[Hashable, ...]]]

_watched: dict[Ops, bool] = {}


def opaque_ops(graphs: Iterable[torch.fx.GraphModule]) -> Ops:
    """The calls that may draw. That of a function which dynamo has not looked into is one."""
    nodes = (node for graph in graphs for node in graph.graph.nodes if node.op == "call_function")
    return frozenset(
        (node.target, tuple(v for v in _arguments(node).values() if isinstance(v, float | bool)))
        for node in nodes
        if _is_opaque(node.target) and set(_dropout_rates(node)) != {0}
    )


def draw(ops: Ops) -> bool | None:
    """None if they have not been watched."""
    return _watched.get(ops) if ops else False


@contextlib.contextmanager
def watching(ops: Ops) -> Iterator[None]:
    with _Watch() as watch:
        yield
    _watched[ops] = watch.has_drawn


@wraps("torch._functorch.compile_utils", "get_aten_target", "node")
def never_merged(original: Any, node: torch.fx.Node) -> Any:
    """Two equal calls become one, unless the op is among those that torch knows to draw."""
    is_asked_by_cse = sys._getframe(2).f_code.co_name == "fx_graph_cse"
    may_draw = isinstance(node.target, OpOverload) and _is_opaque(node.target)
    return torch.ops.aten.rand if is_asked_by_cse and may_draw else original(node)


def _is_opaque(target: Any) -> bool:
    if isinstance(target, OpOverloadPacket):
        return any(_is_opaque(getattr(target, name)) for name in target.overloads())
    if isinstance(target, OpOverload):
        is_tagged = torch.Tag.nondeterministic_seeded in target.tags
        return not (is_tagged or target.namespace in TORCHS_OWN)
    return str(getattr(target, "__module__", None) or "torch").partition(".")[0] not in TRANSPARENT


def _arguments(node: torch.fx.Node) -> dict[Any, Any]:
    schema = getattr(getattr(node.target, "default", node.target), "_schema", None)
    names = [argument.name for argument in schema.arguments] if schema else range(len(node.args))
    return dict(zip(names, node.args, strict=False), **node.kwargs)


def _dropout_rates(node: torch.fx.Node) -> list[Any]:
    arguments = _arguments(node).items()
    return [value for name, value in arguments if "dropout" in str(name) and type(value) is float]


def _generator_states() -> list[torch.Tensor]:
    device = torch.accelerator.current_accelerator(check_available=True)
    return [torch.get_rng_state(), *([torch.get_device_module().get_rng_state()] if device else [])]


class _Watch(TorchDispatchMode):
    supports_higher_order_operators = True
    has_drawn = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _is_opaque(op):
            return op(*args, **kwargs or {})
        before = _generator_states()
        result = op(*args, **kwargs or {})
        self.has_drawn |= not all(map(torch.equal, before, _generator_states()))
        return result
