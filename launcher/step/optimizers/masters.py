"""While an optimizer's own code runs, the script's parameters stand for ZeRO's fp32 copies.

They stay the same objects, since an optimizer may know its weights by identity.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from ...runtime.zero import full_shape
from ...tensors import views
from ...tensors.sharded import Sharded, cannot, own_part
from ...tensors.storage import Pool, Shard

MASTER = "_mylaunch_master"
GradientOf = Callable[[Any], torch.Tensor | None]
# It is told of each gradient that the optimizer has used: how to get what is left of it, if any.
Left = Callable[[Any, Callable[[], torch.Tensor] | None], None]


class Master:
    """One weight's fp32 copy and gradient."""

    def __init__(self, weight: Any, pool: Pool) -> None:
        self._pool, self._weight, self.cuts = pool, weight, pool.cuts_of(weight)
        self._shard = Shard(pool.layout.master(weight), self.cuts)
        self.value: Any = Sharded(self._shard, full_shape(weight))
        self._gradient_of: GradientOf | None = None
        self._gradient: Any = None

    def begin(self, gradient_of: GradientOf | None) -> None:
        self._shard.local, self._gradient_of = self._pool.layout.master(self._weight), gradient_of

    @property
    def gradient(self) -> Any:
        if self._gradient_of and (piece := self._gradient_of(self._weight)) is not None:
            local = piece.to(self._shard.local, copy=True)
            self.gradient = Sharded(Shard(local, self.cuts), self.value.shape)
        return self._gradient

    @gradient.setter
    def gradient(self, value: Any) -> None:
        self._gradient, self._gradient_of = value, None

    def _own_gradient(self) -> torch.Tensor:
        return own_part(self._gradient, self.cuts)

    def end(self, left: Left | None) -> None:
        """After `weight.data = new`, earlier views keep the old values, and `new` is the weight."""
        if left and self._gradient_of is None:
            left(self._weight, self._own_gradient if self._gradient is not None else None)
        self.gradient, new, memory = None, self.value, self._shard.local
        if getattr(new, "shard", None) is self._shard and new.is_flat:
            return
        part = own_part(new, self.cuts).clone()
        if stays := getattr(new, "is_flat", False) and new.shard.cuts.bounds == self.cuts.bounds:
            self._shard.set_apart()
            self._shard, new.shard.local = new.shard, memory
        memory.copy_(part)
        self.value, kept = Sharded(self._shard, new.shape), weakref.ref(new)
        del new
        if not stays and kept() is not None:
            raise cannot("keeps a whole tensor that shares its memory with a weight")


class StandIn(torch.nn.Parameter):
    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        is_an_attribute = name in ("__get__", "__set__")
        with torch._C.DisableTorchFunctionSubclass():
            if is_an_attribute and function.__self__.__name__ not in views.VIEW_PROPERTIES:
                return function(*args)
            given = args[0] if args else None
            args, kwargs = tree_map_only(StandIn, _value_of, (args, kwargs or {}))
            if name in ("numpy", "tolist", "__reduce_ex__"):
                function = getattr(type(args[0]), name)
            result = function(*args, **kwargs)
        is_in_place = name.endswith("_") and isinstance(given, StandIn) and result is args[0]
        return given if is_in_place else result

    @property
    def data(self) -> torch.Tensor:
        return _value_of(self).detach()

    @data.setter
    def data(self, value: Any) -> None:
        value = _value_of(value) if isinstance(value, StandIn) else value
        if value.shape != self.shape or value.dtype != self.dtype:
            raise cannot("gives another shape or dtype to a weight")
        vars(self)[MASTER].value = value

    @property
    def grad(self) -> Any:
        return vars(self)[MASTER].gradient

    @grad.setter
    def grad(self, value: Any) -> None:
        vars(self)[MASTER].gradient = value

    def __deepcopy__(self, memo: Any) -> Any:
        return memo.setdefault(id(self), self.clone())


def _value_of(weight: Any) -> torch.Tensor:
    return vars(weight)[MASTER].value


class Masters:
    def __init__(self, weights: list[Any], pool: Pool) -> None:
        self._masters = {weight: Master(weight, pool) for weight in weights}
        flat = pool.layout.flats[0]
        # It gives a parameter its shape and dtype. A kernel that asks for its memory gets an error.
        self._blank = torch.full((), torch.nan, dtype=flat.dtype, device=flat.device)
        torch._C._set_throw_on_mutable_data_ptr(self._blank)

    @contextlib.contextmanager
    def as_the_weights(
        self, gradient_of: GradientOf | None = None, left: Left | None = None
    ) -> Iterator[None]:
        """Only while the parameters are plain ones, as in a step."""
        before = {weight: (type(weight), weight.data) for weight in self._masters}
        for weight, master in self._masters.items():
            master.begin(gradient_of)
            weight.data = self._blank.expand(master.value.shape)
            vars(weight)[MASTER], weight.__class__ = master, StandIn
        try:
            yield
        finally:
            for weight, (kind, data) in before.items():
                weight.__class__ = kind
                weight.data = data
                del vars(weight)[MASTER]
        for master in self._masters.values():
            master.end(left)

    def version(self) -> list[tuple[int, int]]:
        return [(id(master.value), master.value._version) for master in self._masters.values()]
