"""The owner of an engine's step: its forward, backward and update, with each feature's part."""

import contextlib
import functools
import gc
import math
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from ..compile import cache
from ..compile.blocks import kind
from ..compile.engine import Compiler
from ..config.schema import size_in_bytes
from ..config.settings import AUTO, Setting
from ..errors import Refusal
from ..runs import clock, phases, recorder, trial
from ..runs.pace import Pace
from ..runtime import ranks, zero
from ..runtime.callers import in_script
from ..runtime.seams import changed, is_applied
from ..sharding import keeping
from ..sharding.layout import layout_of
from ..sharding.model import ShardedModel
from ..tensors import guard, shard_server, shard_writes, unfit
from ..tensors.gradient_store import Gradients, Phase
from ..tensors.rank_rendezvous import all_come
from ..tensors.replicas import Replicas
from ..tensors.set_aside import set_aside
from ..tensors.unfreezing import Added, LeftOut
from ..tuning import frozen_layers, head
from ..tuning.budget.inference_planner import Offer
from ..tuning.budget.training_planner import TrainingPlanner, why_not
from ..tuning.budget.weights import Weights
from ..tuning.padding import checks as padding
from . import job
from .clipping import Clipping
from .inference import Inference
from .loss_scale import LossScale
from .memory import Memory
from .optimizers.kinds import Member
from .optimizers.unsharded import Fp32Copy
from .optimizers.update import Update
from .replicated import Replicated
from .timing import Timing

STEP = "_mylaunch_step"


