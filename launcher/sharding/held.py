"""Gradients that a rank adds up by itself, so that they are reduced once a step.

DeepSpeed's `coalesce_grad_reduction` does so for all weights or none, and leaves the sums in
`weight.grad`, where a script's `zero_grad` would drop them.
"""

from typing import Any

import torch

from ..runtime.zero import outside_inference_mode, set_gradient


class HeldGradients:
    def __init__(self) -> None:
        self.sums: dict[Any, torch.Tensor] = {}
        # Whether the script has asked DeepSpeed for gradients before the step's last backward.
        self.are_read_early = False

    def hold(self, optimizer: Any, weight: Any) -> bool:
        """Add the earlier sum to a new gradient. True if the new sum is held in its turn."""
        if (earlier := self.sums.pop(weight, None)) is not None:
            weight.grad.data.add_(earlier)
        script_adds_up = optimizer._coalesce_grad_reduction
        if optimizer.is_gradient_accumulation_boundary() or script_adds_up or self.are_read_early:
            return False
        self.sums[weight], weight.grad = weight.grad.detach(), None
        return True

    def put_in_buckets(self, optimizer: Any, weights: list[Any]) -> None:
        for weight in sorted(weights, key=lambda weight: weight.ds_id):
            set_gradient(weight, self.sums.pop(weight))
            optimizer.reduce_independent_p_g_buckets_and_remove_grads(weight)

    @outside_inference_mode()
    def reduce(self, optimizer: Any, weights: list[Any]) -> None:
        """A collective, if there are any."""
        if weights:
            self.put_in_buckets(optimizer, weights)
            optimizer.independent_gradient_partition_epilogue()
