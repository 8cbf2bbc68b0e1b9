"""Have each rank reduce all weights of a module in one order, whichever of them it has used.

A barrier is an autograd node that is made before the module runs, so its backward runs last. Each
weight's gradient waits for it, and it adds nothing to them. A weight that got no gradient gets
zeros. One more node then calls ZeRO's hooks for them, in a fixed order.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ..runtime.zero import OPTIMIZER
from .probing import is_probing
from .weight import RECORD, Turns, WeightRecord, record_of


def prepare(turns: Turns, weights: Iterable[Any]) -> list[Any]:
    """Those of `weights` that ZeRO reduces, ready for barriers. Call once the engine is built."""
    reduced = [weight for weight in weights if weight._post_accumulate_grad_hooks]
    for weight in reduced:
        record = vars(weight)[RECORD]
        if record.order is None:
            record.order = next(turns.places)
            weight.register_hook(functools.partial(_fill_if_unused, weight, record))
    return reduced


def _fill_if_unused(weight: Any, record: WeightRecord, gradient: torch.Tensor | None) -> None:
    if torch.compiler.is_compiling() or is_probing() or vars(weight).get(RECORD) is not record:
        return  # or the hook is an earlier engine's
    backward, record.got_zeros = torch._C._current_graph_task_id(), False
    if gradient is not None:
        record.last_backward = backward
        _reduce_earlier_gradient(weight)
        return
    # A reentrant checkpoint runs a backward of its own inside this one, with a higher number.
    if record.last_backward < backward:
        _reduce_earlier_gradient(weight)
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight)
        had_one = record.got_gradient
        for hook in list(weight._post_accumulate_grad_hooks.values()):
            hook(weight)
        record.got_gradient = had_one
    record.got_zeros = True  # torch may go on to call those hooks itself


def _reduce_earlier_gradient(weight: Any) -> None:
    """Under reentrant checkpoints, a block that ran twice gets a second gradient in one backward.

    The first may still lie in ZeRO-3's bucket, which on a GPU belongs to another stream.
    """
    optimizer: Any = vars(weight).get("_z3_optimizer") if weight.grad is not None else None
    for dtype, bucket in optimizer.ipg_buckets.items() if optimizer else ():
        if any(weight is waiting for waiting in bucket.params):
            getattr(optimizer, f"_{OPTIMIZER}__reduce_and_partition_ipg_grads")(dtype)


def call_in_turn(hook: Callable[[Any], None], weight: Any) -> None:
    """`hook` is ZeRO's, which puts the weight's gradient in a bucket."""
    record = record_of(weight)
    if record and not record.got_zeros:
        record.got_gradient = True
    if record is None or record.order is None:
        hook(weight)
    elif not record.got_zeros:
        if (waiting := record.turns.waiting) is None:
            hook(weight)
        else:
            waiting.append((weight, hook))


def add(turns: Turns, weights: list[Any], inputs: list[torch.Tensor]) -> torch.Tensor | None:
    """The inputs are tied in too, so that the backward reaches an input that was not used."""
    weights = [weight for weight in weights if weight.requires_grad]
    if not inputs or torch._C._are_functorch_transforms_active():
        return None
    for weight in weights:
        if len(weight._backward_hooks or ()) > 1:
            _spare_other_hooks(weight._backward_hooks)
    last = _Reduce.apply(turns, *inputs)
    return _Barrier.apply(turns, last, *weights)


def _spare_other_hooks(hooks: dict[int, Any]) -> None:
    """Behind a barrier an unused weight's hooks are called with None. In plain torch none is."""
    for key, hook in hooks.items():
        if getattr(hook, "func", None) not in (_fill_if_unused, _unless_unused):
            hooks[key] = functools.partial(_unless_unused, hook)


def _unless_unused(hook: Callable[[torch.Tensor], Any], gradient: torch.Tensor | None) -> Any:
    return None if gradient is None else hook(gradient)


def join(output: torch.Tensor, barrier: torch.Tensor) -> torch.Tensor:
    return _Join.apply(output, barrier)


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: torch.Tensor, barrier: torch.Tensor) -> torch.Tensor:
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return gradient, gradient.new_empty(())


class _Barrier(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, turns: Turns, last: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
        ctx.turns, ctx.like = turns, [(weight.shape, weight.dtype) for weight in weights]
        # With one saved tensor, a checkpointed block is recomputed on every rank, whatever it did.
        ctx.save_for_backward(last)
        return last.new_empty(())

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        [last] = ctx.saved_tensors
        if not (torch.compiler.is_compiling() or is_probing()):
            ctx.turns.waiting = []
        return None, gradient, *_no_gradients(ctx.like, last)


class _Reduce(torch.autograd.Function):
    """Autograd runs the weights' own nodes before it, but those in no fixed order."""

    @staticmethod
    def forward(ctx: Any, turns: Turns, *inputs: torch.Tensor) -> torch.Tensor:
        ctx.turns, ctx.like = turns, [(tensor.shape, tensor.dtype) for tensor in inputs]
        return inputs[0].new_empty(())

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        if not torch.compiler.is_compiling():
            waiting, ctx.turns.waiting = ctx.turns.waiting or [], None
            for weight, hook in sorted(waiting, key=lambda pair: -vars(pair[0])[RECORD].order):
                hook(weight)
        return None, *_no_gradients(ctx.like, gradient)


def _no_gradients(like: list[Any], on_the_device: torch.Tensor) -> list[Any]:
    """Compiled autograd takes no None where it expects a gradient."""
    if torch.compiler.is_compiling() or torch._dynamo.compiled_autograd.in_compiled_autograd_region:
        return [on_the_device.new_zeros(shape, dtype=dtype) for shape, dtype in like]
    return [None] * len(like)