class Step:
    def __init__(self, engine: Any) -> None:
        # Weak, so that an engine which the script has dropped frees its memory at once.
        self._engine = weakref.ref(engine)
        self.model: ShardedModel | None = None
        self.compiler: Compiler | None = None
        self.head: head.Head | None = None
        self.padding: padding.Padding | None = None
        # Only one engine that trains has one.
        self.budget: TrainingPlanner | None = None
        # There are no gradients of ours at stage 0, nor where `fallback_reason` gives a reason.
        self.gradients: Gradients | None = None
        self.clipping: Clipping | None = None
        self.optimizers: Update | None = None
        self.members: list[Member] = []
        self.is_in_the_optimizer = self.is_in_backward = self._is_the_scripts_step = False
        self._loss_scale: LossScale | None = None
        self.fallback_reason: str | None = None
        # Only under accelerate.
        self.timing: Timing | None = None
        self._replicated: Replicated | None = None
        # Only under ZeRO-3, where all ranks share all weights. The offer needs a budget too.
        self.inference: Inference | None = None
        self.offer: Offer | None = None
        self.pace, self.watcher = Pace(None), job.current().watcher
        self._left_out: LeftOut | None = None
        self._added = Added()
        # The last of autograd's runs that has reached an output of the engine.
        self._backward = -1
        # How often it has been told of a backward, and the stop for one that it was not told of.
        self.backwards = 0
        self.bypass: Refusal | None = None
        self._steps_past_the_engine = 0
        self._replicas: Replicas | None = None
        self._fp32_copy: Fp32Copy | None = None
        self._tells_the_budget = False

    @property
    def engine(self) -> Any:
        return self._engine()

    def start(
        self, model: ShardedModel, block_names: list[str], frozen: list[Any], dynamo: dict[str, Any]
    ) -> None:
        """`frozen` are the weights that were frozen in the optimizer before the engine took it."""
        engine, config = self.engine, job.current().config
        self.model = model
        model.start(engine)
        _stop_the_timers_syncs(engine)
        if zero.has_fp32_copy(engine):
            self._left_out = LeftOut(frozen)
        self._replicas = Replicas(engine)
        if config.memory_budget is not None:
            self._start_budget(model)
        if engine.zero_optimization_partition_weights():
            model.around_calls.append(partial(_around_call, weakref.ref(self)))
            if model.check and not getattr(engine.optimizer, "zenflow", False):
                self.inference = Inference(model, memory(), self.offer)
        if config.tuning.frozen_layers and frozen_layers.stop_the_backward_at(model):
            model.root.add_hooks()
        if config.tuning.skip_padding and self._may_skip_padding(model, dynamo):
            self.padding = padding.Padding(model, _kinds(model), engine.device)
            model.around_calls.append(self.padding.around_call)
            model.root.add_hooks()
        if model.root.has_hooks:
            model.before_forward = partial(_before_forward, weakref.ref(self))
        self.compiler = Compiler(engine, block_names, dynamo, config)

    def _may_skip_padding(self, model: ShardedModel, dynamo: dict[str, Any]) -> bool:
        """With static shapes each number of tokens would need a graph."""
        engine = self.engine
        is_split = engine.mpu is not None or engine.has_moe_layers or engine.pipeline_parallelism
        is_static = dynamo.get("dynamic") is False or job.current().config.compiled_autograd
        trains = engine.basic_optimizer is not None
        return trains and not (is_split or is_static) and padding.suits(model)

    def _start_budget(self, model: ShardedModel) -> None:
        engine, config = self.engine, job.current().config
        typed = str(config.memory_budget)
        limit = None if typed == AUTO else size_in_bytes(typed)
        if engine.basic_optimizer is None:
            # One rank may run a model alone whose weights need no gather.
            is_sharded = engine.zero_optimization_partition_weights()
            weights = engine.module.parameters()
            self._tells_the_budget = is_sharded and any(not w.ds_persist for w in weights)
        else:
            if (
                config.tuning.head
                and model.repeated
                and not (config.compiled_autograd or zero.splits_the_model(engine, experts=False))
            ):
                self.head = head.take(engine.module)
            holder = next((step for step in all_steps() if step.budget), None)
            # Below stage 3 a budget has little to keep, as for a critic beside a sharded actor.
            stays = holder and _is_sharded(holder.engine) and not _is_sharded(engine)
            if holder and holder.budget and not stays:
                holder.budget.close()
                holder.budget = None
            if (
                reason := "below stage 3, beside a model at stage 3"
                if stays
                else why_not(engine, model)
            ):
                ranks.tell(f"memory_budget is not spent {reason}.")
            elif is_applied(keeping.__name__):
                self.budget = TrainingPlanner(engine, model, _kinds(model), self.head, limit)
                self._tells_the_budget = True
        is_its_own = all(block.model is model for block in model.owners())
        can_keep = self._tells_the_budget and is_its_own and not why_not(engine, model)
        is_shared_by_all = engine.zero_optimization_stage() == 3 and model.check
        if can_keep and is_shared_by_all and is_applied(keeping.__name__):
            self.offer = Offer(Weights(engine, model, 2), engine.basic_optimizer is None)
            memory().start_keeping(limit, _offers, model, engine.device)
        if budget := _budget():
            budget.inference_planner = memory().inference_planner
        if self.head or self._tells_the_budget:
            model.root.add_hooks()

    def start_training(
        self, members: list[Member], fallback_reason: str | None, limit: Setting
    ) -> None:
        """`limit` is the config's `gradient_clipping`."""
        engine, self.members, self.fallback_reason = self.engine, members, fallback_reason
        scheduled = (engine.scheduler_params() or {}).get("total_num_steps")
        self.pace = Pace(job.current().planned_steps or scheduled)
        self._loss_scale, self._fp32_copy = LossScale.of(engine), Fp32Copy.of(engine)
        if self._left_out:
            self._left_out.watch([engine.basic_optimizer, *(m.optimizer for m in members)])
        if layout := None if fallback_reason else layout_of(engine):
            if layout.ranks > 1:
                shard_server.start(job.current().config.launch.timeout)
            self.gradients = Gradients(layout, engine.device)
        self.clipping = Clipping(
            engine.gradient_clipping(),
            self.gradients,
            is_default=not limit.explicit,
            is_forced=limit.forced,
        )
        if fallback_reason and engine.zero_optimization():
            self.clipping.is_deepspeeds = fallback_reason
        self.clipping.hold_for(
            self.gradients.weights if self.gradients else engine.module.parameters()
        )
        if self.gradients:
            self.optimizers = Update(self.gradients, self.clipping, members)

    def start_under_accelerate(
        self, accumulation: int, *, is_served: bool, limit_is_open: bool
    ) -> None:
        shared, engine = job.current(), self.engine
        timing = Timing(shared.config.optimizer_step, self.fallback_reason, is_served=is_served)
        self.timing, timing.accumulation = timing, accumulation
        if any(earlier.was_called for earlier in shared.timings):
            timing.gradients_were_used()
        shared.timings.append(timing)
        assert self.clipping
        self.clipping.is_default = limit_is_open
        if timing.in_backward:
            self.clipping.is_deepspeeds = self.fallback_reason or "with optimizer_step: backward"
        if self.gradients:
            self.gradients.are_the_scripts = True
            self.gradients.on_read = timing.gradients_were_used
        if not self.fallback_reason and (replicated := Replicated(engine, self.gradients)).weights:
            self._replicated = replicated

    def compile(self, dynamo: dict[str, Any], schedule: Any = None) -> None:
        if self.compiler:
            self.compiler.update(self.engine, dynamo, schedule)

    def forward(self, by_engine: Callable[[], Any], args: Any, kwargs: dict[str, Any]) -> Any:
        self.script_goes_on()
        self.watcher.call_begins(self, args, kwargs)
        trial.forward_started()
        recorder.forward_started()
        phases.saw_batch(args, kwargs)
        before = clock.switch(clock.COMPUTE)
        if self.compiler and self.compiler.is_waiting:
            self.compile(job.current().dynamo())
        check = self.model and self.model.check
        around = self.around_call(self.model and self.model.root, args, kwargs)
        with around, check.forward() if check else contextlib.nullcontext():
            output = by_engine()
        if not torch.is_grad_enabled():  # otherwise the loss and the backward follow
            clock.switch(before)
        trial.saw_output(output)
        recorder.forward_ended()
        if self.engine.basic_optimizer is None:
            cache.keep()
        return output

    def around_call(self, block: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A context for a call of the engine, or of a module with our hooks."""
        if self.inference and not vars(self.engine).get("_destroyed"):
            return self.inference.around_call(block, args, kwargs)
        if torch.is_grad_enabled() and self.engine.basic_optimizer is not None:
            memory().training_goes_on()
        return guard.plain_parameters()

    def before_forward(self, args: Any, kwargs: dict[str, Any]) -> None:
        """In each call of the model, also one past the engine: the ranks vote on the budget."""
        is_recompute = torch._C._current_graph_task_id() != -1
        if not is_recompute:
            self.script_goes_on()
            self.watcher.call_begins(self, args, kwargs)
        if self.head:
            self.head.note_labels(kwargs)
        if is_recompute or shard_server.place.is_alone or memory().is_in_a_run:
            return
        if self._tells_the_budget and (budget := _budget()):
            tokens = self.padding.computed if self.padding else None
            budget.before_forward(self.engine.module, {**dict(enumerate(args)), **kwargs}, tokens)
        if self.offer and self.offer.is_frozen:
            self.offer.weights.limit_prefetch()

    def backward(self, by_engine: Callable[[Any], Any], loss: Any, *, is_a_mean: bool) -> Any:
        """`is_a_mean` if the step's loss is the mean of its micro-batches', and not their sum."""
        if torch._C._current_graph_task_id() != -1 and self.engine._running_engine_backward:
            raise Refusal(
                f"{in_script('A backward')} begins inside another of the same model, and ZeRO "
                "would reduce half-made gradients. Add the two losses, or call one after the other."
            )
        if torch.is_tensor(loss) and loss.requires_grad and loss.is_leaf:
            raise Refusal(
                f"{in_script('The backward')} is given a constant, and ZeRO needs each backward to "
                "run through the model. To leave a batch out, multiply its loss by 0."
            )
        memory().end_run()
        trial.saw_loss(loss)
        self.pace.saw_loss(loss, 1 / self.engine.gradient_accumulation_steps() if is_a_mean else 1)
        clock.switch(clock.COMPUTE)
        with guard.plain_parameters(), changed(self, "is_in_backward", True):
            if self._left_out:
                self._left_out.refuse_new_weights()
            self.before_backward()
            if self.model and self.model.check and self._ends_with_a_reduce():
                self.model.check.note_backward()
            return by_engine(self._loss_scale.scaled(loss) if self._loss_scale else loss)

    def _ends_with_a_reduce(self) -> bool:
        engine = self.engine
        are_reduced = engine.enable_backward_allreduce and not engine.inside_no_sync_ctxt
        return are_reduced and engine.is_gradient_accumulation_boundary()

    def backward_reaches_an_output(self, by_engine: Callable[[], None]) -> None:
        """DeepSpeed counts a backward for each forward in it, and counts only one back down.

        It then fails to end a later backward that another engine has begun, as in a GAN.
        """
        earlier, self._backward = self._backward, torch._C._current_graph_task_id()
        if self._backward != earlier or earlier == -1:
            self.before_backward()
            by_engine()

    def before_backward(self) -> None:
        self.backwards += 1
        if self.bypass:
            raise self.bypass
        self.watcher.backward_begins()
        if self.timing and self.timing.is_due and self.has_no_gradients():
            self.timing.gradients_are_gone()
        if self.gradients:
            self.gradients.before_backward()
        if self._replicated:
            self._replicated.before_backward()
        if self._loss_scale:
            self._loss_scale.put_back()

    def end_backward(self, by_engine: Callable[[], None]) -> None:
        """After a step's last backward the gradients are the script's to read, edit and clip."""
        is_last = self._ends_with_a_reduce()
        if self.padding:
            self.padding.backward_ended(is_last=is_last)
        if self._replicated and is_last:
            self._replicated.before_the_reduce()
        by_engine()
        if self.model:
            self.model.backward_ended()
        if self.budget:
            self.budget.after_backward()
        if self.gradients and is_last:
            with torch.no_grad():
                self.gradients.complete()
        if self._replicated and is_last:
            self._replicated.complete()
        if self._loss_scale and not self.fallback_reason and is_last:
            self._loss_scale.show()
        clock.switch(clock.DATA)
        if self.timing:
            self.timing.backward_ended(is_last=is_last, is_direct=not self.is_in_backward)

    def step_for(self, member: Member) -> None:
        """The script has called the `step` of this optimizer, and its gradients are complete."""
        if self.gradients and self.optimizers and not self.optimizers.is_last(member):
            self._require_the_same_optimizers()
            self.gradients.require_whole_sums(member.weights)
            self._with_hooks([member], partial(self._step_one, member))
            return
        around = self._replicated.outlasting_the_step if self._replicated else None
        with changed(self, "_is_the_scripts_step", True), (around or contextlib.nullcontext)():
            self.engine.step()

    def _require_the_same_optimizers(self) -> None:
        for member in self.members:
            member.refuse_another_step()
            if self.optimizers or self._fp32_copy:
                member.refuse_other_groups()

    def _step_one(self, member: Member) -> None:
        """One of several optimizers, ahead of the others."""
        assert self.optimizers
        with self._changing_weights():
            self.optimizers.step_member(member)
            self.optimizers.layout.publish()

    def _with_hooks(self, members: list[Member], step: Callable[[], None]) -> None:
        """The optimizers' step hooks run once, and see the weights as the script does."""
        for member in (member for member in members if member.has_hooks):
            hooked = torch.optim.Optimizer.profile_hook_step(lambda *_, inner=step, **__: inner())
            step = partial(hooked, member.optimizer)
        with clock.phase(clock.OPTIMIZER):
            step()

    def update(self, by_engine: Callable[[], None]) -> None:
        """The optimizer's step, after the last micro-batch."""
        self.watcher.update_begins(self)
        self._require_the_same_optimizers()
        members = self.optimizers.waiting() if self.optimizers else []
        self._with_hooks(members, partial(self._update, by_engine))
        if self.timing:
            self.timing.gradients_were_used()
            self.timing.gradients_are_gone()
        elif self.gradients:
            self.gradients.forget_the_stepped()
        engine = self.engine
        phases.step_ended()
        recorder.record.position = self.pace.step_ended(
            engine.global_steps + self._steps_past_the_engine
        )
        recorder.step_ended()
        cache.keep()  # not only at the end, since the job may be killed
        trial.step_ended(engine)
        ranks.tell_what_is_left()
        self.watcher.update_ended(self)

    def step_past_the_engine(self, by_zero: Callable[[], None]) -> None:
        """The script has called the `step` of ZeRO's optimizer, as Lightning Fabric does."""

        def by_engine() -> None:
            by_zero()
            self.engine._step_applied = not self.engine.optimizer.overflow
            self._steps_past_the_engine += 1

        self.update(by_engine)

    @property
    def has_a_step_due(self) -> bool:
        is_complete = self.gradients is not None and self.gradients.phase is Phase.COMPLETE
        return is_complete and not self.is_in_the_optimizer

    def _update(self, by_engine: Callable[[], None]) -> None:
        engine, gradients, clipping = self.engine, self.gradients, self.clipping
        with self._changing_weights():
            if self.model and engine.zero_optimization() and ranks.world_size() > 1:
                self._added.refuse(engine)
            if self._loss_scale:
                self._loss_scale.put_back()
            if gradients and gradients.phase is Phase.ACCUMULATING:
                gradients.complete()
            if self.model and self.model.check:
                self.model.check.note_step(gradients.fingerprint() if gradients else 0)
            if gradients and self.optimizers and gradients.phase is Phase.COMPLETE:
                gradients.require_whole_sums(gradients.weights)
                if self._is_the_scripts_step:
                    gradients.copy_for_the_next_step()
                self.optimizers.run(engine, by_engine)
                gradients.stepped(stay=self._is_the_scripts_step)
            else:
                with clipping.by_deepspeed(engine) if clipping else contextlib.nullcontext():
                    by_engine()
            if self.budget:
                self.budget.stepped(skipped=not engine._step_applied)

    def switch(self, member: Member, mode: str, method: Callable[[], Any]) -> None:
        """The Trainer calls `optimizer.train()` before each micro-batch."""
        if member.mode == mode or not self.optimizers:
            return
        if ranks.world_size() > 1 and not all_come(f"optimizer/{mode}"):
            raise Refusal(
                f"{in_script(f'optimizer.{mode}()')} changes the weights, and only some ranks "
                "call it. Call it on all ranks."
            )
        member.mode = mode
        with self._changing_weights():
            self.optimizers.switch(member, method)

    @contextlib.contextmanager
    def _changing_weights(self) -> Iterator[None]:
        with clock.phase(clock.OPTIMIZER), guard.plain_parameters(), zero.outside_inference_mode():
            if self.bypass:
                raise self.bypass
            if self.padding:
                self.padding.read_the_witnesses()
            if self.gradients:
                unfit.refuse_changes(self.engine.module.named_parameters())
            self.take_in_writes()
            memory().end_run()
            frozen = self.budget.before_the_step() if self.budget else []
            if self.head:
                self.head.before_the_step(self.engine)
            copies = (
                self._fp32_copy.in_the_groups() if self._fp32_copy else contextlib.nullcontext()
            )
            with changed(self, "is_in_the_optimizer", True), copies, set_aside(frozen):
                yield
            if self._replicas:
                self._replicas.note_values()
        shard_writes.stepped()
        shard_server.weights_changed()

    def has_no_gradients(self) -> bool:
        if self.gradients:
            return self.gradients.are_all_dropped()
        weights = self.engine.module.parameters()
        return not self.engine.zero_optimization() and all(w.grad is None for w in weights)

    def script_goes_on(self) -> None:
        """It has come to a forward, a backward or a checkpoint."""
        if self.gradients:
            self.gradients.forget_the_stepped()

    def before_a_save(self) -> None:
        if self.timing:
            self.timing.require_a_step("saves")
        self.script_goes_on()
        self.take_in_writes()
        if self.optimizers:
            self.optimizers.take_in_state()

    def take_in_writes(self) -> None:
        if self._replicas:
            self._replicas.take_in_writes(self.engine)


def step_of(engine: Any) -> Step:
    if STEP not in vars(engine):
        vars(engine)[STEP] = Step(engine)
    return vars(engine)[STEP]


def _stop_the_timers_syncs(engine: Any) -> None:
    """DeepSpeed waits for the device twice a micro-batch, for a throughput that it may print."""
    is_read = engine.steps_per_print() not in (None, math.inf) or engine.autotuning_enabled()
    if not is_read and "timers" not in engine.config:
        engine.tput_timer.config.synchronized = False


def _kinds(model: ShardedModel) -> dict[Any, Any]:
    return {block.module: kind(block.module) for block in model.repeated}


def all_steps() -> list[Step]:
    return list(map(step_of, zero.engines()))


def _is_sharded(engine: Any) -> bool:
    return bool(engine.zero_optimization_partition_weights())


def _budget() -> TrainingPlanner | None:
    return next((step.budget for step in all_steps() if step.budget), None)


def _offers() -> list[Offer]:
    return [step.offer for step in all_steps() if step.offer]


def memory() -> Memory:
    return _memory_of(job.current())


@functools.lru_cache(maxsize=1)
def _memory_of(_: job.Job) -> Memory:
    return Memory(_budget)


def _around_call(step: "weakref.ref[Step]", *call: Any) -> Any:
    living = step()
    return (
        living.around_call(*call)
        if living and living.engine is not None
        else guard.plain_parameters()
    )


def _before_forward(step: "weakref.ref[Step]", args: Any, kwargs: dict[str, Any]) -> None:
    if (living := step()) and living.engine is not None:
        living.before_forward(args, kwargs)


def script_has_ended() -> None:
    """A single backward is no loop, but a trial of the model."""
    for timing in job.current().timings:
        try:
            timing.require_a_step("has ended", after=2)
        except Refusal as refusal:
            ranks.end_job(refusal)


def make_room_for_a_model() -> None:
    memory().give_back()
    if zero.engines():
        gc.collect()  # an engine that the script has dropped is a part of cycles
    if budget := _budget():
        budget.measure_anew()
