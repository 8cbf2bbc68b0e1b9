"""Show the state that ZeRO keeps for flat tensors as the script's `optimizer.state`, by weight.

It costs nothing until the script looks. From then on its changes are taken in before each step.
"""

import copy
import weakref
from collections import UserDict, defaultdict
from collections.abc import Callable
from typing import Any

import torch

from ...errors import Refusal
from ...runtime.callers import in_script
from ...runtime.zero import full_shape
from ...tensors.sharded import Sharded, own_part
from ...tensors.storage import Pool, Shard
from .kinds import Kind, Member
from .runs import Runs, placed, split

# A weight with no dimensions has the shape of these too.
SCALARS = ("step", "mu_product", "eta", "mu")
MOST_ENTRIES = 16


class LazyState(UserDict[Any, Any]):
    def __init__(self, fill: Callable[[Any], None]) -> None:
        self._fill = fill
        self.content: Any = None

    @property
    def data(self) -> Any:  # type: ignore[override]
        if self.content is None:
            content: Any = defaultdict(dict)
            self._fill(content)
            self.content = content
        return self.content

    def __missing__(self, weight: Any) -> Any:
        return self.data[weight]

    def get(self, weight: Any, default: Any = None) -> Any:
        return self.data.get(weight, default)

    def pop(self, *args: Any) -> Any:
        return self.data.pop(*args)

    def setdefault(self, *args: Any) -> Any:
        return self.data.setdefault(*args)

    def copy(self) -> Any:
        return self.data.copy()

    def __reduce__(self) -> Any:
        return self.data.__reduce__()


class FlatState:
    def __init__(self, member: Member, twin: Any, runs: Runs, pool: Pool) -> None:
        self._member, self._twin, self._runs, self._pool = member, twin, runs, pool
        self._is_opaque = member.kind is Kind.OPAQUE
        self._weights = list(pool.layout.pieces)
        self._numbers = {w: n for n, w in enumerate(self._weights)}
        self._own = [weight for weight in member.weights if weight in self._numbers]
        # What each weight's entries were when they were shown. A tensor is held weakly.
        self._shown: dict[Any, dict[str, Any]] = {}
        self._lazy = LazyState(self.show_in)
        pool.find_unmade = self._find  # it serves all members
        if isinstance(member.optimizer.state, LazyState):  # it would keep an earlier engine alive
            member.optimizer.state = member.optimizer.state.data
        if any(member.optimizer.state.values()):
            self.take_in()
            self.show()
        else:
            member.optimizer.state = self._lazy

    @property
    def _flat_states(self) -> Any:
        return self._pool.layout.optimizer.optimizer.state

    @property
    def _is_open(self) -> bool:
        return self._member.optimizer.state is not self._lazy or self._lazy.content is not None

    def show(self) -> None:
        """After a step or a load."""
        if self._is_opaque:
            self._member.optimizer.state, self._lazy.content = self._lazy, None
        elif self._is_open:
            self.show_in(self._member.optimizer.state)

    def show_in(self, state: Any) -> None:
        if self._is_opaque and any(self._flat_states.values()):
            raise self._not_by_weight()
        for weight in self._own:
            tensors, scalars = self._runs.state_of(weight, self._flat_states)
            if scalars is None:
                state.pop(weight, None)
                self._shown.pop(weight, None)
                continue
            entries = state.setdefault(weight, {})
            entries.update(copy.deepcopy(scalars))
            if self._member.runs_as_cpu_adam and "fused" in self._member.optimizer.defaults:
                entries["step"] = torch.tensor(float(scalars["step"]))  # as torch's own keeps it
            for place, name in enumerate(sorted(tensors)):
                if not self._is_as_shown(weight, name, entries.get(name)):
                    number = -1 - self._numbers[weight] * MOST_ENTRIES - place
                    shard = Shard(tensors[name], self._pool.cuts_of(weight), number)
                    entries[name] = Sharded(shard, full_shape(weight))
                entries[name].shard.local = tensors[name]
            self._shown[weight] = {name: _noted(value) for name, value in entries.items()}

    def take_in(self) -> None:
        """On all ranks, before a step or a save."""
        if not self._is_open:
            return
        if not self._shown:  # the script may have replaced a state that it has never looked at
            self.show_in({})
        state = self._member.optimizer.state
        changed = [weight for weight in self._own if self._has_changed(weight, state.get(weight))]
        if changed and self._is_opaque:
            raise self._not_by_weight()
        if changed:
            self._runs.keep_apart(self._flat_states)
        for weight in changed:
            for name, noted in self._shown.get(weight, {}).items():
                is_kept = self._is_as_shown(weight, name, state.get(weight, {}).get(name))
                if isinstance(noted, weakref.ref) and not is_kept and (shard := noted()):
                    shard.set_apart()  # the script may put it back later
        histories: dict[str, Any] = {}
        for weight in changed:
            entries = state.get(weight)
            self._runs.scalars[weight] = self._put(weight, entries, histories) if entries else None

    def of_no_weight(self) -> dict[Any, Any]:
        """The entries that the script has added under keys of its own."""
        state = self._member.optimizer.state if self._is_open else {}
        return {key: value for key, value in state.items() if not torch.is_tensor(key)}

    def _put(self, weight: Any, entries: dict[str, Any], histories: dict[str, Any]) -> Any:
        piece = self._pool.layout.pieces[weight]
        flat, scalars = self._pool.layout.flats[piece.flat], {}
        of_flat = self._flat_states[flat]
        for name, value in entries.items():
            if name in SCALARS or getattr(value, "shape", None) != full_shape(weight):
                scalars[name] = placed(value, name, flat, self._twin)
                continue
            if not torch.is_tensor(of_flat.get(name)):
                of_flat[name] = torch.zeros_like(flat, requires_grad=False)
            piece.within(of_flat[name]).copy_(own_part(value, self._pool.cuts_of(weight)))
        of_flat.update(copy.deepcopy(scalars))
        # Weights with the same history are stepped together.
        history = repr({k: v.tolist() if torch.is_tensor(v) else v for k, v in scalars.items()})
        return histories.setdefault(history, scalars)

    def _has_changed(self, weight: Any, entries: dict[str, Any] | None) -> bool:
        entries = entries or {}
        is_same = entries.keys() == self._shown.get(weight, {}).keys()
        return not (is_same and all(self._is_as_shown(weight, *each) for each in entries.items()))

    def _is_as_shown(self, weight: Any, name: str, value: Any) -> bool:
        noted = self._shown.get(weight, {}).get(name)
        if isinstance(noted, weakref.ref):
            return isinstance(value, Sharded) and value.is_flat and value.shard is noted()
        if noted is None or noted[0] is not value:
            return False
        return not torch.is_tensor(value) or value.equal(noted[1])

    def _find(self, number: int) -> torch.Tensor | None:
        index, place = divmod(-1 - number, MOST_ENTRIES)
        piece = self._pool.layout.pieces[self._weights[index]]
        flat = self._pool.layout.flats[piece.flat]
        tensors = split(self._flat_states.get(flat, {}), flat)[0]
        return piece.within(tensors[sorted(tensors)[place]]) if place < len(tensors) else None

    def _not_by_weight(self) -> Refusal:
        return Refusal(
            f"{in_script('The script')} uses the state of {self._member.name}, which ZeRO keeps "
            "for flat shards and not by weight. Save and load it with accelerator.save_state and "
            "load_state, or use an optimizer of torch's."
        )


def _noted(value: Any) -> Any:
    """By value, since a write through `.data` is not counted."""
    return weakref.ref(value.shard) if isinstance(value, Sharded) else (value, copy.deepcopy(value))
