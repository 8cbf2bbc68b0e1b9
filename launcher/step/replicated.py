"""The gradients that ZeRO leaves whole are as under DDP: averaged, and None where no rank has one.

DeepSpeed never averages those of weights outside its optimizer, and at stage 0 it gives an unused
weight zeros, so that it decays:
https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/runtime/engine.py
"""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from ..runtime import ranks
from ..runtime.zero import full_shape, set_gradient
from ..tensors.gradient_store import Gradients, tell_of_a_sum


class Replicated:
    def __init__(self, engine: Any, gradients: Gradients | None) -> None:
        """There are no `gradients` at stage 0, where DeepSpeed averages all."""
        self._group, self._device = engine.seq_data_parallel_group, engine.device
        self._batches = self._group.size() // engine.sequence_parallel_size
        self._are_averaged = gradients is None
        sharded = gradients.index if gradients else {}
        self.weights = [
            w for w in engine.module.parameters() if w.requires_grad and w not in sharded
        ]
        self._used: list[int] = []
        # The last step's gradients, by the version that they had then.
        self._left: dict[Any, tuple[Any, int]] = {}
        if gradients and engine.fp16_enabled():
            layout = weakref.proxy(gradients.layout)
            for weight in self.weights:
                weight.register_hook(lambda g: None if g is None else g / layout.loss_scale)

    def before_the_reduce(self) -> None:
        self._used = [int(weight.grad is not None) for weight in self.weights]

    @torch.no_grad()
    def complete(self) -> None:
        """A collective. Averaging again leaves an earlier average in the sum as it is."""
        used = ranks.vote(self._used, "MAX", device=self._device, group=self._group)
        for weight, is_used in zip(self.weights, used, strict=True):
            if not is_used:
                weight.grad = None
            elif not (self._are_averaged and weight.requires_grad):  # or it is frozen by now
                if weight.grad is None:
                    set_gradient(weight, weight.new_zeros(full_shape(weight)))
                torch.distributed.all_reduce(weight.grad, group=self._group)
                weight.grad.div_(self._batches)

    def before_backward(self) -> None:
        left, self._left = self._left, {}
        for weight, (kept, version) in left.items():
            if (
                weight.grad is not None
                and weight.grad is kept()
                and weight.grad._version == version
            ):
                tell_of_a_sum()

    @contextlib.contextmanager
    def outlasting_the_step(self) -> Iterator[None]:
        """At stage 0 DeepSpeed drops them. As at the other stages, that is left to the script."""
        kept = {w: w.grad for w in self.weights if self._are_averaged and w.grad is not None}
        yield
        for weight, gradient in kept.items():
            weight.grad = gradient
        self._left = {w: (weakref.ref(kept[w]), kept[w]._version) for w in kept}
