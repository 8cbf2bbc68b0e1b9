"""Keep weights gathered from one call without gradients to the next. One for the job.

A *run* is a `generate`, or calls with no training between them. Before each call of a run the ranks
vote on the bytes that may stay, so weights make way as a cache grows. Outside a run, frozen models
have what training leaves over.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ...runs import clock
from ...runtime import ranks
from ...sharding.block import Block
from .free_memory import FreeMemory
from .weights import Weights

# A cache is extended a layer at a time, and attention may repeat that layer's heads this often.
LAYER_COPIES = 10


@dataclass(eq=False)
class Offer:
    """An engine's weights."""

    weights: Weights
    is_frozen: bool


class InferencePlanner:
    def __init__(self, room: FreeMemory, offers: Callable[[], list[Offer]], device: Any) -> None:
        self.room, self._offers, self._device = room, offers, device
        # Those of the models that the run has called.
        self._of_run: list[Offer] = []
        self._for_frozen = 0

    @property
    def is_in_a_run(self) -> bool:
        return bool(self._of_run)

    def keeps_any(self) -> bool:
        return any(offer.weights.count for offer in self._offers())

    def held_bytes(self) -> int:
        return sum(offer.weights.held_bytes() for offer in self._offers())

    def before_call(self, offer: Offer, block: Block, inputs: Any, *, has_an_end: bool) -> None:
        """A collective. If no end of the run is in sight, half the room is left to the script."""
        if offer not in self._of_run:
            self._of_run.append(offer)
        wanted = sum(sum(each.weights.prices) for each in self._of_run)
        held = self.held_bytes()
        own = self.room_for(block, inputs, held=held, wanted=wanted * (1 if has_an_end else 2))
        with clock.phase(clock.WAITING):
            [room] = ranks.vote([float(own or 0) / (1 if has_an_end else 2)], device=self._device)
        frozen = [each for each in self._frozen() if each not in self._of_run]
        self._share(room, self._of_run + frozen)
        if own is None:
            self.room.measure()
        elif self.held_bytes() < held:
            self.room.meter.shrink()
        offer.weights.limit_prefetch()

    def room_for(self, block: Block, inputs: Any, *, held: int, wanted: int) -> float | None:
        """An evaluation's results are joined by copying all of them."""
        is_generating = self.room.prompts is not None
        share = LAYER_COPIES / max(len(block.model.repeated), 1) if is_generating else 1
        return self.room.for_call(block.use, inputs, held=held, wanted=wanted, growth_share=share)

    def end_run(self) -> None:
        if self._of_run:
            self._of_run = []
            self.room.end()
            self.give_frozen_models(self._for_frozen)

    def give_frozen_models(self, allowance: int) -> None:
        self._for_frozen = allowance
        if not self._of_run:
            self._share(allowance, self._frozen())

    def _frozen(self) -> list[Offer]:
        return [offer for offer in self._offers() if offer.is_frozen]

    def _share(self, allowance: float, takers: list[Offer]) -> None:
        counts = dict.fromkeys(self._offers(), 0)
        for offer in takers:
            prices = offer.weights.prices
            counts[offer] = sum(total <= allowance for total in itertools.accumulate(prices))
            allowance -= sum(prices[: counts[offer]])
        for offer, count in counts.items():
            if count != offer.weights.count:
                offer.weights.keep(count)
                offer.weights.limit_prefetch()
