"""Follow a script's steps on the hollow device, and write down what each moment takes."""

import atexit
import contextlib
import importlib
import os
import resource
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._pytree import tree_leaves

from ...runs import recorder, summary
from ...runs.watcher import Watcher
from ...runtime import ranks, zero
from ...runtime.callers import is_users_file
from ...runtime.seams import changed, wraps
from ...step import job
from ...tuning.padding import checks as padding
from ..observation import (
    ACTIVITY_FILE,
    OBSERVATION_FILE,
    Failure,
    Observation,
    Part,
    Peaks,
    Request,
    Work,
)
from . import budget, flags, parts
from .batches import Batches

# The first step makes the optimizer's state, and DeepSpeed prefetches from the second on. A third
# shows what the allocator makes of the second's blocks, unless many micro-batches have shown that.
STEPS, STEPS_WITH_MANY, MANY_MICRO_BATCHES = 3, 2, 3
NEW_MEMORY_IS = {"loading": Part.WEIGHTS, "step": Part.OPTIMIZER}
CANNOT_SIZE = "An estimate cannot size"
REDUCE = "reduce_ready_partitions_and_remove_grads"


class Observer(Watcher):
    def __init__(self, request: Request, standin: Any) -> None:
        self.seen, self._request = Observation(), request
        self._native = standin.build.load()
        self._hollow = importlib.import_module(".hollow", standin.__name__)
        self.batches, self.vocabulary, self._saves_frozen = Batches(self), 0, True
        # Backwards since the last step and in all, and calls without gradients.
        self.micro_batches = self.backwards = self.calls = 0
        self.is_done, self._steps = False, 0
        self._moment, self._counts = "loading", self._native.take_counts()
        # The work of each micro-batch of this step, and of the earlier steps and their updates.
        self._works: dict[str, list[list[float]]] = {"forward": [], "backward": [], "step": []}
        self._pid = os.getpid()
        register_optimizer_step_pre_hook(self._require_an_engine)
        atexit.register(self._write)

    def assume(self, assumption: str) -> None:
        self.seen.assumptions += [assumption] * (assumption not in self.seen.assumptions)

    def leave_out(self, what: str) -> None:
        self.seen.unsized += [what] * (what not in self.seen.unsized)

    def engine_built(self, step: Any) -> None:
        engine, seen = step.engine, self.seen
        config = engine.config["zero_optimization"]
        devices = {
            n: (config.get(f"offload_{n}") or {}).get("device") for n in ("optimizer", "param")
        }
        self._hollow.size_other_libraries_ops()
        parts.count_the_engines(engine)
        if datasets := sys.modules.get("datasets"):
            datasets.disable_caching()  # what it maps from now on may come from this model
        if engine.basic_optimizer is None and seen.has_engine:
            return
        model = engine.module
        self._learn_the_vocabulary(model)
        parts.count_gradients(engine)
        seen.has_engine, seen.stage = True, engine.zero_optimization_stage()
        seen.offloads = [name for name, device in devices.items() if device == "cpu"]
        seen.is_bf16, seen.accumulation = (
            engine.bfloat16_enabled(),
            engine.gradient_accumulation_steps(),
        )
        seen.sequence_group = engine.sequence_parallel_size
        seen.attention = getattr(getattr(model, "config", None), "_attn_implementation", None)
        seen.model_bytes = sum(map(zero.full_bytes, model.parameters()))
        seen.can_checkpoint = getattr(model, "supports_gradient_checkpointing", False)
        if self._request.turn_checkpointing_on:
            model.gradient_checkpointing_enable()
        if any("expert" in name.lower() for name, _ in model.named_modules()):
            self.assume("The router gives each expert the same number of tokens.")

    def _learn_the_vocabulary(self, model: Any) -> None:
        config: Any = getattr(model, "config", None)
        config = config.get_text_config() if hasattr(config, "get_text_config") else config
        tables = [m.num_embeddings for m in model.modules() if isinstance(m, torch.nn.Embedding)]
        self.vocabulary = getattr(config, "vocab_size", None) or max(tables, default=0)
        self._native.find_logits(self.vocabulary or -1, Part.ACTIVATIONS, Part.LOGITS)

    def call_begins(self, step: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if self._moment == "backward" and torch._C._current_graph_task_id() != -1:
            return
        if not torch.is_grad_enabled() or step.engine.basic_optimizer is None:
            self.evaluates()
            return
        if self.is_done:
            self._end()
        if self._moment != "forward":
            self._enter("forward")
        tensors = [
            leaf for leaf in tree_leaves([args, dict(kwargs)]) if isinstance(leaf, torch.Tensor)
        ]
        tokens = kwargs.get("input_ids")
        batch = tokens if tokens is not None else max(tensors, key=torch.numel, default=None)
        if batch is not None and batch.numel() > torch.Size(self.seen.batch or [0]).numel():
            self.seen.batch = list(batch.shape)

    def evaluates(self) -> None:
        self.calls += 1
        if self._moment not in ("forward", "evaluation"):
            self._enter("evaluation")

    def backward_begins(self) -> None:
        if self._moment != "backward":
            self._enter("backward")
            self.micro_batches, self.backwards = self.micro_batches + 1, self.backwards + 1

    def update_begins(self, step: Any) -> None:
        parts.count_the_engines(step.engine)
        self._enter("step")

    def update_ended(self, step: Any) -> None:
        engine, seen = step.engine, self.seen
        self._enter("between")
        seen.steps, self._steps = seen.steps + 1, self._steps + 1
        has_many = self.micro_batches >= MANY_MICRO_BATCHES
        self.is_done, self.micro_batches = (
            self._steps >= (STEPS_WITH_MANY if has_many else STEPS),
            0,
        )
        seen.planned_steps = step.pace.position.of
        seen.is_checkpointing = zero.is_checkpointing(engine.module)
        weights = list(engine.module.parameters())
        frozen = sum(zero.full_bytes(weight) for weight in weights if not weight.requires_grad)
        seen.trained_weights = sum(
            torch.Size(zero.full_shape(w)).numel() for w in weights if w.requires_grad
        )
        by_weight = step.optimizers.state_by_weight() if step.optimizers else []
        state = parts.state_bytes(engine, by_weight) * (ranks.world_size() if seen.stage else 1)
        trained = 0 if seen.stage == 3 else seen.model_bytes - frozen
        seen.checkpoint_bytes = state + trained + frozen * self._saves_frozen

    def train_again(self, *, saves_frozen: bool) -> None:
        """A second `train()` may have another model, or other batches."""
        self.is_done, self._steps, self._saves_frozen = False, 0, saves_frozen

    def saves(self) -> None:
        """What has happened since the last moment began has led up to this save."""
        if self._moment == "between":
            self._moment = "saving"
        elif self._moment != "saving" and self.seen.has_engine:
            self._enter("saving")

    def held(self) -> tuple[int, int]:
        self._enter(self._moment)
        return torch.cuda.memory_allocated(), self._native.take_counts()["host"]

    def foresee(self, allocated: int, host: int) -> None:
        """For the end of an evaluation that is cut short."""
        peaks = self.seen.moments.setdefault("evaluation", Peaks())
        peaks.reserved += max(allocated - peaks.allocated, 0)
        peaks.allocated, peaks.host = max(peaks.allocated, allocated), max(peaks.host, host)
        self._enter("between")

    def _enter(self, moment: str) -> None:
        before, counts = self._counts, self._native.take_counts()
        peaks = self.seen.moments.setdefault(self._moment, Peaks())
        for name in Peaks.model_fields:
            setattr(peaks, name, max(getattr(peaks, name), counts[name]))
        if self._moment in self._works:
            self._works[self._moment].append(
                [counts[name] - before[name] for name in Work.model_fields]
            )
        self._moment, self._counts = moment, counts
        self._native.exchange_part(NEW_MEMORY_IS.get(moment, Part.ACTIVATIONS))
        where = "after the steps" if self.is_done else f"step {self._steps + 1}"
        Path(self._request.folder, ACTIVITY_FILE).write_text(f"{where}, {moment}")

    @contextlib.contextmanager
    def counting_as(self, part: Part) -> Iterator[None]:
        outer = self._native.exchange_part(part)
        try:
            yield
        finally:
            self._native.exchange_part(outer)

    def _require_an_engine(self, *_: Any) -> None:
        """Without one, nothing would end the script's training."""
        if self._moment == "loading" and not zero.engines() and self._counts_flops():
            self._end()

    def _counts_flops(self) -> bool:
        self._enter(self._moment)
        return bool(self._counts["flops"])

    def note_failure(self, kind: type, error: BaseException, trace: Any) -> None:
        frames = [f for f in traceback.extract_tb(trace) if is_users_file(f.filename)]
        frames = [f for f in frames if os.path.exists(f.filename)]
        place = f"{frames[-1].filename}:{frames[-1].lineno}" if frames else ""
        place = place.removeprefix(os.getcwd() + os.sep)
        text = f"{kind.__name__}: {str(error).strip().partition(chr(10))[0]}"
        if CANNOT_SIZE in text:
            self.seen.failure = Failure(
                text=text[text.index(CANNOT_SIZE) :], place=place, is_ours=True
            )
        elif self.is_done and self.batches.has_cut_a_loop and " is outside 0 to " not in text:
            # A loop that was cut short, or values that are filler, may be the cause.
            self.leave_out(f"what follows {place}, where the shortened run stopped with {text}")
        else:
            self.seen.failure = Failure(text=text, place=place)

    def _end(self) -> None:
        """Not an exception, which the script might catch."""
        self._write()
        sys.stdout.flush()
        os._exit(0)

    def _write(self) -> None:
        if os.getpid() != self._pid or not (self.seen.has_engine or self.seen.failure):
            return
        self._enter(self._moment)
        seen, counts, record = self.seen, self._counts, recorder.record
        seen.parts, seen.ooms, seen.retries = counts["parts"], counts["ooms"], counts["retries"]
        seen.process_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        seen.flags, seen.step_work = flags.declared, self._step_work()
        seen.expands_segments = counts["expands"]
        for name in sorted(counts["assumed"]):
            is_a_mask = name in ("aten::index", "aten::masked_select")
            self.assume("A mask selects all." if is_a_mask else f"{name} needs only its results.")
        if kernels := sorted(self._hollow.triton_kernels):
            self.assume(f"These Triton kernels allocate nothing: {', '.join(kernels)}.")
        if seen.has_engine:
            recorder.write()
            seen.compiled, seen.graphs, seen.breaks = record.compiled, record.graphs, record.breaks
            seen.warnings = summary.warnings(record)
            block = record.engine_block or {}
            seen.wants_inductor = bool(block.get("enabled")) and block["backend"] == "inductor"
            budget.describe(seen)
        Path(self._request.folder, OBSERVATION_FILE).write_text(seen.model_dump_json())

    def _step_work(self) -> Work:
        """We have put in the longest batches, and the first computes its padding for a check."""
        if skips := recorder.record.tuning.get(padding.TUNED):
            self.assume("Nothing reads a pad, so only the first call computes its padding.")

        def mean(rows: list[list[float]]) -> torch.Tensor:
            rows = rows[1:] if skips and rows[2:] else rows
            rows = [row for row in rows if row[0] < max(rows)[0]] or rows
            return torch.tensor(rows or [[0.0] * 4], dtype=torch.float64).mean(0)

        usual = mean(self._works["forward"]) + mean(self._works["backward"])
        step = usual * self.seen.accumulation + mean(self._works["step"][-1:])
        return Work(**dict(zip(Work.model_fields, step.tolist(), strict=True)))


def current() -> Observer:
    watcher = job.current().watcher
    assert isinstance(watcher, Observer)
    return watcher


@wraps("sys", "excepthook")
def with_the_failure_noted(original: Any, *exception: Any) -> None:
    current().note_failure(*exception)
    original(*exception)


@wraps(zero.COORDINATOR, "PartitionedParameterCoordinator.fetch_sub_module")
@wraps(zero.STAGE3, f"{zero.OPTIMIZER}.{REDUCE}")
@wraps(zero.STAGE_1_AND_2, f"DeepSpeedZeroOptimizer.{REDUCE}")
def counted_as_buffers(original: Any, *args: Any, **kwargs: Any) -> Any:
    with current().counting_as(Part.BUFFERS):
        return original(*args, **kwargs)


@wraps("bitsandbytes.optim.optimizer", "Optimizer8bit.get_state_buffer", "p")
def paged_on_the_gpu(original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """CUDA's managed memory comes from bitsandbytes' own library, which needs a GPU."""
    if optimizer.is_paged:
        current().assume(
            "The optimizer's paged state is on the GPU, though it may move to the host."
        )
    with changed(optimizer, "is_paged", False):
        return original(optimizer, *args, **kwargs)
