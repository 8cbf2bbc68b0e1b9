"""Run any operation on whole copies of sharded weights and gradients, and write changes back.

This works on torch's Python functions. So a result has real memory, as NumPy, safetensors and a
custom kernel need, and even a call that changes nothing, such as `.cpu()`, is seen.
"""

import abc
import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from ..errors import Refusal
from ..runtime.callers import in_script
from ..runtime.seams import never_compiled
from ..runtime.zero import full_bytes, full_shape, name_of
from . import untracked_writes
from .write_log import version_of

NEED_THE_SHAPE = {"shape", "size", "numel", "dim", "ndim", "__len__", "stride", "nbytes"}
VIEW_PROPERTIES = {"data", "T", "mT", "H", "mH", "real", "imag"}
GIVE_MEMORY = {"data_ptr", "untyped_storage", "storage"}
NEED_NO_VALUES = {
    *("requires_grad_", "retain_grad", "register_hook", "register_post_accumulate_grad_hook"),
    *("element_size", "is_floating_point", "is_complex", "is_contiguous", "is_inference"),
    *(*GIVE_MEMORY, "storage_offset", "get_device", "record_stream"),
    *("is_pinned", "is_shared", "new_empty", "new_zeros", "new_ones", "new_full", "new_tensor"),
    *("__dir__", "__hash__", "_is_view", "backward", "grad"),
}
# Any other collective writes to its first argument, and torch does not count that write.
ONLY_READ = ("send", "isend", "gather")
_OPEN = object()

Step = Callable[[torch.Tensor], torch.Tensor]


class Copy(abc.ABC):
    """The whole value of a weight or of its gradient, as it was last read."""

    # It is an entry of a state dict, whose memory a library may read at any time.
    is_snapshot = False

    def __init__(self, weight: Any, whole: Any) -> None:
        """`whole` is None until something needs the values."""
        self.weight, self.whole = weight, whole

    @property
    @abc.abstractmethod
    def is_current(self) -> bool: ...

    @abc.abstractmethod
    def write_back(self) -> None: ...

    def renewed(self) -> "Copy":
        """What its views show once it is no longer current."""
        return self


