"""ZeRO trains only the weights that were there, and not frozen, when it built the engine."""

from typing import Any

from ..errors import Refusal
from ..runtime.callers import in_script
from ..runtime.zero import name_of, weights_of
from ..sharding.weight import record_of


def frozen_in(optimizer: Any) -> list[Any]:
    """Ask before the engine is built."""
    return [weight for weight in weights_of(optimizer) if not weight.requires_grad]


def added_too_late(weight: Any) -> Refusal:
    return Refusal(
        f"{in_script('The model')} has {name_of(weight)}, which was added after DeepSpeed built "
        "the engine, so ZeRO neither shards it nor averages its gradients. Add or replace modules "
        "before accelerator.prepare, Trainer.train or deepspeed.initialize."
    )


class Added:
    """Below stage 3 a new weight does no harm, until the script trains it on each rank apart."""

    def __init__(self) -> None:
        self._versions: dict[Any, int] = {}

    def refuse(self, engine: Any) -> None:
        for weight in engine.module.parameters():
            if record_of(weight) is None and not hasattr(weight, "ds_id"):
                is_trained = self._versions.setdefault(weight, weight._version) != weight._version
                if engine.zero_optimization_stage() == 3 or (is_trained and weight.requires_grad):
                    raise added_too_late(weight)


class LeftOut:
    def __init__(self, frozen: list[Any]) -> None:
        self._frozen = frozen
        self._groups: dict[Any, int] = {}

    def watch(self, optimizers: list[Any]) -> None:
        self._groups = {optimizer: len(optimizer.param_groups) for optimizer in optimizers}

    def refuse_new_weights(self) -> None:
        unfrozen = next((weight for weight in self._frozen if weight.requires_grad), None)
        have_changed = any(len(each.param_groups) != count for each, count in self._groups.items())
        if unfrozen is not None or have_changed:
            what = "other groups of weights" if unfrozen is None else name_of(unfrozen)
            raise Refusal(
                f"{in_script('The backward')} is meant to train {what}, but DeepSpeed has "
                "built the engine otherwise. Leave such weights trainable from the start, in an "
                "optimizer group of their own, and keep its lr at 0 until they are to train."
            )
