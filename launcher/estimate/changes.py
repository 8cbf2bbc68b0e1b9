"""Changes to a job that may make it fit, as the words to type, the cheapest first.

What each leaves of the peak is only guessed here, to spare trials that have no hope.
"""

import math
import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field

from ..config.plan import Job
from ..config.settings import explicit
from .observation import Observation
from .verdict import Verdict

ZERO = "deepspeed.zero_optimization"
# Scripts' names for these, of which the first that a script declares is taken.
CHECKPOINTING = ("--gradient.checkpointing", r"--(\w+.)?(grad\w*|activation).(checkpointing|ckpt)")
MICRO_BATCH = ("--per.device.train.batch.size", "--micro.batch(.size)?", "--(train.)?batch.size")
ACCUMULATION = ("--grad(ient)?.accum(ulation)?(.steps)?", "--accum(ulation|ulate)?(.steps)?")
SHARDED, PER_SAMPLE = ("weights", "gradients", "optimizer"), ("activations", "logits")
# torch reads the first of these that is set.
ALLOCATOR_VARIABLES = "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"
TIMES_THE_NODES = 2, 3, 4, 6, 8, 12, 16


@dataclass(frozen=True)
class Change:
    what: tuple[str, ...] = ()
    # Before the script, and after it.
    options: tuple[str, ...] = ()
    arguments: tuple[str, ...] = ()
    # In the script, where it has no flag for that.
    turns_checkpointing_on: bool = False
    # By part: the share of it that may be left.
    leaves: dict[str, float] = field(default_factory=dict, compare=False)
    # What it multiplies the global batch by. None if it has nothing to do with that.
    batch_factor: int | None = None

    def __add__(self, other: "Change") -> "Change":
        parts = self.leaves | other.leaves
        factors = [factor for factor in (self.batch_factor, other.batch_factor) if factor]
        return Change(
            self.what + other.what,
            self.options + other.options,
            self.arguments + other.arguments,
            self.turns_checkpointing_on or other.turns_checkpointing_on,
            {part: self.leaves.get(part, 1) * other.leaves.get(part, 1) for part in parts},
            math.prod(factors) if factors else None,
        )

    @property
    def title(self) -> str:
        times = self.batch_factor
        batch = "the same global batch" if times == 1 else f"{times} times the global batch"
        return " and ".join(self.what) + (f", with {batch}" if times else "")

    @property
    def words(self) -> str:
        places = [
            (shlex.join(self.options), "before the script"),
            (shlex.join(self.arguments), "after the script"),
            (
                "model.gradient_checkpointing_enable()" * self.turns_checkpointing_on,
                "in the script",
            ),
        ]
        return "; ".join(f"{place}: {words}" for words, place in places if words)


def candidates(job: Job, verdict: Verdict) -> Iterator[Change]:
    """Each lever alone, and then each on top of the cheaper ones."""
    seen = verdict.seen
    checkpointing, stage = _checkpointing(seen), _higher_stage(verdict)
    offload = _offload(seen, "optimizer") if not verdict.is_short_of_host else Change()
    if seen.stage == 0 and offload.what:
        offload = stage + offload

    def may_fit(change: Change) -> bool:
        left = sum(size * change.leaves.get(part, 1) for part, size in verdict.parts.items())
        return left - verdict.parts["allocator"] < verdict.target.card.bytes * 0.97

    def first(base: Change, options: list[Change]) -> list[Change]:
        """The mildest that may do, and the next in case it does not."""
        return [base + option for option in options if option.what and may_fit(base + option)][:2]

    smaller, nodes = _micro_batches(job, verdict), _more_nodes(job, verdict)
    if not verdict.is_short_of_gpu:
        yield from first(stage, nodes)
        return
    segments = _expandable_segments(job, verdict)
    cheap = segments + checkpointing + stage
    least = cheap + (smaller[-1] if smaller else Change())
    both = offload + _offload(seen, "param") if offload.what else Change()
    groups = [
        first(Change(), [segments]),
        *(first(Change(), levers) for levers in ([checkpointing], smaller, [stage], [offload])),
        first(Change(), nodes),
        first(checkpointing, smaller),
        first(Change(), [cheap]) or first(cheap, smaller),
        first(cheap, _split_sequences(job, verdict)),
        first(cheap, nodes),
        first(cheap, [offload]) or first(least, [offload, both]),
        first(least, _more_nodes(job, verdict, may_keep_the_batch=not smaller)),
    ]
    for place in range(2):
        yield from (group[place] for group in groups if place < len(group))


def lower_stage(verdict: Verdict) -> Change | None:
    """Stage 2 sends each weight once a step, and stage 3 twice in each micro-batch."""
    if verdict.seen.stage != 3 or verdict.target.ranks == 1 or "param" in verdict.seen.offloads:
        return None
    whole = verdict.allocated - verdict.parts["weights"] + verdict.seen.model_bytes
    may_fit = whole + verdict.target.allowance < verdict.target.card.bytes
    return Change(("ZeRO stage 2",), ("--set", f"{ZERO}.stage=2")) if may_fit else None


def _flag(seen: Observation, patterns: tuple[str, ...]) -> str | None:
    return next((flag for p in patterns for flag in seen.flags if re.fullmatch(p, flag)), None)


