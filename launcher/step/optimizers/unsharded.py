"""At stage 0 in 16 bits, DeepSpeed puts fp32 copies in place of the weights in the script's groups.

Here they are there only for a step or a load, so a script finds its own weights.
"""

import contextlib
from collections.abc import Iterator
from typing import Any


class Fp32Copy:
    def __init__(self, wrapper: Any) -> None:
        self._optimizer = wrapper.optimizer
        self._weights, self._copies = wrapper.fp16_groups, wrapper.fp32_groups
        self._put(self._weights)
        # torch casts loaded state to the dtype of its weight.
        self._optimizer.register_load_state_dict_pre_hook(lambda *_: self._put(self._copies))
        self._optimizer.register_load_state_dict_post_hook(lambda _: self._put(self._weights))

    @classmethod
    def of(cls, engine: Any) -> "Fp32Copy | None":
        """DeepSpeed's FusedAdam has one flat copy of each group, and stays as DeepSpeed has it."""
        is_by_weight = type(engine.optimizer).__name__ == "FP16_UnfusedOptimizer"
        return cls(engine.optimizer) if is_by_weight else None

    @contextlib.contextmanager
    def in_the_groups(self) -> Iterator[None]:
        self._put(self._copies)
        try:
            yield
        finally:
            self._put(self._weights)

    def _put(self, tensors: list[list[Any]]) -> None:
        state = self._optimizer.state
        for group, others in zip(self._optimizer.param_groups, tensors, strict=False):
            for own, other in zip(group["params"], others, strict=True):
                if own in state:
                    state[other] = state.pop(own)
            group["params"] = others
