"""Step an element-wise optimizer on parts of ZeRO's flat tensors, so that a weight can be left out.

In plain torch a weight without a gradient gets no decay, no momentum and no count of the step. A
*run* is adjacent weights that have been stepped equally often. Their state stays in the flat
tensor's, where DeepSpeed saves it. Only its scalars, such as `step`, are kept for each weight.
"""

import copy
import itertools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from ...sharding.layout import Layout, Piece
from .twins import given

Scalars = dict[str, Any]


class Runs:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._of_flat: defaultdict[int, list[Piece]] = defaultdict(list)
        for piece in sorted(layout.pieces.values(), key=lambda piece: piece.offset):
            self._of_flat[piece.flat].append(piece)
        # Weights with one history share one dictionary. None stands for never stepped.
        self.scalars: dict[Any, Scalars | None] = {}

    def call(
        self,
        optimizer: Any,
        method: Callable[[], Any],
        flats: list[list[int]],
        state: dict[Any, Any],
        gradient_of: Callable[[int], torch.Tensor | None],
        skipped: set[Any],
    ) -> None:
        """`flats` has numbers for each of the optimizer's groups. `state` is by flat tensor."""
        views: list[list[torch.Tensor]] = []
        own_state: defaultdict[Any, Any] = defaultdict(dict)
        runs = []
        for numbers in flats:
            views.append([])
            for number in numbers:
                flat, gradient = self._layout.flats[number], gradient_of(number)
                tensors = split(state[flat], flat)[0]
                self._keep_apart(number, state[flat])
                for run in self._runs(number, skipped):
                    span = _span(run)
                    view = _part(flat.detach(), span)
                    view.grad = None if gradient is None else _part(gradient, span)
                    if (scalars := self.scalars[run[0].weight]) is not None:
                        own_state[view] = copy.deepcopy(scalars) | {
                            name: _part(tensor, span) for name, tensor in tensors.items()
                        }
                    views[-1].append(view)
                    runs.append((run, flat, span, view))
        for of_groups in _calls(optimizer, views):
            with given(optimizer, of_groups, own_state):
                method()
        # The longest last: the flat tensor's own scalars are those of most of its weights.
        for run, flat, span, view in sorted(runs, key=lambda each: each[2].stop - each[2].start):
            _write_back(view, flat.detach()[span])
            if not own_state[view]:
                continue
            tensors, scalars = split(own_state[view], view)
            for name, tensor in tensors.items():
                if not torch.is_tensor(state[flat].get(name)):
                    state[flat][name] = tensor.new_zeros(flat.shape)
                _write_back(tensor, state[flat][name][span])
            state[flat].update(copy.deepcopy(scalars))
            self.scalars.update({piece.weight: scalars for piece in run})

    def keep_apart(self, state: dict[Any, Any]) -> None:
        """From now on each weight has scalars of its own. `state` is by flat tensor."""
        for number, flat in enumerate(self._layout.flats):
            self._keep_apart(number, state.get(flat))

    def state_of(self, weight: Any, state: dict[Any, Any]) -> tuple[Any, Scalars | None]:
        """This rank's part of the weight's tensors, and its scalars."""
        piece = self._layout.pieces[weight]
        flat = self._layout.flats[piece.flat]
        tensors, scalars = split(state.get(flat, {}), flat)
        parts = {name: piece.within(tensor) for name, tensor in tensors.items()}
        return parts, self.scalars.get(weight, scalars if state.get(flat) else None)

    def _keep_apart(self, number: int, state: dict[str, Any] | None) -> None:
        so_far = copy.deepcopy(split(state, self._layout.flats[number])[1]) if state else None
        for piece in self._of_flat[number]:
            self.scalars.setdefault(piece.weight, so_far)

    def _runs(self, number: int, skipped: set[Any]) -> list[list[Piece]]:
        """Weights with no part on this rank have runs too, so that their scalars go on."""

        def history(piece: Piece) -> int:
            return 0 if piece.weight in skipped else id(self.scalars[piece.weight])

        here = [piece for piece in self._of_flat[number] if piece.length]
        elsewhere = sorted((p for p in self._of_flat[number] if not p.length), key=history)
        groups = itertools.chain(*(itertools.groupby(each, history) for each in (here, elsewhere)))
        return [list(run) for key, run in groups if key]


def _span(run: list[Piece]) -> slice:
    return slice(run[0].offset, run[-1].offset + run[-1].length) if run[0].length else slice(0, 0)


def _part(flat: torch.Tensor, span: slice) -> torch.Tensor:
    """Not every kernel takes an empty tensor."""
    return flat[span] if span.stop else flat.new_zeros(1)


def placed(value: Any, name: str, flat: torch.Tensor, optimizer: Any) -> Any:
    """A copy of an entry. torch keeps `step` on the host, unless a kernel reads it."""
    if name == "step" and type(optimizer).__module__.startswith("deepspeed."):
        return int(value)
    if not torch.is_tensor(value):
        return copy.deepcopy(value)
    groups = optimizer.param_groups
    on_the_device = name != "step" or any(g.get("fused") or g.get("capturable") for g in groups)
    return value.to(flat.device if on_the_device else "cpu", copy=True)


def _calls(optimizer: Any, views: list[list[torch.Tensor]]) -> list[list[list[torch.Tensor]]]:
    """DeepSpeed's optimizers may count one step for a whole group, so each call has one run of it.

    https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/ops/adam/fused_adam.py
    """
    if not type(optimizer).__module__.startswith("deepspeed."):
        return [views]
    return [[group[n : n + 1] for group in views] for n in range(max(map(len, views)))]


def split(state: dict[str, Any], of: torch.Tensor) -> tuple[dict[str, torch.Tensor], Scalars]:
    """The entries that have a value for each element, and the others."""
    tensors = {k: v for k, v in state.items() if torch.is_tensor(v) and v.shape == of.shape}
    return tensors, {name: value for name, value in state.items() if name not in tensors}


def _write_back(result: torch.Tensor, place: torch.Tensor) -> None:
    """As a rule the optimizer has worked in place."""
    if len(place) and result.data_ptr() != place.data_ptr():
        place.copy_(result)
