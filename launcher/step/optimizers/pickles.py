"""All that an optimizer keeps, as bytes and tensors from which any number of ranks can load it."""

import contextlib
import io
import pickle
from collections.abc import Callable
from typing import Any

import torch

from ...tensors.sharded import Sharded
from ...tensors.storage import Cuts, Shard
from .general import optimizers_in

NOT_ATTRIBUTES = ("state", "param_groups", "defaults")
# The cuts for a weight's storage of so many elements, and whether one rank has all of it.
CutsOf = Callable[[Any, int, bool], Cuts]


def _fixtures(optimizer: Any, names: dict[Any, str]) -> dict[Any, Any]:
    """The objects that a resumed job has made itself, by a name that holds in any job."""
    found: dict[Any, Any] = {name: weight for weight, name in names.items()}
    for number, each in enumerate(optimizers_in(optimizer)):
        parts = [each, each.state, each.param_groups, *each.param_groups]
        found |= {(number, place): part for place, part in enumerate(parts)}
    return found


def dump(optimizer: Any, names: dict[Any, str]) -> dict[str, Any]:
    fixtures = _fixtures(optimizer, names)
    keys = {id(value): key for key, value in fixtures.items()}
    tensors: dict[int, torch.Tensor] = {}
    shards: dict[int, Any] = {}

    def reference(value: Any) -> Any:
        if id(value) in keys:
            return "fixture", keys[id(value)]
        if type(value) is int and value in keys:  # it may know a weight by its id
            return "id", keys[value]
        if isinstance(value, torch.nn.Module):
            raise pickle.PicklingError("A model is no state of an optimizer.")
        if isinstance(value, Sharded):
            cuts, local = value.shard.cuts, value.shard.local
            place = names[cuts.weight], cuts.bounds[-1], cuts.is_owned
            # A view of a flat tensor would bring all of that with it.
            is_a_part = local.untyped_storage().nbytes() > local.nbytes
            shards[value.shard.number] = (
                place,
                cuts.own.start,
                local.clone() if is_a_part else local,
            )
            view = tuple(value.shape), value.stride(), value.storage_offset()
            return "sharded", value.shard.number, view, value.is_cpu
        if type(value) is torch.Tensor:
            tensors[id(value)] = value
            return "tensor", id(value), value.is_cpu
        return None

    def pickled(value: Any) -> bytes:
        pickler = type("Pickler", (pickle.Pickler,), {"persistent_id": staticmethod(reference)})
        pickler(file := io.BytesIO()).dump(value)
        return file.getvalue()

    parts = []
    for each in optimizers_in(optimizer):
        attributes = {}
        for name, value in vars(each).items():
            if not (name in NOT_ATTRIBUTES or name.endswith("_hooks") or callable(value)):
                # torch saves no attribute, so one that is no data must not fail the save.
                with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError):
                    attributes[name] = pickled(value)
        groups = [{k: v for k, v in group.items() if k != "params"} for group in each.param_groups]
        parts.append((pickled((dict(each.state), groups)), attributes))
    return {"parts": parts, "tensors": tensors, "shards": shards}


def load(
    optimizer: Any, names: dict[Any, str], dumps: list[Any], cuts_of: CutsOf, device: torch.device
) -> None:
    """`dumps` are those of the ranks that had a part of what this rank is to have."""
    fixtures, first = _fixtures(optimizer, names), dumps[0]
    made: dict[Any, Any] = {}

    def shard(number: int, place: Any) -> Shard:
        (name, *size), _, like = first["shards"][number]
        cuts = cuts_of(fixtures[name], *size)
        local = like.new_empty(cuts.own.stop - cuts.own.start, device=place)
        for _, start, part in (each["shards"][number] for each in dumps):
            begin, end = max(start, cuts.own.start), min(start + len(part), cuts.own.stop)
            if begin < end:
                own = slice(begin - cuts.own.start, end - cuts.own.start)
                local[own] = part[begin - start : end - start]
        return Shard(local, cuts)

    def resolve(reference: Any) -> Any:
        kind, key, *rest = reference
        if kind in ("fixture", "id"):
            return id(fixtures[key]) if kind == "id" else fixtures[key]
        if (kind, key) not in made:
            place = "cpu" if rest[-1] else device
            is_plain = kind == "tensor"
            made[kind, key] = (
                first["tensors"][key].to(place, copy=True) if is_plain else shard(key, place)
            )
        return Sharded(made[kind, key], *rest[0]) if kind == "sharded" else made[kind, key]

    def unpickled(content: bytes) -> Any:
        kind = type("Unpickler", (pickle.Unpickler,), {"persistent_load": staticmethod(resolve)})
        return kind(io.BytesIO(content)).load()

    for each, (content, attributes) in zip(optimizers_in(optimizer), first["parts"], strict=True):
        state, groups = unpickled(content)
        each.state.clear()
        each.state.update(state)
        for group, settings in zip(each.param_groups, groups, strict=True):
            group.update(settings)
        vars(each).update({name: unpickled(value) for name, value in attributes.items()})
