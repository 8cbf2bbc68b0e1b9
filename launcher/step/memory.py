"""Who has the job's memory budget: the newest engine that trains, or calls without gradients."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ..sharding.block import Block
from ..sharding.model import ShardedModel
from ..tuning.budget.free_memory import FreeMemory
from ..tuning.budget.inference_planner import InferencePlanner, Offer
from ..tuning.budget.meter import meter_for
from ..tuning.budget.training_planner import TrainingPlanner


class Memory:
    def __init__(self, planner: Callable[[], TrainingPlanner | None]) -> None:
        self._training_planner = planner
        self.inference_planner: InferencePlanner | None = None
        # Since the last training. One alone gains nothing from weights that are kept.
        self._calls = 0
        # The id of the DataLoader whose end is the end of the run, and whether `generate` runs.
        self._loader: int | None = None
        self._training_loader: int | None = None
        self._is_generating = False

    def start_keeping(
        self,
        budget: int | None,
        offers: Callable[[], list[Offer]],
        model: ShardedModel,
        device: Any,
    ) -> None:
        if self.inference_planner is None:
            self.inference_planner = InferencePlanner(
                FreeMemory(meter_for(model), budget), offers, device
            )

    def is_spent(self) -> bool:
        planner = self._training_planner()
        return bool(planner and any(planner.allocation)) or bool(
            self.inference_planner and self.inference_planner.keeps_any()
        )

    @property
    def is_in_a_run(self) -> bool:
        return bool(self.inference_planner and self.inference_planner.is_in_a_run)

    def before_call_without_gradients(self, offer: Offer, block: Block, inputs: Any) -> None:
        """On all ranks. Inside a micro-batch the call is part of what training has planned for."""
        self._calls += 1
        planner = self._training_planner()
        is_planned = planner is not None and planner.is_planning
        if self.inference_planner and (self._is_generating or (self._calls > 1 and not is_planned)):
            if planner:
                planner.give_back()
            loader = None if block.module.training else _active_loader()
            if self._loader is None and loader != self._training_loader:
                self._loader = loader
            has_an_end = self._is_generating or self._loader is not None
            self.inference_planner.before_call(offer, block, inputs, has_an_end=has_an_end)

    def room_alone(self, block: Block, inputs: Any, held: int, wanted: int) -> int:
        """For one rank in `generate`. It cannot take back what the ranks have kept together."""
        planner = self._training_planner()
        if (
            not self.inference_planner
            or self.inference_planner.is_in_a_run
            or (planner and planner.current)
        ):
            return 0
        room = self.inference_planner.room_for(block, inputs, held=held, wanted=wanted)
        if room is None:
            self.inference_planner.room.measure()
        return int(room or 0)

    @contextlib.contextmanager
    def generating(self, *, together: bool) -> Iterator[None]:
        if not self.inference_planner or self._is_generating:
            yield
            return
        room = self.inference_planner.room
        self._is_generating, room.prompts = True, {}
        try:
            yield
        finally:
            self._is_generating, room.prompts = False, None
            if together and self._loader is None:
                self.end_run()
            elif not self.inference_planner.is_in_a_run:
                room.end()

    def loader_ended(self, loader: Any) -> None:
        if id(loader) == self._loader:
            self.end_run()

    def training_goes_on(self) -> None:
        if self.inference_planner:
            self._training_loader = _active_loader()
            self.end_run()

    def end_run(self) -> None:
        self._calls, self._loader = 0, None
        if self.inference_planner:
            self.inference_planner.end_run()

    def before_a_step(self) -> None:
        """Of any engine. Frozen weights have been planned to stay."""
        self.end_run()
        if planner := self._training_planner():
            planner.before_the_step()

    def give_back(self) -> None:
        """On all ranks, since gradients that are held get reduced."""
        self.end_run()
        if planner := self._training_planner():
            planner.give_back()
        if self.inference_planner:
            self.inference_planner.give_frozen_models(0)


def _active_loader() -> int | None:
    """accelerate knows which of its loaders the script is looping over."""
    state = getattr(sys.modules.get("accelerate.state"), "GradientState", None)
    loader = state().active_dataloader if state and state._shared_state else None
    return None if loader is None else id(loader)
