"""Make `weight.grad` act as the whole gradient, for code that knows nothing of shards.

Under ZeRO it is None, so a script's norms, masks and clipping silently do nothing:
https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/utils/tensor_fragment.py

Norms and element-wise changes work on the shards. Any other operation gathers the gradients that it
uses, and a change to such a copy, also through a view, is written back.
"""

import functools
import sys
from typing import Any

import torch
from torch.utils._pytree import tree_map

from ..errors import Refusal
from ..runtime.callers import KNOW_OF_SHARDS, in_script
from ..runtime.seams import never_compiled, replaces
from ..runtime.zero import full_shape, name_of
from . import guard, untracked_writes, views
from .gradient_store import STORE, Gradients, Phase, dtype_of
from .sharded import is_elementwise
from .views import Copy, StandsForWhole

NEED_ONLY_ITS_FORM = {
    f"{kind}_like" for kind in ("zeros", "ones", "empty", "full", "rand", "randn")
}
GIVE_ITSELF, GIVE_AN_ALIAS = {"detach_", "contiguous"}, {"data", "detach"}
OPERATORS = {"__iadd__": "add_", "__isub__": "sub_", "__imul__": "mul_", "__idiv__": "div_"}
OPERATORS |= {"__itruediv__": "div_"}
# The window of a gradient that an assignment has replaced.
GONE = -1
NORMS = {"norm": "p", "linalg_vector_norm": "ord", "linalg_norm": "ord"}


class GradientCopy(Copy):
    def __init__(self, gradient: "Gradient") -> None:
        if not gradient.has_values:
            raise gradient.store.without_values()
        super().__init__(gradient.weight, gradient.store.whole(gradient.weight))
        self._gradient = gradient

    @property
    def is_current(self) -> bool:
        store = self._gradient.store
        return self._gradient.has_values and store.held_whole(self.weight) is self.whole

    def write_back(self) -> None:
        self._gradient.store.assign(self.weight, self.whole)


