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
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from ..runtime.callers import KNOW_OF_SHARDS
from ..runtime.seams import never_compiled, replaces
from ..runtime.zero import full_shape
from ..sharding.weight import RECORD
from ..weights import access, guard
from ..weights.write_log import version_of
from .store import Gradients, Phase, dtype_of

NEED_NO_VALUES = access.NEED_NO_VALUES | access.NEED_THE_SHAPE
NEED_NO_VALUES |= {f"{kind}_like" for kind in ("zeros", "ones", "empty", "full", "rand", "randn")}
GIVE_ITSELF = {"data", "detach", "detach_", "contiguous"}
OPERATORS = {"__iadd__": "add_", "__isub__": "sub_", "__imul__": "mul_", "__idiv__": "div_"}
OPERATORS |= {"__itruediv__": "div_"}
# Element-wise, though torch does not tag them so.
FILLS = {"zero_", "fill_", "copy_", "masked_fill_", "clip_"}
NORMS = {"norm": "p", "linalg_vector_norm": "ord", "linalg_norm": "ord"}


@never_compiled
def _dispatch(cls: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    if torch._guards.CompileContext.try_get():  # a graph would read the empty placeholder
        raise torch._dynamo.exc.SkipFrame("it uses a sharded gradient")
    return _run(function, args, kwargs or {})


class Gradient(torch.Tensor):
    """It has the whole gradient's shape, and no memory."""

    __torch_function__ = classmethod(_dispatch)
    store: Gradients
    weight: Any
    window: int

    @property
    def has_values(self) -> bool:
        return self.window == self.store.window and self.store.phase is Phase.COMPLETE

    def record_stream(self, stream: Any) -> None:
        """ZeRO-3's `zero_grad` calls it, on a CPU without a stream. There is no memory to keep."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _values(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return memo.setdefault(id(self), _values(self).clone())


class View(torch.Tensor):
    """What shares the memory of a gradient's whole copy."""

    __torch_function__ = classmethod(_dispatch)
    of: Gradient
    whole: torch.Tensor

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _values(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return memo.setdefault(id(self), _values(self).clone())


def store_of(weight: Any) -> Gradients | None:
    """The gradients of the weight's engine, if they are the script's to use now."""
    store = getattr(vars(weight).get(RECORD), "gradients", None)
    return store if store and store.are_shown and not guard.is_lifted() else None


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
        elif value is not store.tensors.get(weight) or not store.has(weight):
            _assign(_gradient(store, weight), value)

    return property(get, assign, lambda weight: assign(weight, None))


@never_compiled
def _is_zeros_own(store: Gradients, caller: Any) -> bool:
    """Between two micro-batches, DeepSpeed and the budget may still move gradients about."""
    is_ours = caller.f_globals.get("__name__", "").startswith(KNOW_OF_SHARDS)
    return store.phase is Phase.ACCUMULATING and is_ours and caller.f_code.co_name != "zero_grad"


def _gradient(store: Gradients, weight: Any) -> Any:
    if weight not in store.tensors:
        shaped = _shaped(full_shape(weight), dtype_of(weight), store.device)
        gradient = store.tensors[weight] = shaped.as_subclass(Gradient)
        gradient.store, gradient.weight, gradient.window = store, weight, store.window
    return store.tensors[weight]


@functools.cache
def _shaped(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Any:
    with torch.inference_mode(False):
        return torch.zeros((), dtype=dtype, device=device).expand(shape)


def _assign(gradient: Gradient, value: torch.Tensor) -> None:
    if value.shape != gradient.shape:
        raise RuntimeError(
            f"A gradient of shape {tuple(gradient.shape)} is given {tuple(value.shape)}"
        )
    if not gradient.has_values:
        raise gradient.store.without_values()
    gradient.store.assign(gradient.weight, _values(value))


def _run(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = getattr(function, "__name__", "")
    attribute = name if name in ("__get__", "__set__") else ""
    name = function.__self__.__name__ if attribute else OPERATORS.get(name, name)
    first = args[0] if args else None
    needs_values = name in access.VIEW_PROPERTIES if attribute else name not in NEED_NO_VALUES
    if not needs_values:
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs)
    if name.startswith("_foreach_"):
        return _for_each(name.removeprefix("_foreach_"), function, args, kwargs)
    if isinstance(first, Gradient):
        if attribute == "__set__":
            return None if args[1] is first else _assign(first, args[1])
        if name in GIVE_ITSELF or (name == "float" and first.dtype == torch.float32):
            return first
        if name in NORMS and (norm := _norm(name, first, args[1:], kwargs)) is not None:
            return norm
        if _is_elementwise_in_place(name) and _edit(function, name, first, args[1:], kwargs):
            return first
    return _run_on_whole_gradients(function, args, kwargs)


def _for_each(name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """One at a time, since it may be given all gradients of the model."""
    results: list[Any] = []
    for n in range(len(args[0])):
        part = [arg[n] if isinstance(arg, list | tuple) else arg for arg in args]
        if name == "norm":
            results.append(torch.linalg.vector_norm(*part, **kwargs))
        elif _is_elementwise_in_place(name):
            results.append(getattr(part[0], name)(*part[1:], **kwargs))
        else:
            alone = [arg[n : n + 1] if isinstance(arg, list | tuple) else arg for arg in args]
            results += _run_on_whole_gradients(function, alone, kwargs) or ()
    return tuple(results)


@functools.cache
def _is_elementwise_in_place(name: str) -> bool:
    if name in FILLS or not name.endswith("_") or name.endswith("__"):
        return name in FILLS
    packet = getattr(torch.ops.aten, name[:-1], None)
    overloads = packet.overloads() if packet else ()
    return any(torch.Tag.pointwise in getattr(packet, each).tags for each in overloads)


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
        vars(weight)[RECORD].clipping.allows(None)
    if store.held_whole(weight) is not None:  # the script has a view, which must change too
        return False

    def own_part(value: Any) -> Any:
        if value is gradient:
            return store.piece(weight)
        if not isinstance(value, torch.Tensor) or not (value := _values(value)).dim():
            return value
        return store.layout.pieces[weight].of(value.detach().expand(gradient.shape))

    args, kwargs = tree_map(own_part, (args, kwargs))
    store.edit(weight, lambda piece: function(piece, *args, **kwargs))
    if name == "zero_":
        store.zeroed(weight)
    return True


def _values(tensor: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, Gradient):
        if not tensor.has_values:
            raise tensor.store.without_values()
        return tensor.store.whole(tensor.weight)
    if isinstance(tensor, View):
        with torch._C.DisableTorchFunctionSubclass():
            return tensor.as_subclass(torch.Tensor)
    return tensor


def _run_on_whole_gradients(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    leaves, structure = tree_flatten((args, kwargs))
    given = {id(leaf): leaf for leaf in leaves if isinstance(leaf, Gradient | View)}
    plain = {key: _values(tensor) for key, tensor in given.items()}
    versions = {key: version_of(tensor) for key, tensor in plain.items()}
    first = id(args[0]) if args else None
    args, kwargs = tree_unflatten([plain.get(id(leaf), leaf) for leaf in leaves], structure)
    result = function(*args, **kwargs)

    # torch does not count a collective's writes.
    may_write = str(getattr(function, "__module__", "")).startswith("torch.distributed")
    sources = {
        key: (tensor.of, tensor.whole) if isinstance(tensor, View) else (tensor, plain[key])
        for key, tensor in given.items()
    }
    for key, (gradient, whole) in sources.items():
        is_written = may_write or version_of(plain[key]) != versions[key]
        if (
            is_written
            and gradient.has_values
            and gradient.store.held_whole(gradient.weight) is whole
        ):
            gradient.store.assign(gradient.weight, whole)
    if first not in given:
        return result
    if result is plain[first]:
        return (
            given[first]
            if may_write or version_of(result) != versions[first]
            else _view(result, *sources[first])
        )
    if getattr(function, "__name__", "") in ("numpy", "__array__"):
        result.flags.writeable = False  # nothing would notice such a write
    if type(result) in (tuple, list) and result and isinstance(result[0], torch.Tensor):
        return type(result)(_view(part, *sources[first]) for part in result)
    return _view(result, *sources[first])


def _view(result: Any, of: Gradient, whole: torch.Tensor) -> Any:
    is_dense = type(result) is torch.Tensor and result.layout == torch.strided
    if not is_dense or result.untyped_storage().data_ptr() != whole.untyped_storage().data_ptr():
        return result
    view = result.as_subclass(View)
    view.of, view.whole = of, whole
    return view