class StandsForWhole(torch.Tensor):
    """A tensor whose values are spread over the ranks."""

    @classmethod
    @never_compiled
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return cls._run(function, args, kwargs or {})

    @classmethod
    def _run(cls, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return run(function, args, kwargs)

    def _open(self) -> tuple[torch.Tensor, Copy]:
        """A plain tensor with its values, and what that is a view of."""
        raise NotImplementedError

    def _acts_as_whole(self) -> bool:
        return True

    def _weight_if_empty(self) -> Any:
        """The weight whose shape it should have, if it has only a placeholder's."""
        return None

    def set_(self, source: Any = None, *layout: Any, **named: Any) -> Any:
        """torch does not dispatch it."""
        is_a_view = isinstance(self, View)
        if is_a_view or not isinstance(source, torch.Tensor) or layout or named:
            weight = vars(self)["source"].weight if is_a_view else self._weight_if_empty()
            raise Refusal(
                f"{in_script('set_')} binds the sharded {name_of(weight)} to other memory. "
                + untracked_writes.FIX
            )
        self.data = source
        return self

    def __copy__(self) -> Any:
        return self.detach()

    def __deepcopy__(self, memo: Any) -> Any:
        return memo.setdefault(id(self), plain(self).clone())


class View(StandsForWhole):
    """What shares the memory of a weight or gradient in plain torch."""

    source: Copy
    steps: tuple[Step, ...]
    # It has not gathered anything.
    is_lazy: bool

    def _open(self) -> tuple[torch.Tensor, Copy]:
        source = self.source if self.source.is_current else self.source.renewed()
        if source is self.source and (source.is_current or source.is_snapshot):
            return self.as_subclass(torch.Tensor), source
        whole = source.whole
        for step in self.steps:
            whole = step(whole)
        return whole, source

    def _weight_if_empty(self) -> Any:
        return self.source.weight if self.is_lazy else None

    def __reduce_ex__(self, protocol: Any) -> Any:
        return plain(self).__reduce_ex__(protocol)


def view(tensor: torch.Tensor, source: Copy, steps: tuple[Step, ...] = ()) -> View:
    result = tensor.as_subclass(View)
    result.source, result.steps, result.is_lazy = source, steps, source.whole is None
    return result


def plain(value: Any) -> Any:
    """An ordinary tensor with the whole values."""
    if not isinstance(value, StandsForWhole):
        return value
    with torch._C.DisableTorchFunctionSubclass(), torch.no_grad():
        return value._open()[0].detach()


def name_of_call(function: Any) -> tuple[str, str]:
    """A function's name, or a property's together with "__get__" or "__set__"."""
    name = getattr(function, "__name__", "")
    return (function.__self__.__name__, name) if name in ("__get__", "__set__") else (name, "")


def run(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name, access = name_of_call(function)
    first: Any = args[0] if args else None
    weight = first._weight_if_empty() if isinstance(first, StandsForWhole) else None
    if name in NEED_THE_SHAPE:
        if weight is not None and first._acts_as_whole():
            args = first.new_empty(full_shape(weight), device="meta"), *args[1:]
        return function(*args, **kwargs)
    if name in NEED_NO_VALUES or (access and name not in VIEW_PROPERTIES):
        if name in GIVE_MEMORY and isinstance(first, View) and first.source.is_snapshot:
            first._open()
        result = function(*args, **kwargs)
        if name.endswith("storage") and weight is not None and result.nbytes() < full_bytes(weight):
            untracked_writes.refuse_writes_to(result, weight)
        return result
    if isinstance(first, View) and first.is_lazy and name in ("data", "detach") and not args[1:]:
        return first
    if "_foreach_" in name and len(first or ()) > 1:  # it may be given the whole model
        rows = (run(function, _row(args, n), kwargs) for n in range(len(first)))
        return tuple(result for results in rows for result in results or ())
    return _run_on_copies(function, name, args, kwargs)


def _row(args: Any, number: int) -> list[Any]:
    """The arguments of a foreach operation, for one of its tensors."""
    return [arg[number : number + 1] if isinstance(arg, list | tuple) else arg for arg in args]


def _run_on_copies(function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    leaves, structure = tree_flatten((args, kwargs))
    given = {id(x): x for x in leaves if isinstance(x, StandsForWhole) and x._acts_as_whole()}
    opened = {key: leaf._open() for key, leaf in given.items()}
    tensors = {key: tensor for key, (tensor, _) in opened.items()}
    versions = {key: version_of(tensor) for key, tensor in tensors.items()}
    own_args, own_kwargs = tree_unflatten([tensors.get(id(x), x) for x in leaves], structure)
    if stopped := [t.grad_fn for t in tensors.values() if hasattr(t.grad_fn, "refusal")]:
        # The graph would hold each gathered weight, for a backward that cannot run.
        with torch.autograd.graph.saved_tensors_hooks(lambda _: None, stopped[0].refusal):
            result = function(*own_args, **own_kwargs)
    else:
        result = function(*own_args, **own_kwargs)

    first = id(args[0]) if args else None
    written = {key for key, tensor in tensors.items() if version_of(tensor) != versions[key]}
    is_a_collective = str(getattr(function, "__module__", "")).startswith("torch.distributed")
    if is_a_collective and first in opened and name not in ONLY_READ:
        written.add(first)
        if hasattr(result, "wait"):
            result.wait()
    # torch does not count the writes of its kernels for optimizers and for GradScaler.
    if name.startswith(("_fused_", "_amp_")):
        written |= set(map(id, args[0]))
    for key, (_, source) in opened.items():
        if key in written and source.is_current:
            source.write_back()
    for key, tensor in tensors.items():
        if result is tensor and (key in written or isinstance(given[key], torch.nn.Parameter)):
            return given[key]
    for key, (tensor, source) in opened.items():
        # The place of the tensor is left open, so that a view does not hold its old values.
        others = [_OPEN if id(x) == key else x for x in leaves]
        again = functools.partial(_run_again, function, others, structure)
        result = _track_views(result, tensor, source, getattr(given[key], "steps", ()), again)
    if name in ("numpy", "__array__") and first in opened and not opened[first][1].is_snapshot:
        result.flags.writeable = False  # nothing would notice such a write
    if name == "__dlpack__" and first in opened and not opened[first][1].is_snapshot:
        untracked_writes.watch("DLPack", opened[first][1].weight, tensors[first], is_counted=False)
    return result


def _run_again(function: Any, leaves: list[Any], structure: Any, whole: torch.Tensor) -> Any:
    args, kwargs = tree_unflatten([whole if x is _OPEN else x for x in leaves], structure)
    return function(*args, **kwargs)


def _track_views(result: Any, tensor: Any, source: Copy, steps: Any, again: Step) -> Any:
    def track(part: Any, pick: Callable[[Any], Any]) -> Any:
        is_dense = type(part) is torch.Tensor and part.layout == torch.strided
        if not is_dense or part.untyped_storage().data_ptr() != tensor.untyped_storage().data_ptr():
            return part
        return view(part, source, (*steps, lambda whole: pick(again(whole))))

    if type(result) in (tuple, list):
        return type(result)(track(part, operator.itemgetter(n)) for n, part in enumerate(result))
    return track(result, lambda whole: whole)
