"""Make a ZeRO-3 parameter act as the whole weight, for code that knows nothing of shards.

Each operation gathers the weights that it uses, and no others. If it changes one in place, also
through `.data` or a view, the result is written back. `guard` says when parameters have this class.
"""

import operator
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from ..errors import Refusal
from ..runtime.callers import KNOW_OF_SHARDS, in_script
from ..runtime.zero import PARTITION, is_gathered, name_of, open_init
from . import quorum, shards, untracked_writes
from .write_log import version_of

# Set on a weight inside GatheredParameters(modifier_rank=...), where DeepSpeed sees to the writes.
MODIFIABLE = "_mylaunch_modifiable"
NEED_THE_SHAPE = {"shape", "size", "numel", "dim", "ndim", "__len__", "stride", "nbytes"}
VIEW_PROPERTIES = {"data", "T", "mT", "H", "mH", "real", "imag"}
NEED_NO_VALUES = {
    *("requires_grad_", "retain_grad", "register_hook", "register_post_accumulate_grad_hook"),
    *("element_size", "is_floating_point", "is_complex", "is_contiguous", "is_inference"),
    *("data_ptr", "untyped_storage", "storage", "storage_offset", "get_device", "record_stream"),
    *("is_pinned", "is_shared", "new_empty", "new_zeros", "new_ones", "new_full", "new_tensor"),
    *("__dir__", "__hash__", "_is_view", "backward", "grad"),
}
Step = Callable[[torch.Tensor], torch.Tensor]


@dataclass(eq=False)
class Source:
    """The weight that a view belongs to, and its whole value as it was last read."""

    weight: Any
    whole: Any = None
    stamp: Any = None
    # A `state_dict()` keeps its values when the weight moves on.
    is_snapshot: bool = False
    # After `weight.data = other`, earlier views keep the old values and no longer write to it.
    is_unbound: bool = False

    @property
    def is_current(self) -> bool:
        return not self.is_unbound and self.stamp == shards.stamp(self.weight)


_sources: "weakref.WeakSet[Source]" = weakref.WeakSet()


def _read(weight: Any) -> Source:
    return Source(weight, quorum.read(weight), shards.stamp(weight))


