"""The script's own clipping, on the shards, and the limit that holds where it has none.

accelerate ignores the script's limit, and torch's functions find no gradients to clip:
https://github.com/huggingface/accelerate/blob/v1.16.0/src/accelerate/accelerator.py
https://github.com/pytorch/pytorch/blob/v2.13.0/torch/nn/utils/clip_grad.py
"""

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from ..errors import Refusal
from ..runs import recorder
from ..runtime import ranks
from ..runtime.callers import in_script
from ..runtime.seams import changed, wraps
from ..runtime.zero import NotPickled
from ..tensors import gradient_access
from ..tensors.gradient_store import Gradients, Phase, between_micro_batches

KEY = "deepspeed.gradient_clipping"
# On each weight that it holds for.
CLIPPING = "_mylaunch_clipping"
CLIP_GRAD = "torch.nn.utils.clip_grad"
# What torch and DeepSpeed add to a norm before they divide by it.
EPSILON = 1e-6


class Clipping(NotPickled):
    def __init__(
        self, limit: float, gradients: Gradients | None, *, is_default: bool, is_forced: bool
    ) -> None:
        """`limit` is the engine's `gradient_clipping`. There are no `gradients` at stage 0."""
        self.limit, self.gradients, self.is_default = limit, gradients, is_default
        self._is_forced = is_forced
        # Why only DeepSpeed can clip in this job, if so.
        self.is_deepspeeds: str | None = None
        self._is_the_scripts = self._has_told = False
        # The 2-norm of all gradients that the script last got, and the limit that it then used.
        self.total: torch.Tensor | None = None
        self._limit_of_total: float | None = None

    def hold_for(self, weights: Iterable[Any]) -> None:
        for weight in weights:
            vars(weight)[CLIPPING] = self
        if self.gradients:
            self.gradients.on_clamp = functools.partial(self.allows, None)

    def allows(self, limit: float | None) -> bool:
        """Whether the script's clipping runs. `limit` is None unless it is on the 2-norm."""
        is_typed = self.limit > 0 and not self.is_default
        if is_typed and not self._is_the_scripts and limit not in (None, self.limit):
            clip = f"{in_script('The script')} clips at {limit}"
            if not self._is_forced:
                raise Refusal(
                    f"{clip}, and {KEY} is {self.limit}. For the script's limit, pass --set "
                    f"{KEY}=auto. For the config's, --set {KEY}={self.limit}."
                )
            ranks.tell(f"{clip}, and --set {KEY}={self.limit} overrides that.")
            return False
        if not self._is_the_scripts and (limit is not None or not is_typed):
            self._is_the_scripts = True
            recorder.record.deepspeed["gradient_clipping"] = limit or "the script's"
            if not self.limit and not self.is_default:
                ranks.tell(f"{KEY} is 0, so only the script's own clipping runs.")
        return True

    def require_deepspeeds_own(self, limit: float | None) -> None:
        """Where the script's clip can do nothing. `limit` is None unless it is on the 2-norm."""
        clip = f"{in_script('The script')} clips, but {self.is_deepspeeds} only DeepSpeed can"
        if limit is None:
            raise Refusal(f"{clip}, and only by the 2-norm. Clip by that, or use plain ZeRO.")
        if limit != self.limit and not (self._is_forced and self.limit):
            raise Refusal(f"{clip}. Pass --set {KEY}={limit}, or put that key in the config.")

    def clip(self, weights: list[Any], limit: float, norm: torch.Tensor) -> None:
        store = self.gradients
        assert store
        if store.phase is not Phase.COMPLETE:
            raise store.without_values()
        if not self.allows(limit):
            return None
        factor = (limit / (norm.to(store.device, torch.float32) + EPSILON)).clamp(max=1)
        if store.are_all(weights):
            is_as_deepspeeds = norm is self.total and store.factor is None and limit > 0
            self._limit_of_total = limit if is_as_deepspeeds else None
            return store.scale_all(factor)
        for weight in weights:
            weight.grad.mul_(factor)
        return None

    def clip_to_the_configured_limit(self) -> None:
        """For a step of our own. On all ranks."""
        if self.gradients and self.limit and not self._is_the_scripts:
            self._tell_if_the_default_bites()
            norm = self.gradients.total_norm()
            self.gradients.scale_all((self.limit / (norm + EPSILON)).clamp(max=1))

    @contextlib.contextmanager
    def by_deepspeed(self, engine: Any) -> Iterator[None]:
        """Round DeepSpeed's step, which can clip in the same pass that takes out the loss scale."""
        store, limit = self.gradients, 0.0 if self._is_the_scripts else self.limit
        if store and store.factor is not None:
            if self._limit_of_total and not limit and store.is_as_when_scaled():
                limit = self._limit_of_total
            else:
                store.apply_factor()
        if store and not self._is_the_scripts:
            self._tell_if_the_default_bites()
        if limit and (scaler := getattr(engine.optimizer, "torch_autocast_gradscaler", None)):
            limit *= scaler.get_scale()  # ZeRO clips before it takes that scale out
        with contextlib.ExitStack() as changes:
            if limit != self.limit:
                changes.enter_context(changed(engine._config, "gradient_clipping", limit))
                if hasattr(engine.optimizer, "clip_grad"):
                    changes.enter_context(changed(engine.optimizer, "clip_grad", limit))
            yield

    def _tell_if_the_default_bites(self) -> None:
        if self.gradients and self.is_default and self.limit and not self._has_told:
            norm = float(self.gradients.total_norm())
            if self.limit < norm < math.inf:
                self._has_told = True
                ranks.tell(
                    f"A gradient norm of {norm:.3g} is clipped to {self.limit}, DeepSpeed's "
                    f"default. To train without clipping, pass --set {KEY}=0."
                )


