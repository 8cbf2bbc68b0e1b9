"""A tensor that stands for the whole and holds one rank's part.

The storage is cut, and not the tensor. A view is then only a size, strides and an offset, and a
write through it is exact. Element-wise operations run on the parts, reductions to one number
exchange one number, and any other operation gathers what it uses.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ..errors import Refusal
from ..runtime.callers import in_script
from .storage import Cuts, Shard

# Element-wise, though torch does not tag them so.
UNTAGGED = {
    *("copy", "fill", "zero", "masked_fill", "_to_copy", "floor_divide", "clip"),
    *("zeros_like", "ones_like", "empty_like", "full_like"),
    *("_fused_adam", "_fused_adamw", "_fused_sgd", "_fused_adagrad"),
}
# The reduction of the ranks' results is the same one.
FOLDS = {"sum", "max", "min", "amax", "amin", "any", "all", "linalg_vector_norm"}
Rule = Callable[[Any, Any, dict[str, Any]], Any]


class Sharded(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    shard: Shard
    # Whether its elements are those of the storage, in their order.
    is_flat: bool

    def __new__(cls, shard: Shard, size: Any, strides: Any = None, offset: Any = None) -> Any:
        like: Any = {"dtype": shard.local.dtype, "device": shard.local.device}
        tensor = cls._make_wrapper_subclass(cls, size, strides, offset, **like)
        torch._C._set_throw_on_mutable_data_ptr(tensor)
        tensor.shard = shard
        tensor.is_flat = tensor.is_contiguous() and tensor.numel() == shard.cuts.bounds[-1]
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _rule_for(op)(op, args, kwargs or {})

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        """torch does not dispatch it."""
        if not isinstance(value, Sharded):
            if value.numel() != self.shard.cuts.bounds[-1]:
                raise cannot("gives a tensor another size")
            value = cut(value, self.shard.cuts)
        torch.Tensor.data.__set__(self, value)
        self.shard, self.is_flat = value.shard, value.is_flat

    def numpy(self, *, force: bool = False) -> Any:
        array = whole(self).numpy(force=force)
        array.flags.writeable = False  # nothing would notice such a write
        return array

    def tolist(self) -> Any:
        return whole(self).tolist()

    def __repr__(self) -> str:
        return f"Sharded(size={tuple(self.shape)}, dtype={self.dtype})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return whole(self).cpu().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return memo.setdefault(id(self), self.clone())


def cannot(what: str) -> Refusal:
    return Refusal(
        f"{in_script('The optimizer')} {what}, which ZeRO has spread over the ranks. Use another "
        "optimizer, or pass --set deepspeed.zero_optimization.stage=0."
    )


def cut(tensor: torch.Tensor, cuts: Cuts) -> Sharded:
    return Sharded(Shard(own_part(tensor.detach(), cuts).clone(), cuts), tensor.shape)


def own_part(tensor: torch.Tensor, cuts: Cuts) -> torch.Tensor:
    if isinstance(tensor, Sharded) and _is_cut_as(tensor, cuts):
        return tensor.shard.local
    return whole(tensor).reshape(-1)[cuts.own]


def whole(tensor: Any, copies: dict[Shard, torch.Tensor] | None = None) -> Any:
    """Views of one storage share its entry in `copies`."""
    if not isinstance(tensor, Sharded):
        return tensor
    shard, copies = tensor.shard, {} if copies is None else copies
    if shard not in copies:
        copies[shard] = shard.cuts.pool.whole(shard)
    return copies[shard].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _is_cut_as(tensor: Any, cuts: Cuts) -> bool:
    return (
        isinstance(tensor, Sharded) and tensor.is_flat and tensor.shard.cuts.bounds == cuts.bounds
    )


@functools.cache
def _rule_for(op: Any) -> Rule:
    name = op._opname.removesuffix("_")
    if op.namespace == "c10d":
        raise cannot("runs a collective of its own on a tensor")
    if torch.Tag.inplace_view in op.tags or op is torch.ops.aten.view.dtype:
        raise cannot(f"calls {op._opname} on a tensor")
    if op._can_decompose():  # torch leaves these whole only under inference_mode
        return lambda op, args, kwargs: op.decompose(*args, **kwargs)
    if op.is_view or name == "_unsafe_view":
        return _view
    if name.startswith(("_foreach_", "_fused_")):
        return _row_by_row
    if name in ("new_zeros", "new_ones", "new_empty", "new_full"):
        return lambda op, args, kwargs: op(args[0].shard.local, *args[1:], **kwargs)
    if len(op._schema.returns) != 1 or torch.Tag.nondeterministic_seeded in op.tags:
        return _on_whole
    if name in FOLDS | {"mean", "dot"}:
        return _reduce if op._overloadname in ("default", "dim", "dim_IntList") else _on_whole
    return _on_parts if is_elementwise(name) else _on_whole


@functools.cache
def is_elementwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, each) for each in packet.overloads()] if packet else []
    is_tagged = any(torch.Tag.pointwise in overload.tags for overload in overloads)
    return name in UNTAGGED or (is_tagged and name not in ("equal", "max", "min"))


@functools.cache
def _written_arguments(op: Any) -> list[tuple[int, str]]:
    arguments = enumerate(op._schema.arguments)
    return [(n, each.name) for n, each in arguments if each.alias_info and each.alias_info.is_write]


def _written(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    places = _written_arguments(op)
    return _tensors(args[n] if n < len(args) else kwargs.get(name) for n, name in places)


def _tensors(values: Any) -> list[Any]:
    lists = (value if isinstance(value, list | tuple) else [value] for value in values)
    return [value for each in lists for value in each if isinstance(value, torch.Tensor)]


def _note_write(tensor: Sharded) -> None:
    if not (pool := tensor.shard.cuts.pool).is_stepping:
        pool.changed()


def _view(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    tensor, shard = args[0], args[0].shard
    storage = torch.empty(shard.cuts.bounds[-1], device="meta")
    shaped = storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return tree_map_only(
        torch.Tensor,
        lambda view: Sharded(shard, view.shape, view.stride(), view.storage_offset()),
        op(shaped, *args[1:], **kwargs),
    )


def _on_whole(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    copies: dict[Shard, torch.Tensor] = {}
    plain = tree_map_only(Sharded, lambda tensor: whole(tensor, copies), (args, kwargs))
    result = op(*plain[0], **plain[1])
    given = {}
    for tensor, copy in zip(_written(op, args, kwargs), _written(op, *plain), strict=True):
        if isinstance(tensor, Sharded):
            if tensor.shape != copy.shape:
                raise cannot("gives a tensor another size")
            tensor.shard.local.copy_(copies[tensor.shard][tensor.shard.cuts.own])
            _note_write(tensor)
            given[id(copy)] = tensor
    return tree_map_only(torch.Tensor, lambda each: given.get(id(each), each), result)


def _leader(inputs: list[Any], written: list[Any]) -> Sharded | None:
    """The tensor whose shape and cuts an element-wise result has, if there is one."""
    shapes = {tensor.shape for tensor in inputs if tensor.dim()}
    shape = shapes.pop() if len(shapes) == 1 else torch.broadcast_shapes(*shapes)
    fitting = (t for t in written or inputs if isinstance(t, Sharded) and t.is_flat)
    leader = next((tensor for tensor in fitting if tensor.shape == shape and shape), None)
    if leader is None or not all(_is_cut_as(t, leader.shard.cuts) for t in written if t.dim()):
        return None
    # A new tensor would have no other parts if only this rank made it.
    return leader if written or leader.shard.cuts.pool.is_stepping else None


def _part(value: Any, leader: Sharded) -> Any:
    if isinstance(value, list | tuple):
        return [_part(each, leader) for each in value]
    if not isinstance(value, torch.Tensor) or not value.dim():
        return whole(value)
    if _is_cut_as(value, leader.shard.cuts):
        return value.shard.local
    return own_part(whole(value).expand(leader.shape), leader.shard.cuts)


def _on_parts(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    written = _written(op, args, kwargs)
    leader = _leader(_tensors([*args, *kwargs.values()]), written)
    if leader is None:
        return _on_whole(op, args, kwargs)
    result = op(*_part(args, leader), **{k: _part(value, leader) for k, value in kwargs.items()})
    if written:
        _note_write(leader)
        return None if result is None else written[0]
    cuts, shape = leader.shard.cuts, leader.shape
    return tree_map_only(torch.Tensor, lambda local: Sharded(Shard(local, cuts), shape), result)


def _row_by_row(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A foreach operation may be given all weights of the model."""
    name = op._opname.removeprefix("_foreach_").removesuffix("_")
    results: list[Any] = []
    if name == "norm":
        return [torch.linalg.vector_norm(tensor, *args[1:], **kwargs) for tensor in args[0]]
    rule = _on_parts if is_elementwise(name) else _on_whole
    for n in range(len(args[0])):
        row = [arg[n : n + 1] if isinstance(arg, list) else arg for arg in args]
        if name.startswith("addc") and isinstance(row[-1], torch.Tensor):
            row[-1] = row[-1][n : n + 1]  # one factor for each row
            results += _on_whole(op, row, kwargs) or []
        else:
            results += rule(op, row, kwargs) or []
    return results if op._schema.returns else None