def _dispatch(cls: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    with torch._C.DisableTorchFunctionSubclass():
        return _run(function, args, kwargs or {})


class Weight(torch.nn.Parameter):
    __torch_function__ = classmethod(_dispatch)
    data = torch.Tensor.data

    def set_(self, source: Any = None, *layout: Any, **named: Any) -> Any:
        """torch does not dispatch it."""
        if not isinstance(source, torch.Tensor) or layout or named:
            raise Refusal(
                f"{in_script('set_')} binds the sharded {name_of(self)} to a storage. "
                + untracked_writes.FIX
            )
        self.data = source
        return self

    def __deepcopy__(self, memo: Any) -> Any:
        twin = torch.nn.Parameter(self.data.clone(), self.requires_grad)
        if init := open_init():  # it sees no constructor, and a load would fill only rank 0's
            init._convert_to_zero_parameters([twin])
        return memo.setdefault(id(self), twin)


class View(torch.Tensor):
    """What shares a weight's memory in plain torch. A lazy one has not gathered anything."""

    __torch_function__ = classmethod(_dispatch)
    source: Source
    steps: tuple[Step, ...]
    is_lazy: bool

    def __reduce_ex__(self, protocol: Any) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return _open(self)[0].detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return memo.setdefault(id(self), self.clone())


def _view(tensor: torch.Tensor, source: Source, steps: tuple[Step, ...] = ()) -> View:
    view = tensor.as_subclass(View)
    view.source, view.steps, view.is_lazy = source, steps, source.whole is None
    _sources.add(source)
    return view


def snapshot(weight: Any, whole: torch.Tensor) -> View:
    """An entry of a state dict. Until the next step, a write to it reaches the weight."""
    return _view(whole, Source(weight, whole, shards.stamp(weight), is_snapshot=True))


def plain(value: Any) -> Any:
    """A weight or a view of one as an ordinary tensor, with its whole values."""
    if not isinstance(value, Weight | View):
        return value
    with torch._C.DisableTorchFunctionSubclass(), torch.no_grad():
        return _open(value)[0].detach()


def _run(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = getattr(function, "__name__", "")
    first: Any = args[0] if args else None
    access = name if name in ("__get__", "__set__") else ""
    name = function.__self__.__name__ if access else name
    if name in NEED_NO_VALUES or (access and name not in NEED_THE_SHAPE | VIEW_PROPERTIES):
        result = function(*args, **kwargs)
        if name in ("storage", "untyped_storage") and not result.nbytes():
            untracked_writes.refuse_writes_to(
                result, getattr(first, "source", Source(first)).weight
            )
        return result
    trusted = _caller_knows_of_shards()

    def is_ours(value: Any) -> bool:
        guarded = isinstance(value, Weight) and not (trusted or MODIFIABLE in vars(value))
        return guarded or isinstance(value, View)

    if name in NEED_THE_SHAPE:
        if is_ours(first) and getattr(first, "is_lazy", True):
            weight = first.source.weight if isinstance(first, View) else first
            args = weight.new_empty(weight.ds_shape, device="meta"), *args[1:]
        return function(*args, **kwargs)
    if isinstance(first, Weight) and is_ours(first) and name in ("data", "detach"):
        if access == "__set__":
            return _assign(first, args[1])
        return _view(function(first), _read(first) if is_gathered(first) else Source(first))
    if isinstance(first, View) and first.is_lazy and name in ("data", "detach") and not args[1:]:
        return first
    if name.startswith("_foreach_") and len(first or ()) > 1:
        return _one_at_a_time(function, args, kwargs)
    return _run_on_whole_weights(function, args, kwargs, is_ours)


def _one_at_a_time(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A foreach operation may be given all weights of the model."""
    results: list[Any] = []
    for n in range(len(args[0])):
        part = [arg[n : n + 1] if isinstance(arg, list | tuple) else arg for arg in args]
        results += _run(function, part, kwargs) or ()
    return tuple(results)


def _run_on_whole_weights(function: Any, args: Any, kwargs: Any, is_ours: Any) -> Any:
    leaves, structure = tree_flatten((args, kwargs))
    given = {id(leaf): leaf for leaf in leaves if is_ours(leaf)}
    opened = {key: _open(leaf) for key, leaf in given.items()}
    versions = {key: version_of(tensor) for key, (tensor, _) in opened.items()}

    def call(tensors: dict[int, torch.Tensor]) -> Any:
        args, kwargs = tree_unflatten([tensors.get(id(x), x) for x in leaves], structure)
        return function(*args, **kwargs)

    tensors = {key: tensor for key, (tensor, _) in opened.items()}
    if stopped := [t.grad_fn for t in tensors.values() if hasattr(t.grad_fn, "refusal")]:
        # The graph would hold each gathered weight, for a backward that cannot run.
        with torch.autograd.graph.saved_tensors_hooks(lambda _: None, stopped[0].refusal):
            result = call(tensors)
    else:
        result = call(tensors)

    for key, (tensor, source) in opened.items():
        is_written = version_of(tensor) != versions[key]
        if is_written and source.is_current:
            quorum.write(source.weight, source.whole)
            source.stamp = shards.stamp(source.weight)
        if result is tensor and (is_written or isinstance(given[key], Weight)):
            return given[key]
    if args and id(args[0]) in opened:
        return _track_views(result, args[0], *opened[id(args[0])], function, args[1:], kwargs)
    return result


def _track_views(result: Any, given: Any, tensor: Any, source: Source, *call: Any) -> Any:
    """A view always belongs to an operation's first argument."""
    function, args, kwargs = call
    if getattr(function, "__name__", "") in ("numpy", "__array__") and not source.is_snapshot:
        result.flags.writeable = False  # nothing would notice such a write
    if getattr(function, "__name__", "") == "__dlpack__" and not source.is_snapshot:
        untracked_writes.watch(source.weight, tensor)
    memory, steps = tensor.untyped_storage().data_ptr(), getattr(given, "steps", ())

    def track(part: Any, pick: Callable[[Any], Any]) -> Any:
        is_dense = type(part) is torch.Tensor and part.layout == torch.strided
        if not is_dense or part.untyped_storage().data_ptr() != memory:
            return part
        return _view(part, source, (*steps, lambda whole: pick(function(whole, *args, **kwargs))))

    if type(result) in (tuple, list):
        return type(result)(track(part, operator.itemgetter(n)) for n, part in enumerate(result))
    return track(result, lambda whole: whole)


def _open(tensor: Any) -> tuple[torch.Tensor, Source]:
    """A plain tensor with the values of `tensor`, and what it is a view of."""
    if isinstance(tensor, Weight):
        source = _read(tensor)
        if is_gathered(tensor):
            return tensor, source
        if tensor.requires_grad and torch.is_grad_enabled():
            start = tensor.new_empty(0).requires_grad_()
            # Not the weight itself: autograd would note its empty shape, and expect that later.
            return _NoGradient.apply(start, source), source
        return source.whole, source
    source = tensor.source
    if source.is_current or source.is_snapshot:
        return tensor.as_subclass(torch.Tensor), source
    source = source if source.is_unbound else _read(source.weight)
    whole = source.whole
    for step in tensor.steps:
        whole = step(whole)
    return whole, source


def _assign(weight: Any, value: Any) -> None:
    """`weight.data = value`, which is also how `weight.data += value` ends."""
    is_its_own = isinstance(value, View) and value.source.weight is weight and not value.steps
    if is_its_own and not (value.source.is_unbound or value.source.is_snapshot):
        return
    if isinstance(value, View | Weight):
        value = _open(value)[0]
    if value.shape != weight.ds_shape:
        raise Refusal(
            f"{in_script('An assignment')} gives {name_of(weight)} the shape {tuple(value.shape)}, "
            f"but ZeRO-3 has sharded it as {tuple(weight.ds_shape)}. Build a new layer instead."
        )
    earlier = [s for s in _sources if s.weight is weight and not (s.is_unbound or s.is_snapshot)]
    old = quorum.read(weight).clone() if earlier else None
    for source in earlier:
        source.whole, source.is_unbound = old, True
    quorum.write(weight, value.detach().clone())


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, start: torch.Tensor, source: Source) -> torch.Tensor:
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
        if module.startswith("torch._dynamo"):
            return True
        if module.partition(".")[0] == "torch":
            if frame.f_code.co_name == "_apply":  # Module.to moves the placeholder alone
                return True
        elif module == PARTITION and frame.f_code.co_name == "wrapper":
            pass  # zero.Init's, round a constructor that may be torch's, as in `weight_norm`
        elif module not in (__name__, "copy") and frame.f_code.co_name != "__deepcopy__":
            return module.startswith(KNOW_OF_SHARDS)
        frame = frame.f_back
    return True