def _clipping_of(weight: Any) -> Clipping | None:
    return vars(weight).get(CLIPPING) or None


def _listed(tensors: Any) -> list[Any]:
    return [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)


@wraps(CLIP_GRAD, "_get_total_norm", "tensors", "norm_type")
@torch._disable_dynamo
def total_norm(original: Any, tensors: Any, norm_type: float = 2, *args: Any, **kwargs: Any) -> Any:
    """The vector of the gradients' norms has the same norm as they have together."""
    others, of_store = [], defaultdict(list)
    for each in _listed(tensors):
        if isinstance(each, gradient_access.Gradient) and each.window == each.store.window:
            of_store[each.store].append(each)
        else:
            others.append(each)
    order = float(norm_type)
    parts: list[Any] = []
    for store, gradients in of_store.items():
        norms = store.norms([g.weight for g in gradients], order) if order > 0 else None
        parts += gradients if norms is None else [norms]
    total = original(parts + others, norm_type, *args, **kwargs)
    if order == 2 and len(of_store) == 1 and not others:
        [(store, gradients)] = of_store.items()
        is_of_all = store.are_all([gradient.weight for gradient in gradients])
        if is_of_all and (clipping := _clipping_of(gradients[0].weight)):
            clipping.total = total
    return total


@wraps(CLIP_GRAD, "_clip_grads_with_norm_", "parameters", "max_norm", "total_norm")
@torch._disable_dynamo
def clip_by_norm(
    original: Any, parameters: Any, max_norm: float, total_norm: Any, *args: Any, **kwargs: Any
) -> None:
    of_engine = defaultdict(list)
    for weight in _listed(parameters):
        of_engine[_clipping_of(weight)].append(weight)
    limit = float(max_norm)
    for clipping, weights in of_engine.items():
        if clipping is None or limit == math.inf:
            plain = [
                weight
                for weight in weights
                if not isinstance(weight.grad, gradient_access.Gradient)
            ]
            original(plain, max_norm, total_norm, *args, **kwargs)
        elif clipping.is_deepspeeds:
            clipping.require_deepspeeds_own(limit)
        elif clipping.gradients is None:
            if clipping.allows(limit):
                original(weights, max_norm, total_norm, *args, **kwargs)
        elif clipping.gradients.phase is Phase.ACCUMULATING:
            raise between_micro_batches("clip_grad_norm_")
        elif with_gradients := [weight for weight in weights if weight.grad is not None]:
            clipping.clip(with_gradients, limit, total_norm)


@wraps("torch.nn.utils", "clip_grad_value_", "parameters")
@torch._disable_dynamo
def clip_by_value(original: Any, parameters: Any, *args: Any, **kwargs: Any) -> None:
    parameters = _listed(parameters)
    for clipping in filter(None, dict.fromkeys(map(_clipping_of, parameters))):
        if clipping.is_deepspeeds:
            clipping.require_deepspeeds_own(None)
        clipping.allows(None)
    original(parameters, *args, **kwargs)
