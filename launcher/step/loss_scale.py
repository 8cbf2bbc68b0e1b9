"""fp16 without ZeRO: scale the loss, and show the script its gradients without that scale.

DeepSpeed's step divides by a scale that its backward has not applied at stage 0:
https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/runtime/engine.py
"""

from typing import Any

import torch

from ..runtime.zero import has_fp32_copy


class LossScale:
    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        # The weights whose gradients are shown in float32, and the scale that those had.
        self._shown: list[Any] = []
        self._scale = 1.0
        self._overflow: Any = 0

    @classmethod
    def of(cls, engine: Any) -> "LossScale | None":
        is_needed = engine.fp16_enabled() and not engine.zero_optimization()
        return cls(engine.optimizer) if is_needed and has_fp32_copy(engine) else None

    def scaled(self, loss: torch.Tensor) -> torch.Tensor:
        """The value stays, since the engine logs and returns it."""
        optimizer = self._optimizer
        is_external = optimizer.custom_loss_scaler
        scale = (
            optimizer.external_loss_scale if is_external else optimizer.loss_scale_config.cur_scale
        )
        self._scale = float(scale)
        if loss.requires_grad:
            loss = loss.clone()
            loss.register_hook(lambda gradient: (gradient.float() * scale).to(gradient.dtype))
        return loss

    @torch.no_grad()
    def show(self) -> None:
        """After a step's last backward. Unscaled, they would underflow in fp16."""
        weights = (weight for group in self._optimizer.fp16_groups for weight in group)
        self._shown = [weight for weight in weights if weight.grad is not None]
        for weight in self._shown:
            weight.grad.data = weight.grad.float() / self._scale
        # 0, or NaN after an overflow. As with a GradScaler, a later edit does not hide that.
        self._overflow = sum(weight.grad.sum() * 0 for weight in self._shown)

    @torch.no_grad()
    def put_back(self) -> None:
        """Before the step, or a further backward."""
        while self._shown:
            if (weight := self._shown.pop()).grad is not None:
                weight.grad.data = (weight.grad.float() * self._scale + self._overflow).to(
                    weight.dtype
                )
