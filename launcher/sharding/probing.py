"""`torch.autograd.grad` returns gradients and accumulates none, so ZeRO has nothing to reduce.

DeepSpeed takes it for the step's backward, and also divides its result by the accumulation:
https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/runtime/utils.py
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from ..errors import Refusal
from ..runtime.callers import in_script
from ..runtime.seams import wraps
from ..runtime.zero import name_of

# Not a context variable, since the backward may run on the device's thread.
_is_probing = False
# The call that has made a graph of a backward under ZeRO-3, until the next backward has ended.
_second_order: str | None = None
# Leaves that get their gradient also in a backward that asks only for those of others.
witnesses = WeakTensorKeyDictionary()


def is_probing() -> bool:
    return _is_probing


@contextlib.contextmanager
def around_autograd(
    roots: Iterable[Any], inputs: Iterable[Any], *, accumulates: bool, creates_graph: Any
) -> Iterator[None]:
    global _is_probing, _second_order
    for weight in () if accumulates else inputs:
        if not getattr(weight, "ds_persist", True):
            raise Refusal(
                f"{in_script('torch.autograd.grad')} asks for the gradient of {name_of(weight)}, "
                "which ZeRO-3 has sharded. Call backward and read weight.grad, or pass --set "
                "deepspeed.zero_optimization.stage=2."
            )
    outer, _is_probing = _is_probing, not accumulates
    try:
        with _serving_the_witnesses(roots if inputs and witnesses else ()):
            yield
    except RuntimeError as error:
        if _second_order is None or isinstance(error, torch.OutOfMemoryError):
            raise
        raise Refusal(
            f"{_second_order} makes a graph that ZeRO-3 gathers no weights for, and its backward "
            f"has failed ({error}). Pass --set deepspeed.zero_optimization.stage=2."
        ) from error
    finally:
        _is_probing = outer
        if creates_graph or accumulates:
            _second_order = in_script("create_graph=True") if creates_graph else None


@contextlib.contextmanager
def _serving_the_witnesses(roots: Iterable[Any]) -> Iterator[None]:
    """A node that runs makes all its gradients, and autograd drops those that nobody asks for."""

    def accumulate(leaf: torch.Tensor, place: int, made: Any, _: Any) -> None:
        if (new := made[place]) is not None:
            leaf.grad = new.detach() + (0 if leaf.grad is None else leaf.grad)

    with contextlib.ExitStack() as hooks:
        for node in nodes_below(_nodes_of(roots)):
            for place, (earlier, _) in enumerate(node.next_functions):
                if (leaf := getattr(earlier, "variable", None)) is not None and leaf in witnesses:
                    hook = functools.partial(accumulate, leaf, place)
                    hooks.enter_context(node.register_hook(hook))
        yield


def leaves_below(roots: Iterable[Any]) -> list[torch.Tensor]:
    return [node.variable for node in nodes_below(_nodes_of(roots)) if hasattr(node, "variable")]


def _nodes_of(roots: Iterable[Any]) -> list[Any]:
    return [root.grad_fn if torch.is_tensor(root) else root.node for root in roots]


def nodes_below(roots: list[Any]) -> set[Any]:
    nodes: set[Any] = set()
    while roots:
        if (node := roots.pop()) is not None and node not in nodes:
            nodes.add(node)
            roots += [earlier for earlier, _ in node.next_functions]
    return nodes


@wraps("deepspeed.runtime.utils", "OutputBackwardHookManager._make_backward_hook")
def only_in_a_backward(original: Any, *args: Any) -> Any:
    hook = original(*args)
    return lambda gradient: None if _is_probing else hook(gradient)