def _reduce(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
    tensor, name, order = args[0], op._opname, given.get("ord", 2)
    is_of_all = given.get("dim") is None or len(tree_leaves(given["dim"])) in (0, tensor.dim())
    leader = _leader(_tensors(args), [])
    if leader is None or not is_of_all or order <= 0:
        return _on_whole(op, args, kwargs)
    one = tree_map_only(torch.Tensor, lambda t: torch.ones([1] * t.dim(), dtype=t.dtype), args)
    like, cuts = op(*one, **kwargs), leader.shard.cuts
    wide = (
        torch.promote_types(like.dtype, torch.float32) if like.is_floating_point() else like.dtype
    )
    values = _part(tensor, leader).to(wide)
    values = values * _part(args[1], leader) if name == "dot" else values
    fold = getattr(torch, name if name in FOLDS else "sum", None) or functools.partial(
        torch.linalg.vector_norm, ord=order
    )
    # The maximum of an empty part would raise.
    holders = [rank for rank, length in enumerate(cuts.lengths) if length]
    place = holders.index(cuts.pool.rank) if len(values) else 0
    own = fold(values)[None] if len(values) else values
    total = fold(cuts.pool.joined(own, slice(place, place + len(own)), len(holders)))
    total = total / tensor.numel() if name == "mean" else total
    return total.to(like.dtype).reshape(like.shape).clone()
