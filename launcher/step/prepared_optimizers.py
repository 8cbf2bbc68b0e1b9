"""The optimizers that a script passes to `accelerator.prepare` are the ones that run.

Alone, accelerate keeps only the last optimizer and the last scheduler, and leaves a scheduler
that comes without its model as it is, so that it steps at another pace than under DDP.
"""

from typing import Any

import torch

from ..checkpoints.schedules import PASSED_OVER
from ..errors import Refusal
from ..runtime.callers import in_script
from ..runtime.zero import engines
from .accelerate_hooks import MEMBER, stand_for
from .optimizers.kinds import Member
from .optimizers.twins import Composite
from .step import step_of


class PreparedOptimizers:
    def __init__(self, objects: tuple[Any, ...]) -> None:
        optimizers = [item for item in objects if isinstance(item, torch.optim.Optimizer)]
        # A model that is prepared again, with a new optimizer, gets a new engine.
        again = {id(engine): engine.module for engine in engines()} if optimizers else {}
        self._objects = objects = tuple(again.get(id(item), item) for item in objects)
        has_model = any(isinstance(item, torch.nn.Module) for item in objects)
        self._without_a_model = [] if has_model else optimizers
        if has_model and any(MEMBER in vars(optimizer) for optimizer in optimizers):
            raise Refusal(
                f"{in_script('accelerator.prepare')} is given an optimizer that is prepared "
                "already. Prepare a model and its optimizer once, or build a new optimizer."
            )
        are_several = has_model and optimizers[1:]
        self._composite = Composite(list(map(Member, optimizers))) if are_several else None
        schedulers = list(filter(_is_scheduler, objects))
        self._left_to_us = schedulers[:-1] if has_model and not are_several else schedulers

    def as_one(self) -> tuple[Any, ...]:
        """The objects for accelerate. It passes None through."""
        instead: dict[int, Any] = dict.fromkeys(map(id, self._left_to_us))
        for member in self._composite.members if self._composite else ():
            instead[id(member.optimizer)] = self._composite
        return tuple(instead.get(id(item), item) for item in self._objects)

    def hand_out(self, accelerator: Any, prepared: tuple[Any, ...]) -> tuple[Any, ...]:
        own = {id(each): accelerator.prepare_optimizer(each) for each in self._without_a_model}
        own |= self._wrap_the_optimizers(accelerator, prepared)
        for scheduler in self._left_to_us:
            own[id(scheduler)] = wrapper = accelerator.prepare_scheduler(scheduler)
            vars(wrapper)[PASSED_OVER] = True
            if stepped := own.get(id(scheduler.optimizer)):
                wrapper.optimizers = [stepped]
        pairs = zip(self._objects, prepared, strict=True)
        return tuple(own.get(id(item), result) for item, result in pairs)

    def _wrap_the_optimizers(self, accelerator: Any, prepared: tuple[Any, ...]) -> dict[int, Any]:
        """Returns the wrappers of several optimizers, by their ids."""
        newest = accelerator.deepspeed_engine_wrapped
        wrappers = [w for w in accelerator._optimizers if any(w is item for item in prepared)]
        step = step_of(newest.engine) if newest and wrappers else None
        if step is None or wrappers[-1].optimizer is not newest.engine.optimizer:
            return {}
        shared = wrappers[-1]
        if self._composite is None:
            for member in step.members:
                stand_for(member, shared, step)
            return {}
        return {
            id(member.optimizer): stand_for(member, type(shared)(shared.optimizer), step)
            for member in step.members
        }


def _is_scheduler(item: Any) -> bool:
    return isinstance(item, torch.optim.lr_scheduler.LRScheduler)
