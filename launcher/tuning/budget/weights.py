"""Which blocks may keep their weights gathered from one use to the next, and at what price."""

import bisect
import itertools
from typing import Any

from ...runtime.zero import full_bytes, is_gathered, max_live_parameters
from ...sharding.lead import Lead
from ...sharding.model import ShardedModel

MOST_LIVE = "_PartitionedParameterCoordinator__max_n_available_params"
# Those weights of a block that an offer concerns.
Unit = list[Any]

# The device always has a block to work on, while the host gathers for the next.
BLOCKS_AHEAD = 2


def elements(unit: Unit) -> int:
    return sum(weight.ds_numel for weight in unit)


def size(unit: Unit) -> int:
    return sum(map(full_bytes, unit))


class Weights:
    def __init__(self, engine: Any, model: ShardedModel, micro_batches: int) -> None:
        config = engine._config.zero_config
        hooks = getattr(engine.optimizer, "parameter_offload", engine.optimizer)
        self.coordinator = hooks.get_param_coordinator()
        sharded = {b: [w for w in b.weights if not w.ds_persist] for b in model.owners()}
        self._blocks = [block for block, unit in sharded.items() if unit]
        self.units = [sharded[block] for block in self._blocks]
        self.are_sharded = bool(self.units)
        total, typed = sum(map(elements, self.units)), engine.config["zero_optimization"]
        # What DeepSpeed keeps from the forward to the backward, once it has traced the model.
        reused = min(total, config.max_reuse_distance)
        self.reused_bytes = sum(map(size, self.units)) * reused // max(total, 1)
        self.gathers = 1 if 2 * total <= config.max_reuse_distance else 2
        self.limit: str | None = None
        self._most_live = getattr(self.coordinator, MOST_LIVE)
        self.count = 0
        largest: Unit = max(self.units, key=size, default=[])
        # Beside the kept weights, a job needs no more than it gathers without a budget.
        ahead = config.prefetch_bucket_size + BLOCKS_AHEAD * elements(largest)
        self._others_live = min(self._most_live, config.max_reuse_distance // 2 + ahead)
        on_gpu = engine.device.type == "cuda"
        model.lead = model.lead or (Lead(BLOCKS_AHEAD * size(largest)) if on_gpu else None)

        # A step changes only the others.
        self._frozen = {w for unit in self.units for w in unit if not w.requires_grad}

        if micro_batches * self.gathers == 1 and not self._frozen:
            self.units = []
        elif self.gathers == 2 and _is_typed(typed, "max_reuse_distance"):
            self.units, self.limit = [], "stage3_max_reuse_distance"
        elif self.coordinator.fast_sharding_for_leaf_module:
            self.units, self.limit = [], "stage3_module_granularity_threshold"
        elif any(weight.nvme_swapper for unit in self.units for weight in unit):
            self.units, self.limit = [], "offload_param"
        elif _is_typed(typed, "max_live_parameters") and total > max_live_parameters(engine.config):
            # The module that is running counts too.
            allowed = max_live_parameters(engine.config) - max(map(elements, self.units))
            totals = itertools.accumulate(map(elements, self.units))
            self.units = self.units[: sum(so_far <= allowed for so_far in totals)]
            self.limit = "stage3_max_live_parameters"
        self.prices = list(map(size, self.units))
        frozen = [size([w for w in unit if w in self._frozen]) for unit in self.units]
        self.frozen_share = sum(frozen) / max(sum(self.prices), 1)
        self._frozen_totals = list(itertools.accumulate(frozen)) if self._frozen else []

    def held_bytes(self) -> int:
        return size([w for unit in self.units[: self.count] for w in unit if is_gathered(w)])

    def frozen_within(self, allowance: float) -> int:
        """How many of the units can keep their frozen weights in so many bytes."""
        return bisect.bisect_right(self._frozen_totals, allowance)

    def kept_frozen(self) -> list[Any]:
        return [w for unit in self.units[: self.count] for w in unit if w in self._frozen]

    def keep(self, count: int) -> None:
        if count != self.count:
            self.count = count
            for number, block in enumerate(self._blocks):
                block.keep_weights(number < count)

    def limit_prefetch(self) -> None:
        """DeepSpeed prefetches a bucket more at each module, also at one that is kept.

        It stops at a number of elements gathered since the forward began, kept or not.
        """
        kept = (weight for unit in self.units[: self.count] for weight in unit)
        to_gather = sum(weight.ds_numel for weight in kept if not is_gathered(weight))
        limit = self._others_live + to_gather if self.count else self._most_live
        setattr(self.coordinator, MOST_LIVE, limit)


def _is_typed(section: dict[str, Any], name: str) -> bool:
    return name in section or f"stage3_{name}" in section
