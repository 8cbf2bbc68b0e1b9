"""One engine's gradients, from a step's last backward to the next step's first.

They stay where ZeRO has put them. A change is made to each rank's piece, and a script that wants a
whole gradient gets a copy. All values here are free of the loss scale.
"""

import contextlib
import enum
import itertools
import math
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ..errors import Refusal
from ..runtime import ranks
from ..runtime.callers import in_script
from ..runtime.seams import changed
from ..runtime.zero import NEGLIGIBLE, NotPickled, full_shape, name_of
from ..sharding import streams
from ..sharding.layout import Layout
from ..sharding.weight import RECORD
from . import gradient_norms, quorum, shard_server, side_stream
from .rank_rendezvous import all_come

# On each weight that it has a gradient for.
STORE = "_mylaunch_gradients"
_numbers = itertools.count()


class Phase(enum.Enum):
    EMPTY = enum.auto()
    ACCUMULATING = enum.auto()
    COMPLETE = enum.auto()
    # The step has used them up. Only their norms are left.
    STEPPED = enum.auto()


class Gradients(NotPickled):
    def __init__(self, layout: Layout, device: torch.device) -> None:
        self.layout, self.device, self.phase = layout, device, Phase.EMPTY
        self.weights = list(layout.pieces)
        self.index = {weight: number for number, weight in enumerate(self.weights)}
        self._records = [vars(weight)[RECORD] for weight in self.weights]
        for weight in self.weights:
            vars(weight)[STORE] = self
        # Without a hook of ZeRO's, as in a leaf of the user's, no weight is seen to be unused.
        self._unseen = [not weight._post_accumulate_grad_hooks for weight in self.weights]
        # How often they have been complete, and how often they have changed in any way.
        self.window = self._version = 0
        # Under accelerate they are the script's to drop, and it expects them after any backward.
        self.are_the_scripts = False
        self.on_read: Callable[[], None] = lambda: None
        self.on_clamp: Callable[[], Any] = lambda: None
        # In plain torch these would still have the gradient that a step has used up here.
        self._used_up: set[Any] = set()
        # Whether a step keeps a copy for the next backward. The first does, if that is negligible.
        self._keeps_a_copy = (
            sum(math.prod(full_shape(w)) for w in self.weights) <= NEGLIGIBLE * layout.ranks
        )
        self._script_adds = False
        self._overflow: torch.Tensor | None = None
        self._are_hidden = False
        # What `weight.grad` gives in this window, and the whole copies that the script still holds.
        self.tensors: dict[Any, torch.Tensor] = {}
        self._wholes: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        # A factor of all gradients, which the step can apply at no cost.
        self.factor: torch.Tensor | None = None
        self._dropped: set[Any] = set()
        self._dropped_when_scaled = 0
        self._edited: dict[Any, None] = {}
        self._carried: dict[Any, torch.Tensor] = {}
        self._norms: dict[float, torch.Tensor] = {}
        self._stale: set[Any] = set()
        self._use_by_any_rank: Any = None
        self._unused: set[Any] | None = None
        self._name = f"gradients/{next(_numbers)}"
        shard_server.sources[self._name] = self

    def before_backward(self) -> None:
        if self.phase is Phase.COMPLETE:
            self._reopen()
        if self.phase is Phase.STEPPED and self._carried:
            self._used_up -= self._carried.keys()
            self._script_adds = True
            tell_of_a_sum()
            for weight in self._carried:
                vars(weight)[RECORD].got_gradient = True
        if self.phase is not Phase.ACCUMULATING:  # the script may have read or changed them
            streams.follow_the_current(self.layout.optimizer)
        self.phase, self._dropped = Phase.ACCUMULATING, set()

    def _reopen(self) -> None:
        """The script has left out the step. The gradients that it has kept are added to."""
        is_changed = self._dropped or self._edited or self.factor is not None
        if not is_changed and self.layout.adds_to_finished_gradients:
            return
        self._await_readers()
        kept = [weight for weight in self.weights if weight not in self._dropped]
        self._carried = {weight: self.piece(weight).clone() for weight in kept}
        for weight in self._dropped:
            vars(weight)[RECORD].got_gradient = False
        self._version += 1
        self.layout.drop_gradients()

    def complete(self) -> None:
        """A collective. The norms are taken now, so that any rank can read them alone."""
        self.phase, self.window, self.factor = Phase.COMPLETE, self.window + 1, None
        self._dropped, self._edited, self.tensors = set(), {}, {}
        self._wholes.clear()
        while self._carried:
            weight, earlier = self._carried.popitem()
            self._put(weight, self.piece(weight) + earlier)
        pairs = zip(self._records, self._unseen, strict=True)
        used = [record.got_gradient or unseen for record, unseen in pairs]
        own_use = torch.tensor(used, dtype=torch.float64).to(self.device, non_blocking=True)
        both = gradient_norms.over_ranks(torch.stack([self._own_norms(2), own_use]), 2, self.layout)
        self._norms, self._stale = {2: both[0].float()}, set()
        if getattr(self.layout.optimizer, "dynamic_loss_scale", False):
            self._overflow = ~both[0].isfinite().all()
        # As a rule this rank has used all weights, and then it need not wait for the device.
        self._use_by_any_rank, self._unused = both[1], set() if all(used) else None
        self._changed()

    def before_step(self) -> None:
        """A collective. DeepSpeed's norm must not count what the script has dropped."""
        if self._dropped:
            self._await_readers()
            for weight in self._dropped:
                self._put(weight, torch.zeros_like(self.piece(weight)))
        if self._edited and self.has_overflowed():
            for weight in self.weights:
                self._put(weight, torch.full_like(self.piece(weight), torch.inf))
        if self._edited:
            self.layout.gradients_changed([self.layout.pieces[w] for w in self._edited])

    def has_overflowed(self) -> bool:
        """In the backward. As with a GradScaler, a later edit does not hide it."""
        return self._overflow is not None and bool(self._overflow)

    def copy_for_the_next_step(self) -> None:
        """Before a step that the script takes. It may not drop them, and the step uses them up."""
        if self._keeps_a_copy or self._script_adds:
            copies = {w: self.piece(w).clone() for w in self.weights if self.has(w)}
            self._carried = copies | self._carried
        self._keeps_a_copy = False

    def left_by_the_optimizer(self, weight: Any, piece: Callable[[], torch.Tensor] | None) -> None:
        """An optimizer's own code may change a gradient, or drop it."""
        if piece is None:
            self.drop(weight)
        elif self._keeps_a_copy or self._script_adds or weight in self._carried:
            self._carried[weight] = piece().to(self.device)

    def stepped(self, *, stay: bool) -> None:
        """They `stay` until the script drops them, unless the step is one that does so too."""
        self.phase = Phase.STEPPED
        self._used_up = set(self.weights) - self.absent() if stay else set()
        self._carried = self._carried if stay else {}
        self._version += 1
        self._wholes.clear()
        for record in self._records:
            record.got_gradient = False

    def forget_the_stepped(self) -> None:
        if self.phase is Phase.STEPPED and not self._used_up:
            self.phase = Phase.EMPTY

    def are_left(self, weights: list[Any]) -> bool:
        """Whether one of these would have a gradient in plain torch, though it has none here."""
        is_zeroed = (vars(weight)[RECORD].got_gradient for weight in weights)
        return not self._used_up.isdisjoint(weights) or any(is_zeroed)

    def require_whole_sums(self, weights: list[Any]) -> None:
        if self._used_up and not self._used_up.isdisjoint(weights):
            raise Refusal(
                f"{in_script('The script')} has not dropped the last step's gradients. Plain "
                "torch would add to them, and ZeRO has used them up. Call optimizer.zero_grad() "
                "after each step."
            )

    def without_values(self) -> Refusal:
        if self.phase is Phase.ACCUMULATING:
            return between_micro_batches("A use of weight.grad")
        return Refusal(
            f"{in_script('The script')} uses a gradient that a step, a later backward or an "
            "assignment has used up. Use it before that, or keep a copy: weight.grad.clone()."
        )

    def fingerprint(self) -> int:
        """Ranks that have changed or dropped different gradients get different numbers."""
        changed = [sorted(map(self.index.__getitem__, s)) for s in (self._edited, self._dropped)]
        return hash((*map(tuple, changed), self.factor is None))

    @property
    def are_shown(self) -> bool:
        is_absent = self.phase is Phase.ACCUMULATING and not self.are_the_scripts
        return not (self.phase is Phase.EMPTY or is_absent or self._are_hidden)

    def hidden(self) -> contextlib.AbstractContextManager[None]:
        """For DeepSpeed's own code."""
        return changed(self, "_are_hidden", True)

    def are_all(self, weights: list[Any]) -> bool:
        """Whether these weights, which have gradients, are all that do, and each comes once."""
        return len(set(weights)) == len(weights) == len(self.weights) - len(self.absent())

    def has(self, weight: Any) -> bool:
        if self.phase is Phase.ACCUMULATING:
            return True
        return weight not in self._dropped and weight not in self._unused_by_all()

    def absent(self) -> set[Any]:
        """In plain torch these would have no gradient, and the optimizer would leave them alone."""
        return self._dropped | self._unused_by_all()

    def are_all_dropped(self) -> bool:
        return bool(self._dropped) and len(self.absent()) == len(self.weights)

    def drop(self, weight: Any) -> None:
        if self.phase is Phase.ACCUMULATING:
            raise between_micro_batches("zero_grad()")
        self._dropped.add(weight)
        self._carried.pop(weight, None)
        self._used_up.discard(weight)
        if self.phase is Phase.STEPPED:
            vars(weight)[RECORD].got_gradient = False

    def zeroed(self, weight: Any) -> None:
        """Zeros count as a gradient in the next step, also if no backward adds to them."""
        self._used_up.discard(weight)
        self._carried.pop(weight, None)
        vars(weight)[RECORD].got_gradient |= self.are_the_scripts

    def _unused_by_all(self) -> set[Any]:
        if self._unused is None:
            pairs = zip(self.weights, self._use_by_any_rank.tolist(), strict=True)
            self._unused = {weight for weight, use in pairs if not use}
        return self._unused

    def norms(self, weights: list[Any], order: float) -> torch.Tensor | None:
        """None if they need the other ranks, and those do not come."""
        if self.phase is Phase.ACCUMULATING:
            raise self.without_values()
        is_known = order in self._norms and self._stale.isdisjoint(weights)
        if not is_known and self.phase is Phase.COMPLETE:
            if not quorum.all_come_soon(f"norms/{order}"):
                return None
            self.measure(order)
        elif not is_known:
            return None
        found = self._norms[order]
        if len(weights) == 1:
            found = found[self.index[weights[0]]][None]
        elif not len(weights) == len(set(weights)) == len(found):
            numbers = torch.tensor([self.index[weight] for weight in weights])
            found = found[numbers.to(self.device, non_blocking=True)]
        return found.clone() if self.factor is None else found * self.factor

    def measure(self, order: float) -> None:
        """A collective."""
        if self._stale:
            self._norms, self._stale = {}, set()
        self._norms[order] = gradient_norms.over_ranks(
            self._own_norms(order), order, self.layout
        ).float()

    def total_norm(self) -> torch.Tensor:
        """A collective, if gradients have changed."""
        if self._stale or 2 not in self._norms:
            self.measure(2)
        kept = [weight for weight in self.weights if weight not in self._dropped]
        found = self.norms(kept, 2) if kept else None
        return torch.zeros((), device=self.device) if found is None else found.norm()

    def _own_norms(self, order: float) -> torch.Tensor:
        if order == 2 and self.layout.is_offloaded and not self._edited:
            own = gradient_norms.as_noted(self.layout, self.device)
        else:
            pieces = self.layout.gradients(list(self.layout.pieces.values()))
            own = gradient_norms.of_pieces(pieces, order, self.device)
        return own / self.layout.loss_scale

    def piece(self, weight: Any) -> torch.Tensor:
        """This rank's piece. It may be ZeRO's own memory."""
        return self._as_shown(self._raw(weight).reshape(-1))

    def whole(self, weight: Any) -> torch.Tensor:
        if (whole := self.held_whole(weight)) is not None:
            return whole
        self.require_whole_sums([weight])
        self.on_read()
        piece = self.layout.pieces[weight]
        with torch.inference_mode(False):
            if quorum.all_come_soon(f"gradient/{self.index[weight]}"):
                # A sum of pieces and zeros, since below stage 3 the pieces have any length.
                raw = self._raw(weight)
                flat = torch.zeros(
                    sum(n for _, n in piece.ranges), dtype=dtype_of(weight), device=self.device
                )
                piece.of(flat).copy_(raw.reshape(-1))
                torch.distributed.all_reduce(flat, group=self.layout.group)
            else:
                flat = self._fetch_alone(weight)
            whole = self._as_shown(flat).to(dtype_of(weight)).view(full_shape(weight)).detach()
        self._wholes[self.index[weight]] = whole
        return whole

    def held_whole(self, weight: Any) -> torch.Tensor | None:
        return self._wholes.get(self.index[weight])

    def _fetch_alone(self, weight: Any) -> torch.Tensor:
        lengths = [length for _, length in self.layout.pieces[weight].ranges]
        flat = shard_server.current().fetch_pieces(
            self._name, self.index[weight], self._version, lengths
        )
        if flat is None:
            raise Refusal(
                f"{in_script('One rank alone')} reads the gradient of {name_of(weight)}, which the "
                "other ranks have changed since. Read it on all ranks, or follow the reads with a "
                "barrier, such as accelerator.wait_for_everyone()."
            )
        return flat

    def has_reached(self, version: int) -> bool:
        return self._version >= version

    def piece_for_a_reader(self, number: int, version: int) -> torch.Tensor | None:
        """On the thread that serves. None if this rank has gone on and changed the gradients."""
        if self._version != version:
            return None
        with side_stream.entered(self.device):
            piece = self._raw(self.weights[number]).reshape(-1).to("cpu", torch.float32, copy=True)
        return piece if self._version == version else None

    def edit(self, weight: Any, change: Callable[[torch.Tensor], Any]) -> None:
        """`change` works in place on this rank's piece."""
        self._begin_edit(weight)
        piece = self.piece(weight)
        change(piece)
        self._put(weight, piece)
        self._changed()

    def assign(self, weight: Any, whole: torch.Tensor) -> None:
        own = self.layout.pieces[weight].of(whole.detach()).clone()
        self._begin_edit(weight)
        self._put(weight, own)
        self._dropped.discard(weight)
        self._unused_by_all().discard(weight)
        vars(weight)[RECORD].got_gradient = True
        if self.held_whole(weight) is not whole:
            self._wholes.pop(self.index[weight], None)
        self._changed()

    def scale_all(self, factor: torch.Tensor) -> None:
        self.factor = factor if self.factor is None else self.factor * factor
        self._dropped_when_scaled = len(self._dropped)
        for whole in self._wholes.values():
            whole.mul_(factor)

    def is_as_when_scaled(self) -> bool:
        """An edit applies the factor first, so only a gradient can have been dropped since."""
        return self._dropped_when_scaled == len(self._dropped)

    def apply_factor(self) -> None:
        """On all ranks."""
        if self.factor is None:
            return
        self._await_readers()
        factor, self.factor = self.factor, None
        pieces = self.layout.gradients(list(self.layout.pieces.values()))
        self._version += 1
        torch._foreach_mul_(pieces, factor.to(pieces[0].device))
        self._norms = {order: found * factor for order, found in self._norms.items()}
        self._edited = dict.fromkeys(self.weights)
        self._changed()

    def changed_through_deepspeed(self) -> None:
        self._edited, self._stale = dict.fromkeys(self.weights), set(self.weights)
        self._wholes.clear()
        self._changed()

    def _begin_edit(self, weight: Any) -> None:
        """The first edit waits for a rank that still reads alone."""
        if not self._edited and self.layout.ranks > 1 and not all_come(f"edit/{self.window}"):
            raise Refusal(
                f"{in_script('A write')} changes the gradient of {name_of(weight)} on only some "
                "ranks. ZeRO keeps one gradient for all: change it on all ranks."
            )
        self.apply_factor()
        self._version += 1
        self._stale.add(weight)

    def _await_readers(self) -> None:
        ranks.vote([0], device=self.device, group=self.layout.group)

    def _changed(self) -> None:
        side_stream.note_write()
        self._version += 1

    def _raw(self, weight: Any) -> torch.Tensor:
        return self.layout.gradients([self.layout.pieces[weight]])[0].detach()

    def _as_shown(self, raw: torch.Tensor) -> torch.Tensor:
        raw, scale = raw.to(self.device), self.layout.loss_scale
        if self.factor is not None:
            return raw.float() * (self.factor / scale)
        return raw if scale == 1 else raw.float() / scale

    def _put(self, weight: Any, piece: torch.Tensor) -> None:
        raw, scale = self._raw(weight), self.layout.loss_scale
        raw.copy_((piece if scale == 1 else piece.float() * scale).view(raw.shape))
        self._edited[weight] = None


def tell_of_a_sum() -> None:
    ranks.tell(
        "The script has not dropped the last step's gradients, so they are added to, as in plain "
        "torch. DeepSpeed alone would drop them. For that, call optimizer.zero_grad()."
    )


def between_micro_batches(what: str) -> Refusal:
    return Refusal(
        f"{in_script(what)} comes between two micro-batches of a step, where ZeRO has no whole "
        "gradients. Put it under `if accelerator.sync_gradients:`."
    )


def dtype_of(weight: Any) -> torch.dtype:
    """Without the loss scale, a gradient would underflow in fp16."""
    return torch.float32 if weight.dtype == torch.float16 else weight.dtype