def _expandable_segments(job: Job, verdict: Verdict) -> Change:
    """Where the gaps between the allocator's blocks are worth a trial."""
    if (
        verdict.seen.expands_segments
        or verdict.parts["allocator"] < 0.02 * verdict.target.card.bytes
    ):
        return Change()
    variables = {**os.environ, **job.plan.config.launch.env}
    name = next(filter(variables.get, ALLOCATOR_VARIABLES), ALLOCATOR_VARIABLES[0])
    others = [o for o in variables.get(name, "").split(",") if o and "expandable_segments" not in o]
    value = ",".join([*others, "expandable_segments:True"])
    return Change(("expandable segments",), ("--set", f"launch.env.{name}={value}"))


def _checkpointing(seen: Observation) -> Change:
    flag = _flag(seen, CHECKPOINTING)
    if seen.is_checkpointing or not (flag or seen.can_checkpoint):
        return Change()
    words = () if not flag else (flag, "true") if seen.flags[flag].takes_a_value else (flag,)
    return Change(("activation checkpointing",), (), words, not flag, {"activations": 0.1})


def _batch(job: Job, seen: Observation, rows: int, accumulation: int) -> Change:
    """With the script's own flags, if any. A value in the config must not contradict them."""
    options: list[str] = []
    arguments: list[str] = []
    for patterns, key, old, new in (
        (MICRO_BATCH, "train_micro_batch_size_per_gpu", seen.batch[0], rows),
        (ACCUMULATION, "gradient_accumulation_steps", seen.accumulation, accumulation),
    ):
        flag = _flag(seen, patterns)
        if flag and new != old:
            # A preference pair is two rows.
            arguments += [flag, str(max((seen.flags[flag].number or old) * new // old, 1))]
        if new != old and (not flag or explicit(job.plan.settings, ("deepspeed", key))):
            options += ["--set", f"deepspeed.{key}={arguments[-1] if flag else new}"]
    return Change((), tuple(options), tuple(arguments))


def _micro_batches(job: Job, verdict: Verdict) -> list[Change]:
    seen = verdict.seen
    rows = seen.batch[0] if seen.batch else 1
    return [
        Change(
            (f"a micro-batch of {rows // by}",),
            leaves=dict.fromkeys(PER_SAMPLE, 1 / by),
            batch_factor=1,
        )
        + _batch(job, seen, rows // by, seen.accumulation * by)
        for by in range(2, rows + 1)
        if rows % by == 0
    ]


def _split_sequences(job: Job, verdict: Verdict) -> list[Change]:
    """Ulysses, within a node, where one sequence is too much for a GPU."""
    seen, target = verdict.seen, verdict.target
    is_one_sequence = len(seen.batch) == 2 and seen.batch[0] == 1 and seen.sequence_group == 1
    is_most = 2 * sum(map(verdict.parts.__getitem__, PER_SAMPLE)) > verdict.allocated
    if not (is_one_sequence and is_most) or seen.attention in (None, "eager"):
        return []
    changes = []
    for size in (size for size in (2, 4, 8) if target.per_node % size == 0):
        options = {"sp_size": size, "sp_backend": "deepspeed"}
        options |= {"sp_attn_implementation": seen.attention}
        options |= {"dp_replicate_size": target.ranks // size}
        words = [
            word
            for key, value in options.items()
            for word in (f"--parallelism_config_{key}", str(value))
        ]
        what, leaves = f"each sequence over {size} GPUs", dict.fromkeys(PER_SAMPLE, 1 / size)
        change = Change((what,), ("--use_parallelism_config", *words), (), False, leaves, 1)
        changes.append(change + _batch(job, seen, 1, seen.accumulation * size))
    return changes


def _higher_stage(verdict: Verdict) -> Change:
    stage, share = verdict.seen.stage, 1 / verdict.target.ranks
    if stage == 3 or share == 1:
        return Change()
    leaves = dict.fromkeys(SHARDED[: 3 - stage], share)
    return Change(("ZeRO stage 3",), ("--set", f"{ZERO}.stage=3"), leaves=leaves)


def _offload(seen: Observation, what: str) -> Change:
    if what in seen.offloads:
        return Change()
    name, parts = (
        ("the weights", SHARDED[:1]) if what == "param" else ("the optimizer", SHARDED[1:])
    )
    options = "--set", f"{ZERO}.offload_{what}.device=cpu"
    return Change((f"{name} on the host",), options, leaves=dict.fromkeys(parts, 0.0))


def _more_nodes(job: Job, verdict: Verdict, *, may_keep_the_batch: bool = True) -> list[Change]:
    seen, target, changes = verdict.seen, verdict.target, []
    settings = job.plan.settings
    for times in TIMES_THE_NODES:
        nodes = target.nodes * times
        keeps = may_keep_the_batch and bool(seen.batch) and seen.accumulation % times == 0
        options = ["--nnodes", str(nodes)]
        if explicit(settings, ("launch", "num_processes")):
            options += ["--num_processes", str(target.ranks * times)]
        if not keeps and (total := explicit(settings, ("deepspeed", "train_batch_size"))):
            options += ["--set", f"deepspeed.train_batch_size={total * times}"]
        leaves = dict.fromkeys(SHARDED, 1 / times)
        change = Change(
            (f"{nodes} nodes",), tuple(options), (), False, leaves, 1 if keeps else times
        )
        if keeps:
            change += _batch(job, seen, seen.batch[0], seen.accumulation // times)
        changes.append(change)
    return changes
