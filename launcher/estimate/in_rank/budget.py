"""With a budget, the job falls back on its frugal plan, so that plan's need decides."""

from typing import Any

from ...runs import recorder
from ..observation import Observation
from .patching import answer, around

PACKAGE = ".tuning.budget"


class Frugal:
    def __init__(self) -> None:
        self._training: Any = None
        self._prices: Any = None
        around(f"{PACKAGE}.training", "TrainingPlanner._agree")(self._buy_nothing)
        around(f"{PACKAGE}.training", "TrainingPlanner._record")(self._note_prices)
        answer(f"{PACKAGE}.room", "Room.for_call", 0)

    def _buy_nothing(self, original: Any, _: Any, args: Any, kwargs: Any) -> Any:
        return original(type(args[0])(), 0.0)

    def _note_prices(self, original: Any, training: Any, args: Any, kwargs: Any) -> None:
        self._training_planner = training
        if self._prices is None or sum(args[0].activations) >= sum(self._prices.activations):
            self._prices = args[0]
        original(*args, **kwargs)

    def describe(self, seen: Observation) -> None:
        """What the rest would buy, for the largest batch."""
        from ...tuning.budget.allocation import best_first, choose
        from ...tuning.budget.meter import MARGIN, OVERHEAD

        if not (training := self._training) or not recorder.record.budget:
            return
        need = max(
            seen.moments[name].reserved for name in ("forward", "backward") if name in seen.moments
        )
        room = (training.limit * (1 - MARGIN) - training.largest - need) / (1 + OVERHEAD)
        order = best_first(1, float("inf"), training.micro_batches, 2)
        allocation = choose(max(room, 0), self._prices, order)
        columns = recorder.record.budget.spent, allocation, self._prices.of(allocation)
        seen.budget_limit = training.limit
        seen.bought = [
            spent.model_copy(update={"count": count, "bytes": int(size)})
            for spent, count, size in zip(*columns, strict=True)
        ]
