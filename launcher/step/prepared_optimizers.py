"""The optimizers that a script passes to `accelerator.prepare` are the ones that run.

Alone, accelerate keeps only the last optimizer and the last scheduler.
"""

from typing import Any

import torch

from ..errors import Refusal
from ..runtime.callers import in_script
from ..runtime.zero import engines, weights_of
from .accelerate_hooks import MEMBER, stand_for
from .optimizers.kinds import Member
from .optimizers.twins import Composite
from .step import step_of


def _refuse_one_without_its_model(optimizers: list[Any]) -> None:
    taken = {weight for engine in engines() for weight in engine.module.parameters()}
    if any(weight in taken for optimizer in optimizers for weight in weights_of(optimizer)):
        raise Refusal(
            f"{in_script('accelerator.prepare')} has an optimizer without its model, so DeepSpeed "
            "would never step it. Pass both in one call."
        )


class PreparedOptimizers:
    def __init__(self, objects: tuple[Any, ...]) -> None:
        self._objects = objects
        optimizers = [item for item in objects if isinstance(item, torch.optim.Optimizer)]
        has_model = any(isinstance(item, torch.nn.Module) for item in objects)
        if optimizers and not has_model:
            _refuse_one_without_its_model(optimizers)
        if has_model and any(MEMBER in vars(optimizer) for optimizer in optimizers):
            raise Refusal(
                f"{in_script('accelerator.prepare')} is given an optimizer that is prepared "
                "already. Prepare a model and its optimizer once, or build a new optimizer."
            )
        are_several = has_model and optimizers[1:]
        self._composite = Composite(list(map(Member, optimizers))) if are_several else None

    def as_one(self) -> tuple[Any, ...]:
        """The objects for accelerate. It passes None through."""
        if self._composite is None:
            return self._objects
        return tuple(
            self._composite
            if isinstance(item, torch.optim.Optimizer)
            else None
            if _is_scheduler(item)
            else item
            for item in self._objects
        )

    def hand_out(self, accelerator: Any, prepared: tuple[Any, ...]) -> tuple[Any, ...]:
        from accelerate.scheduler import AcceleratedScheduler

        newest = accelerator.deepspeed_engine_wrapped
        wrappers = [w for w in accelerator._optimizers if any(w is item for item in prepared)]
        step = step_of(newest.engine) if newest and wrappers else None
        if step is None or wrappers[-1].optimizer is not newest.engine.optimizer:
            return prepared
        shared = wrappers[-1]
        if self._composite is None:
            for member in step.members:
                stand_for(member, shared, step)
            return prepared
        own = {
            id(member.optimizer): stand_for(member, type(shared)(shared.optimizer), step)
            for member in step.members
        }
        for scheduler in filter(_is_scheduler, self._objects):
            own[id(scheduler)] = AcceleratedScheduler(
                scheduler,
                own.get(id(scheduler.optimizer), shared),
                step_with_optimizer=accelerator.step_scheduler_with_optimizer,
                split_batches=accelerator.split_batches,
            )
            accelerator._schedulers.append(own[id(scheduler)])
        pairs = zip(self._objects, prepared, strict=True)
        return tuple(own.get(id(item), result) for item, result in pairs)


def _is_scheduler(item: Any) -> bool:
    return isinstance(item, torch.optim.lr_scheduler.LRScheduler)
