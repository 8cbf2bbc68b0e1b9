"""Make a ZeRO-3 parameter act as the whole weight, for code that knows nothing of shards.

Each operation gathers the weights that it uses, and no others. If it changes one in place, also
through `.data` or a view, the result is written back. `guard` says when parameters have this class.
"""

import itertools
import sys
import threading
import weakref
from typing import Any

import torch

from ..errors import Refusal
from ..runtime.callers import KNOW_OF_SHARDS, in_script
from ..runtime.zero import PARTITION, is_gathered, name_of, open_init
from ..sharding.weight import record_of
from . import quorum, shard_writes, untracked_writes, views
from .views import Copy, StandsForWhole, View

# Set on a weight inside GatheredParameters(modifier_rank=...), where DeepSpeed sees to the writes.
MODIFIABLE = "_mylaunch_modifiable"
# After `weight.data = other.data` both have the same number under this name.
MEMORY, _memories = "_mylaunch_memory", itertools.count()
# Set once `model.to(dtype)` has cast the placeholder to a dtype that would round the shards.
NARROWED = "_mylaunch_narrowed"
# The modules that only pass on a call.
_BETWEEN = (
    __name__,
    views.__name__,
    f"{__package__}.gradient_access",
    f"{__package__}.guard",
    "copy",
)


class WeightCopy(Copy):
    def __init__(self, weight: Any, whole: Any = None, *, is_snapshot: bool = False) -> None:
        super().__init__(weight, whole)
        self.is_snapshot = is_snapshot
        self._stamp = None if whole is None else shard_writes.stamp(weight)
        # After `weight.data = other`, earlier views keep the old values and no longer write to it.
        self.is_unbound = False
        _copies.add(self)

    @classmethod
    def read(cls, weight: Any) -> "WeightCopy":
        return cls(weight, quorum.read(weight))

    @property
    def is_current(self) -> bool:
        return not self.is_unbound and self._stamp == shard_writes.stamp(self.weight)

    def renewed(self) -> "WeightCopy":
        if not (self.is_unbound or self.is_snapshot):
            return self.read(self.weight)
        # A thread that writes a state dict meanwhile must not get into the ranks' collectives.
        if not self.is_unbound and threading.current_thread() is threading.main_thread():
            with torch.no_grad(), torch.inference_mode(self.whole.is_inference()):
                self.whole.copy_(quorum.read(self.weight))
            self._stamp = shard_writes.stamp(self.weight)
        return self

    def write_back(self) -> None:
        quorum.write(self.weight, self.whole)
        self._stamp = shard_writes.stamp(self.weight)


_copies: "weakref.WeakSet[WeightCopy]" = weakref.WeakSet()


class Weight(StandsForWhole, torch.nn.Parameter):
    data = torch.Tensor.data

    @classmethod
    def _run(cls, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, access = views.name_of_call(function)
        weight: Any = args[0] if name in ("data", "detach") else None
        if not (isinstance(weight, Weight) and weight._acts_as_whole()):
            if access == "__set__" and isinstance(weight, Weight) and _rounds(args[1], weight):
                setattr(weight, NARROWED, True)
            return views.run(function, args, kwargs)
        if access == "__set__":
            return _assign(weight, args[1])
        source = WeightCopy.read(weight) if is_gathered(weight) else WeightCopy(weight)
        return views.view(function(weight), source)

    def _open(self) -> tuple[torch.Tensor, Copy]:
        source = WeightCopy.read(self)
        if is_gathered(self):
            return self, source
        if self.requires_grad and torch.is_grad_enabled():
            # Not the weight itself: autograd would note its empty shape, and expect that later.
            return _NoGradient.apply(self.new_empty(0).requires_grad_(), source), source
        return source.whole, source

    def _acts_as_whole(self) -> bool:
        return not (MODIFIABLE in vars(self) or _caller_knows_of_shards())

    def _weight_if_empty(self) -> Any:
        return self

    def __deepcopy__(self, memo: Any) -> Any:
        twin = torch.nn.Parameter(self.data.clone(), self.requires_grad)
        if init := open_init():  # it sees no constructor, and a load would fill only rank 0's
            init._convert_to_zero_parameters([twin])
        return memo.setdefault(id(self), twin)


def snapshot(weight: Any, whole: torch.Tensor) -> View:
    """An entry of a state dict. As in plain torch, it follows the weight and writes to it."""
    return views.view(whole, WeightCopy(weight, whole, is_snapshot=True))


def _rounds(placeholder: Any, weight: Any) -> bool:
    own, new = weight.ds_tensor.dtype, placeholder.dtype
    is_trained = weight.requires_grad and record_of(weight) and own.is_floating_point
    return bool(is_trained) and torch.promote_types(own, new) != new


def _assign(weight: Any, value: Any) -> None:
    """`weight.data = value`, which is also how `weight.data += value` ends."""
    bound = [c for c in _copies if c.weight is weight and not c.is_unbound]
    is_a_view = isinstance(value, View)
    if is_a_view and value.source in bound and not value.steps:
        return
    vars(weight).pop(MEMORY, None)
    if is_a_view and isinstance(value.source, WeightCopy) and not value.source.is_unbound:
        vars(weight)[MEMORY] = vars(value.source.weight).setdefault(MEMORY, next(_memories))
    value = views.plain(value)
    if value.shape != weight.ds_shape:
        raise Refusal(
            f"{in_script('An assignment')} gives {name_of(weight)} the shape {tuple(value.shape)}, "
            f"but ZeRO-3 has sharded it as {tuple(weight.ds_shape)}. Build a new layer instead."
        )
    old = quorum.read(weight).clone() if any(not c.is_snapshot for c in bound) else None
    for source in bound:
        if not source.is_snapshot:
            source.whole = old
        elif not source.is_current:
            source.renewed()
        source.is_unbound = True
    if value.dtype != weight.dtype and record_of(weight) is None:  # as PEFT does for QLoRA's norms
        for tensor in weight, weight.ds_tensor:
            tensor.data = tensor.data.to(value.dtype)
    quorum.write(weight, value.detach().clone())
    if not is_a_view:
        untracked_writes.watch("An assignment", weight, value, is_counted=True)


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, start: torch.Tensor, source: WeightCopy) -> torch.Tensor:
        place, weight = in_script("The loss uses a value"), source.weight

        def refusal(_: Any) -> Any:
            raise Refusal(
                f"{place} that comes from {name_of(weight)} outside a call of its module, where "
                "ZeRO-3 cannot give it a gradient. Compute it in the forward of the module that "
                "holds the weight, or use the optimizer's weight_decay for a penalty."
            )

        ctx.refusal = refusal
        return source.whole.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        ctx.refusal(gradient)


def _caller_knows_of_shards() -> bool:
    frame: Any = sys._getframe(1)
    while frame:
        module = frame.f_globals.get("__name__") or ""
        # `_fn` only turns dynamo off, as round a part of an optimizer's step.
        if module.startswith("torch._dynamo") and frame.f_code.co_name != "_fn":
            return True
        if module.partition(".")[0] == "torch":
            if frame.f_code.co_name == "_apply":  # Module.to moves the placeholder alone
                return True
        elif module == PARTITION and frame.f_code.co_name == "wrapper":
            pass  # zero.Init's, round a constructor that may be torch's, as in `weight_norm`
        elif module not in _BETWEEN and frame.f_code.co_name != "__deepcopy__":
            return module.startswith(KNOW_OF_SHARDS)
        frame = frame.f_back
    return True