class Gradient(StandsForWhole):
    """It has the whole gradient's shape, and no memory."""

    store: Gradients
    weight: Any
    window: int
    # Its `data`, which in plain torch keeps the old values when that is assigned.
    alias: "Gradient | None" = None

    @classmethod
    def _run(cls, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if torch._guards.CompileContext.try_get():  # a graph would read the empty placeholder
            raise torch._dynamo.exc.SkipFrame("it uses a sharded gradient")
        return _run(function, args, kwargs)

    def _open(self) -> tuple[torch.Tensor, Copy]:
        source = GradientCopy(self)
        return source.whole, source

    def _weight_if_empty(self) -> Any:
        return self.weight

    @property
    def has_values(self) -> bool:
        return self.window == self.store.window and self.store.phase is Phase.COMPLETE

    def record_stream(self, stream: Any) -> None:
        """ZeRO-3's `zero_grad` calls it, on a CPU without a stream. There is no memory to keep."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return views.plain(self).__reduce_ex__(protocol)


def store_of(weight: Any) -> Gradients | None:
    """The gradients of the weight's engine, if they are the script's to use now."""
    store = vars(weight).get(STORE) or None
    return store if store and store.are_shown and not guard.are_plain() else None


@replaces("torch.nn.parameter", "Parameter._grad")
@replaces("torch.nn.parameter", "Parameter.grad")
def whole_gradient(original: Any) -> property:
    @never_compiled
    def get(weight: Any) -> Any:
        if (store := store_of(weight)) is None or _is_zeros_own(store, sys._getframe(1)):
            return original.__get__(weight)
        # torch.compile describes each weight's gradient, and `Module.to` moves it, used or not.
        caller = sys._getframe(1).f_code.co_name
        is_idle = caller == "safe_grad" or (
            caller == "_apply" and store.phase is not Phase.COMPLETE
        )
        return _gradient(store, weight) if not is_idle and store.has(weight) else None

    @never_compiled
    def assign(weight: Any, value: Any) -> None:
        if (store := store_of(weight)) is None or _is_zeros_own(store, sys._getframe(1)):
            original.__set__(weight, value)
        elif value is None:
            store.drop(weight)
        elif _assign(gradient := _gradient(store, weight), value):
            gradient.window = GONE
            del store.tensors[weight]

    return property(get, assign, lambda weight: assign(weight, None))


@never_compiled
def _is_zeros_own(store: Gradients, caller: Any) -> bool:
    """Between two micro-batches, DeepSpeed and the budget may still move gradients about."""
    is_ours = caller.f_globals.get("__name__", "").startswith(KNOW_OF_SHARDS)
    return store.phase is Phase.ACCUMULATING and is_ours and caller.f_code.co_name != "zero_grad"


def _gradient(store: Gradients, weight: Any) -> Any:
    if weight not in store.tensors:
        store.tensors[weight] = _new(store, weight, store.window)
    return store.tensors[weight]


def _new(store: Gradients, weight: Any, window: int) -> Any:
    gradient = _shaped(full_shape(weight), dtype_of(weight), store.device).as_subclass(Gradient)
    gradient.store, gradient.weight, gradient.window = store, weight, window
    return gradient


@functools.cache
def _shaped(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Any:
    with torch.inference_mode(False):
        return torch.zeros((), dtype=dtype, device=device).expand(shape)


def _assign(gradient: Gradient, value: torch.Tensor) -> bool:
    """Whether it now has other memory. The old values are not kept, so their use stops."""
    store, weight = gradient.store, gradient.weight
    is_its_own = value is gradient or value is gradient.alias
    if is_its_own and store.has(weight):
        return False
    if not gradient.has_values:
        raise store.without_values()
    if isinstance(value, Gradient) and not is_its_own and value.has_values:
        raise Refusal(
            f"{in_script('An assignment')} makes {name_of(weight)} share the gradient of "
            f"{name_of(value.weight)}, which ZeRO cannot do. Assign a clone()."
        )
    if (value := views.plain(value)).shape != gradient.shape:
        raise RuntimeError(
            f"A gradient of shape {tuple(gradient.shape)} is given {tuple(value.shape)}"
        )
    store.assign(weight, value)
    if not is_its_own:
        untracked_writes.watch("An assignment", weight, value, is_counted=True)
        if gradient.alias is not None:
            gradient.alias.window, gradient.alias = GONE, None
    return not is_its_own


def _run(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name, access = views.name_of_call(function)
    name, first = OPERATORS.get(name, name), args[0] if args else None
    if name in NEED_ONLY_ITS_FORM:
        return function(*args, **kwargs)
    if name.startswith("_foreach_"):
        name = name.removeprefix("_foreach_")
        # No method of a tensor takes the same arguments as `_foreach_addcmul_` or `_maximum_`.
        has_a_method = hasattr(torch.Tensor, name) and not name.startswith("addc")
        if name == "norm" or (has_a_method and _is_elementwise_in_place(name)):
            single = torch.linalg.vector_norm if name == "norm" else getattr(torch.Tensor, name)
            rows = (
                [a[n] if type(a) in (list, tuple) else a for a in args] for n in range(len(args[0]))
            )
            return tuple(_run(single, row, kwargs) for row in rows)
    elif isinstance(first, Gradient):
        is_an_alias = first is not first.store.tensors.get(first.weight)
        if access == "__set__" and name == "data":
            if is_an_alias and args[1] is not first:
                first.window = GONE
            else:
                _assign(first, args[1])
            return None
        if name in GIVE_AN_ALIAS and not is_an_alias:
            if first.alias is None:
                first.alias = _new(first.store, first.weight, first.window)
            return first.alias
        if name in GIVE_ITSELF | GIVE_AN_ALIAS or (
            name == "float" and first.dtype == torch.float32
        ):
            return first
        if name in NORMS and (norm := _norm(name, first, args[1:], kwargs)) is not None:
            return norm
        if _is_elementwise_in_place(name) and _edit(function, name, first, args[1:], kwargs):
            return first
    return views.run(function, args, kwargs)


def _is_elementwise_in_place(name: str) -> bool:
    return name.endswith("_") and not name.endswith("__") and is_elementwise(name[:-1])


def _norm(name: str, gradient: Gradient, args: Any, kwargs: dict[str, Any]) -> Any:
    """None unless it is a norm of all elements."""
    options = {key: value for key, value in kwargs.items() if value not in (None, False)}
    dtype = options.pop("dtype", gradient.dtype)
    order = args[0] if args else options.pop(NORMS[name], None)
    is_of_a_matrix = name == "linalg_norm" and order is not None and gradient.dim() != 1
    order = 2 if order in (None, "fro") else order
    if args[1:] or options or is_of_a_matrix or isinstance(order, str) or order <= 0:
        return None
    is_current = gradient.window == gradient.store.window
    norms = gradient.store.norms([gradient.weight], order) if is_current else None
    return None if norms is None else norms[0].to(dtype)


def _edit(function: Any, name: str, gradient: Gradient, args: Any, kwargs: dict[str, Any]) -> bool:
    store, weight = gradient.store, gradient.weight
    if not gradient.has_values:
        if name != "zero_" or store.phase is not Phase.STEPPED or gradient.window != store.window:
            raise store.without_values()
        store.zeroed(weight)
        return True
    if name.startswith(("clamp", "clip")):
        store.on_clamp()
    if store.held_whole(weight) is not None:  # the script has a view, which must change too
        return False

    def own_part(value: Any) -> Any:
        if value is gradient:
            return store.piece(weight)
        if not isinstance(value, torch.Tensor) or not (value := views.plain(value)).dim():
            return value
        return store.layout.pieces[weight].of(value.detach().expand(gradient.shape))

    args, kwargs = tree_map(own_part, (args, kwargs))
    store.edit(weight, lambda piece: function(piece, *args, **kwargs))
    if name == "zero_":
        store.zeroed(weight)
    return True
