"""One engine's budget: measure, agree with the other ranks, spend, and give back."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ... import console
from ...runs import clock, compiles, recorder
from ...runs.records import Budget, Spent
from ...runtime import ranks
from ...runtime.zero import OPTIMIZER, Module, full_bytes, splits_the_model
from ...sharding import check
from ...sharding.model import ShardedModel
from ..head import Head
from ..padding.tokens import MASK
from .activations import Activations
from .allocation import Allocation, Prices, best_first, choose
from .forecast import Forecast, Measurement, Sizes, growth, sizes_of
from .gradients import Gradients
from .inference_planner import InferencePlanner
from .meter import LIMIT_SECONDS, MARGIN, OVERHEAD, SAFE_SHARE, limit_of, meter_for
from .overrun import Overrun
from .weights import Weights

# A measurement that may be too high is made again, so many times at most.
MOST_REPEATS = 3
# A micro-batch with more forwards than this has an evaluation or `generate` in it.
MOST_FORWARDS = 8
# If the memory in use at the start of a step grows by this share, a model has been added.
REMEASURE_GROWTH = 0.1
# Among the sizes of a call's inputs: how many of its positions are computed.
TOKENS = "computed tokens"


@dataclass
class MicroBatch:
    """From a forward that needs gradients to the next such after a backward, or to the step."""

    base: int
    compile_seconds: float
    sizes: Sizes = field(default_factory=dict)
    forwards: Counter[Hashable] = field(default_factory=Counter)
    is_measured: bool = False
    had_backward: bool = False


def why_not(engine: Any, model: ShardedModel) -> str | None:
    """Ends the sentence "memory_budget is not spent"."""
    if not model.repeated:
        return "when the whole model is compiled as one"
    if splits_the_model(engine) or engine.pipeline_parallelism:
        return "under tensor, pipeline or expert parallelism"
    if engine.zero_optimization_partition_weights() and engine.basic_optimizer is not None:
        optimizer = engine.optimizer
        if type(optimizer).__name__ != OPTIMIZER or optimizer.zenflow:
            return f"with ZenFlow, or with {type(optimizer).__name__}"
    return None if ranks.device_type() in ("cpu", "cuda") else "on this kind of device"


class TrainingPlanner:
    def __init__(
        self,
        engine: Any,
        model: ShardedModel,
        kinds: Mapping[Module, Hashable],
        head: Head | None,
        budget: int | None,
    ) -> None:
        """`kinds` gives each repeated module's kind. A `budget` of None is `auto`."""
        self.budget, self.device, self._model, self._head = budget, engine.device, model, head
        self.micro_batches = engine.gradient_accumulation_steps()
        self._blocks = list(kinds)
        self._trained = [weight for weight in engine.module.parameters() if weight.requires_grad]
        # Freed memory lies in pieces, so in time the largest tensor finds none that it fits in.
        self.largest = max(map(full_bytes, engine.module.parameters()), default=0)
        self.weights = self.gradients = None
        # Below stage 3 a recompute has no collective, unless ranks share a sequence.
        is_sharded = engine.zero_optimization_partition_weights() and ranks.world_size() > 1
        self.votes = is_sharded or bool(engine.mpu)
        if is_sharded:
            self.weights = Weights(engine, model, self.micro_batches)
            self.gradients = Gradients(engine, model, self.micro_batches)
        self.meter = meter_for(model)
        # Frozen models' weights get what is left over, and stay gathered through the step.
        self.inference_planner: InferencePlanner | None = None
        self._peak_of_a_step: int | None = None
        # That peak is final once it also has what the script does between two steps.
        self._watches_the_gap = False
        # How many blocks keep their frozen weights through the next step.
        self._through_the_step = 0
        self.activations = Activations(kinds, self.meter)
        for module in self.activations.kinds:
            model.blocks[module].activations = self.activations
            model.blocks[module].add_hooks()
        self.allocation = Allocation()
        self.current: MicroBatch | None = None
        self.has_stepped = self.has_warned = self.must_measure = self._has_spent = False
        self._begins_a_step = True
        # The sizes of the step's later micro-batches, and for how many the ranks have voted.
        self._announced: list[Sizes] = []
        self._agreed_ahead = 0
        self.measure_anew()
        self.limit, self._limit_at, self._base, self._overrun = 0, 0.0, 0, Overrun()
        self._order = best_first(1, float("inf"), self.micro_batches, 2)

    def close(self) -> None:
        """A newer engine takes the budget."""
        self.give_back()
        for block in self._model.repeated:
            block.activations = None

    def announce(self, batches: list[Any]) -> None:
        """The step's micro-batches, each of which is going to be the model's arguments."""
        self._announced = [sizes_of(batch, ()) for batch in batches[1:]]

    def before_forward(self, model: Module, inputs: Any, tokens: int | None) -> None:
        """Of its own model, or of another whose weights are sharded. It computes `tokens`."""
        is_own = model is self._model.root.module
        trains = is_own and torch.is_grad_enabled()
        # Where no weight needs a gather, one rank may evaluate alone, and must not wait.
        could_be_alone = is_own and self.weights and not self.weights.are_sharded
        if not could_be_alone or (trains and model.training):
            self._plan(model, inputs, tokens, trains=trains)
        if is_own and self.weights:
            self.weights.limit_prefetch()

    def _plan(self, model: Module, inputs: Any, tokens: int | None, *, trains: bool) -> None:
        begins = trains and (self.current is None or self.current.had_backward)
        if begins:
            self._end_micro_batch()
            self.activations.look_for_checkpoints()
        if not (self._has_offers() or self.to_measure):
            return
        if begins:
            self.current = self._begin_micro_batch()
            self.forecast = self._forecasts[self._conditions(model)]
        batch = self.current
        if batch is None:
            self._spend(Allocation(), {})  # nothing says what this call needs
            return
        caller = id(model), torch.is_grad_enabled()
        batch.forwards[caller] += 1
        if batch.forwards.total() <= MOST_FORWARDS:
            key = caller, batch.forwards[caller]
            batch.sizes |= sizes_of(inputs, key) | ({(*key, TOKENS): (tokens, 1)} if tokens else {})
        if begins and self._agreed_ahead:
            self._agreed_ahead -= 1
            self._spend(self.allocation, batch.sizes)
        elif (
            begins
            or any(self.allocation)
            or (self.votes and self.inference_planner and self.inference_planner.keeps_any())
        ):
            self._decide(batch, begins=begins)

    @property
    def is_planning(self) -> bool:
        """Whether a micro-batch is in progress, with few enough forwards to be forecast."""
        return self.current is not None and self.current.forwards.total() <= MOST_FORWARDS

    def after_backward(self) -> None:
        if self.current:
            self.current.had_backward = True

    def give_back(self) -> None:
        """A collective, if gradients are held."""
        self._end_micro_batch()
        self._agreed_ahead = 0
        self._spend(Allocation(), {})

    def before_the_step(self) -> list[Any]:
        """A collective. Gives back all but the frozen weights that it returns."""
        self._end_micro_batch()
        self._agreed_ahead, self._announced = 0, []
        self._spend(Allocation(min(self._through_the_step, self.allocation.weights)), {})
        return self.weights.kept_frozen() if self.weights else []

    def stepped(self, *, skipped: bool) -> None:
        """The optimizer's state exists only after a step that did not overflow."""
        self.has_stepped |= not skipped
        self._begins_a_step = True
        if self._peak_of_a_step is None and not (skipped or self._has_spent):
            self._peak_of_a_step, self._watches_the_gap = self.meter.peak(), True
        if self._has_spent or self._overrun.bytes:
            over = self.meter.footprint() - self.limit
            if self.meter.has_run_short():
                over = max(over, int(self.meter.capacity() * (1 - SAFE_SHARE)))
            if over > 0 and self._has_spent:
                self._overrun.exceeded(over)
                self.meter.shrink()
            else:
                self._overrun.had_spare(int(-over - self.limit * MARGIN))
        self._has_spent = False

    def measure_anew(self) -> None:
        """Two micro-batches, so that one has the script's work between two in it."""
        self._forecasts: defaultdict[Hashable, Forecast] = defaultdict(Forecast)
        self.forecast = Forecast()
        self.to_measure: int = min(self.micro_batches, 2)
        self._repeats, self._peak_of_a_step = 0, None

    def _has_offers(self) -> bool:
        """Ranks may differ in what they checkpoint, so where they vote, they always do."""
        return self.votes or bool(self.activations.blocks)

    def _conditions(self, model: Module) -> Hashable:
        """What a micro-batch's need depends on, beside the sizes of its inputs."""
        return (
            self._head is not None and self._head.is_chunked,
            model.training,
            torch.is_autocast_enabled(self.device.type),
            tuple(vars(block).get("gradient_checkpointing") for block in self._blocks),
            tuple(weight.requires_grad for weight in self._trained),
        )

    def _begin_micro_batch(self) -> MicroBatch:
        if self._watches_the_gap and self._peak_of_a_step:
            self._peak_of_a_step = max(self._peak_of_a_step, self.meter.peak())
        self._watches_the_gap = False
        held = sum(kind.held_bytes() for kind in (self.weights, self.gradients) if kind)
        base = (
            self.meter.in_use()
            - held
            - (self.inference_planner.held_bytes() if self.inference_planner else 0)
        )
        # Later micro-batches have the earlier ones' gradients, which are no new model.
        is_first, self._begins_a_step = self._begins_a_step, False
        if is_first and self.has_stepped and not (self.gradients and self.gradients.held_bytes()):
            if self._base and base > self._base * (1 + REMEASURE_GROWTH):
                self.measure_anew()
            self._base = base
        if time.monotonic() > self._limit_at + LIMIT_SECONDS:
            earlier, self.limit = self.limit, limit_of(self.meter, self.budget)
            self._limit_at = time.monotonic()
            if self.limit < min(earlier, self.meter.footprint()) * (1 - MARGIN):
                self.meter.shrink()  # another process has taken memory that we had counted on
        self.activations.begin(measuring=False)
        return MicroBatch(max(base, self._base), compiles.seconds())

    def _decide(self, batch: MicroBatch, *, begins: bool) -> None:
        measured = self.forecast.nearest(batch.sizes)
        is_unknown = measured is None or batch.forwards.total() > MOST_FORWARDS
        prices = self._prices(batch.sizes, measured)
        wanted, measure = Allocation(), bool(self.to_measure or self.must_measure or is_unknown)
        spare = in_a_step = 0.0
        announced, self._announced, ahead = self._announced, [], 0
        if measured and self.has_stepped and not measure:
            room = self._room(batch.base, batch.sizes, measured)
            wanted = choose(room, prices, self._order)
            # The bound for a larger batch is far too high. Unless all fits, find out the truth.
            if growth(batch.sizes, measured.sizes) > 1 and wanted != prices.everything:
                wanted, measure = Allocation(), True
            elif self._peak_of_a_step:
                in_a_step = self.limit * (1 - MARGIN) - self._overrun.bytes - self._peak_of_a_step
                in_a_step = (in_a_step - self.largest) / (1 + OVERHEAD)
                spare = room - sum(prices.of(wanted))
            if begins and not measure and (for_all := self._for_all(announced, batch, wanted)):
                wanted, spare, ahead = for_all[0], min(spare, for_all[1]), len(announced)
        if not begins:
            wanted = Allocation(*map(min, wanted, self.allocation))
            self.must_measure |= measure and torch.is_grad_enabled()
        self._spend(self._agree(wanted, spare, in_a_step, ahead), batch.sizes)
        if begins and measure:
            self.meter.watch_peak()
            batch.is_measured, batch.base = True, self.meter.in_use()
            self.activations.begin(measuring=True)
        if begins:
            self._record(prices, int(batch.base + measured.transient) if measured else 0)

    def _prices(self, sizes: Sizes, measured: Measurement | None) -> Prices:
        return Prices(
            self.weights.prices if self.weights else [],
            self.gradients.prices if self.gradients else [],
            self.activations.prices(sizes, measured) if measured else [],
        )

    def _room(self, base: int, sizes: Sizes, measured: Measurement) -> float:
        room = self.limit * (1 - MARGIN) - self._overrun.bytes - self.largest
        logits = self._head.logits_bytes if self._head else 0
        room -= base + measured.need(sizes) + logits * max(growth(sizes, measured.sizes), 1)
        return room / (1 + OVERHEAD)

    def _for_all(
        self, announced: list[Sizes], first: MicroBatch, wanted: Allocation
    ) -> tuple[Allocation, float] | None:
        """What fits each micro-batch of the step, and what is spare then.

        None unless that is all weights and gradients. With fewer, the ranks meet in any case.
        """
        spare = math.inf
        if not (announced and first.sizes and self.weights and self.gradients):
            return None
        keys: Any = first.sizes
        call = next(iter(keys))[:2]
        # The Trainer adds only a number to each batch.
        numbers = {key: size for key, size in first.sizes.items() if size == (1, 1)}
        for own in announced:
            shapes = numbers | {(*call, *key): size for key, size in own.items()}  # type: ignore[misc]
            # Each position counts as computed, since a count of the pads would be a device sync.
            counts = (*call, TOKENS) in keys and (MASK,) in own
            sizes = shapes | ({(*call, TOKENS): (own[MASK,][0], 1)} if counts else {})
            if not (measured := self.forecast.nearest(sizes)):
                return None
            room, prices = self._room(first.base, sizes, measured), self._prices(sizes, measured)
            fits = choose(room, prices, self._order)
            is_larger = growth(shapes, measured.sizes) > 1
            wanted = Allocation(*map(min, wanted, fits))
            if wanted[:2] != prices.everything[:2] or (is_larger and fits != prices.everything):
                return None
            spare = min(spare, room - sum(prices.of(fits)))
        return wanted, spare

    def _agree(self, wanted: Allocation, spare: float, in_a_step: float, ahead: int) -> Allocation:
        """The least of each kind fits on every rank. The fastest transfer has no waiting in it.

        `spare` bytes are left in a micro-batch, and `in_a_step` at the peak of a whole step.
        `wanted` also fits the next `ahead` micro-batches.
        """
        times = self.activations.transfer, self.activations.recompute
        own = [*wanted, ahead, *times, spare, in_a_step]
        if self.votes:
            check.note_vote()
            with clock.phase(clock.WAITING):
                own = ranks.vote(own, device=self.device)
        agreed, self._agreed_ahead = Allocation(*map(int, own[:3])), int(own[3])
        transfer, recompute, spare, in_a_step = own[4:]
        gathers, frozen = 1, 0.0
        if self.weights:
            gathers, frozen = self.weights.gathers, self.weights.frozen_share
            self._through_the_step = min(self.weights.frozen_within(in_a_step), agreed.weights)
            in_a_step -= sum(self.weights.prices[: self._through_the_step])
        if self.votes and self.inference_planner:
            self.inference_planner.give_frozen_models(int(max(min(spare, in_a_step), 0)))
        self._order = best_first(transfer, recompute, self.micro_batches, gathers, frozen)
        return agreed

    def _spend(self, allocation: Allocation, sizes: Sizes) -> None:
        self.allocation = allocation
        if any(allocation) and not self._has_spent:
            self._has_spent = True
            self.meter.has_run_short()  # earlier retries are not this allocation's
        self.activations.keep(allocation.activations, sizes)
        if self.weights and self.gradients:
            self.weights.keep(allocation.weights)
            self.gradients.keep(allocation.gradients)

    def _end_micro_batch(self) -> None:
        batch, self.current = self.current, None
        if batch is None:
            return
        compiled = compiles.seconds() != batch.compile_seconds
        if batch.is_measured and batch.had_backward and batch.forwards.total() <= MOST_FORWARDS:
            self._learn(batch, is_exact=not compiled)
        elif compiled and ranks.on_cpu():
            self.meter.shrink()  # the compiler's own objects are not on the heap
        self.activations.end(batch.sizes)

    def _learn(self, batch: MicroBatch, *, is_exact: bool) -> None:
        peak = seen = self.meter.peak()
        if self.weights and not self.weights.coordinator.is_complete_trace():
            peak, is_exact = peak + self.weights.reused_bytes, False
        calls = self.activations.at_call.items()
        above = {block: (float(seen - used), estimate) for block, (used, estimate) in calls}
        self.forecast.add(Measurement(batch.sizes, batch.base, peak - batch.base, is_exact, above))
        self._repeats += not is_exact
        self.must_measure = False
        if self.to_measure and (is_exact or self._repeats > MOST_REPEATS):
            self.to_measure -= 1
        self._warn_if_over(seen)

    def _warn_if_over(self, need: int) -> None:
        if self.budget and need > self.budget and not self.has_warned:
            self.has_warned = True
            if ranks.is_first_to("exceed the budget"):
                console.say(
                    f"warning: memory_budget is {self.budget >> 20} MiB, but rank {ranks.rank()} "
                    f"needs {need >> 20} MiB already. The job goes on as without a budget. To use "
                    "less, take smaller micro-batches, checkpoint activations or offload."
                )

    def _record(self, prices: Prices, need: int) -> None:
        kinds = self.weights, self.gradients
        offered = [
            *(len(kind.units) if kind else 0 for kind in kinds),
            len(self.activations.blocks),
        ]
        limits = [*(kind.limit if kind else None for kind in kinds), None]
        columns = Allocation._fields, self.allocation, offered, prices.of(self.allocation), limits
        spent = [
            Spent(kind=kind, count=count, of=total, bytes=int(size), limit=limit)
            for kind, count, total, size, limit in zip(*columns, strict=True)
        ]
        recorder.record.budget = Budget(
            limit=self.limit, frugal=need, spent=spent, is_auto=self.budget is None
        )
