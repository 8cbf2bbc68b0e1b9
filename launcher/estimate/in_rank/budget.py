"""A job can do without what its budget keeps, so the need without that decides."""

from typing import Any

from ...runs import recorder
from ...runtime.seams import answers, wraps
from ...tuning.budget import free_memory, training_planner
from ...tuning.budget.allocation import Allocation, Prices, best_first, choose
from ...tuning.budget.meter import MARGIN, OVERHEAD
from ..observation import Observation

# The planner, and its prices for the largest batch.
_largest: list[tuple[Any, Prices]] = []
answers(__name__, free_memory.__name__, "FreeMemory.for_call", 0)


@wraps(training_planner.__name__, "TrainingPlanner._agree")
def keep_nothing(original: Any, planner: Any, *_: Any) -> Any:
    return original(planner, Allocation(), 0.0, 0.0, 0)


@wraps(training_planner.__name__, "TrainingPlanner._record", "prices")
def note_prices(original: Any, planner: Any, prices: Prices, *args: Any) -> None:
    if not _largest or sum(prices.activations) >= sum(_largest[0][1].activations):
        _largest[:] = [(planner, prices)]
    original(planner, prices, *args)


def describe(seen: Observation) -> None:
    """What the spare memory would be used for."""
    if not (_largest and recorder.record.budget):
        return
    [(planner, prices)] = _largest
    need = max(seen.moments[n].reserved for n in ("forward", "backward") if n in seen.moments)
    room = (planner.limit * (1 - MARGIN) - planner.largest - need) / (1 + OVERHEAD)
    allocation = choose(max(room, 0), prices, best_first(1, float("inf"), planner.micro_batches, 2))
    columns = recorder.record.budget.spent, allocation, prices.of(allocation)
    seen.budget_limit = planner.limit
    seen.kept = [
        spent.model_copy(update={"count": count, "bytes": int(size)})
        for spent, count, size in zip(*columns, strict=True)
    ]
