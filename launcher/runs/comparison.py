"""The verdict of `mylaunch compare`, from the run directories of its trials."""

import math
import statistics
from dataclasses import dataclass
from typing import Any

from ..errors import MylaunchError
from .directory import FORMAT, RunDirectory, read_json
from .records import TRIAL_FILE, steady
from .report import ranks_of

# Fused kernels round differently, and 16-bit floats have few digits to begin with.
TOLERANCE, HALF_PRECISION_TOLERANCE = 1e-3, 2e-2
# From five steps on, the least and the greatest hold the true median with 94% confidence.
FEWEST_STEPS = 5
# Two runs of one job differ by this much, however steady the steps of each are.
NOISE = 1.05
BUSY = 0.2


@dataclass(frozen=True)
class Trial:
    losses_by_rank: list[list[float]]
    first_step: int
    half_precision: bool
    drew_random_numbers: bool
    steady_steps: list[float]
    compile_seconds: float
    peak_bytes: int
    graphs: int
    # The share of the processors' time that other processes took while it ran.
    disturbance: float = 0

    @property
    def step_seconds(self) -> float | None:
        return statistics.median(self.steady_steps) if self.steady_steps else None

    @property
    def step_range(self) -> tuple[float, float] | None:
        """Where the true median lies, by the sign test: about the root of n places either side."""
        ordered = sorted(self.steady_steps)
        outside = max(int((len(ordered) - 1) / 2 - math.sqrt(len(ordered))), 0)
        return (ordered[outside], ordered[-1 - outside]) if ordered else None

    @classmethod
    def read(cls, run: RunDirectory) -> "Trial":
        facts = [read_json(folder / TRIAL_FILE) for folder in run.rank_dirs(0).values()]
        ranks = ranks_of(run)
        if not ranks or not all(facts):
            raise MylaunchError(
                "The script ended without an optimizer step on a DeepSpeed engine, so there is "
                f"nothing to compare. Its output is in {run.path}."
            )
        record, steps = ranks[0]
        return cls(
            [rank["losses"] for rank in facts],
            facts[0]["first_step"],
            facts[0]["half_precision"],
            any(rank["drew_random_numbers"] for rank in facts),
            steady(steps),
            record.compile_seconds,
            max(record.peak_bytes for record, _ in ranks),
            record.graphs,
        )

    def as_data(self) -> dict[str, Any]:
        means = [sum(step) / len(step) for step in zip(*self.losses_by_rank, strict=False)]
        names = (
            "step_seconds",
            "step_range",
            "disturbance",
            "compile_seconds",
            "peak_bytes",
            "graphs",
        )
        losses = [loss if math.isfinite(loss) else None for loss in means]
        return {"losses": losses} | {name: getattr(self, name) for name in names}


def loss_difference(eager: Trial, compiled: Trial) -> float:
    """The largest relative difference, over all ranks and steps."""
    if eager.first_step != compiled.first_step:
        raise MylaunchError(
            f"One trial began at step {eager.first_step} and the next at {compiled.first_step}: "
            "the script resumed from a checkpoint. Choose --steps below its first save."
        )
    first, second = ([x for rank in t.losses_by_rank for x in rank] for t in (eager, compiled))
    if len(first) != len(second) or not all(map(math.isfinite, first + second)):
        return math.inf
    return max(abs(a - b) / max(abs(a), abs(b), 1e-8) for a, b in zip(first, second, strict=True))


def tolerance(trial: Trial) -> float:
    return HALF_PRECISION_TOLERANCE if trial.half_precision else TOLERANCE


def verdict(eager: Trial, compiled: Trial, same_random: Trial | None) -> dict[str, Any]:
    """Losses come from `same_random` where there is one; times always from `compiled`."""
    difference = loss_difference(eager, same_random or compiled)
    speedup = spread = pays_after = None
    if eager.step_seconds and compiled.step_seconds and eager.step_range and compiled.step_range:
        speedup = eager.step_seconds / compiled.step_seconds
        (least, most), (its_least, its_most) = eager.step_range, compiled.step_range
        spread = least / its_most, most / its_least
        saved = eager.step_seconds - compiled.step_seconds
        pays_after = math.ceil(compiled.compile_seconds / saved) if saved > 0 else None
    return {
        "format": FORMAT,
        "steps": len(eager.losses_by_rank[0]),
        "same_losses": difference <= tolerance(eager),
        "loss_difference": difference if math.isfinite(difference) else None,
        "tolerance": tolerance(eager),
        "losses_with_eager_random_numbers": same_random is not None,
        "speedup": speedup,
        "speedup_range": spread,
        "cannot_tell": _doubt(eager, compiled, spread),
        "pays_after_steps": pays_after,
        "eager": eager.as_data(),
        "compiled": compiled.as_data() | {"losses": (same_random or compiled).as_data()["losses"]},
    }


def _doubt(eager: Trial, compiled: Trial, spread: tuple[float, float] | None) -> str | None:
    steps = min(len(trial.steady_steps) for trial in (eager, compiled))
    if spread is None or steps < FEWEST_STEPS:
        return f"only {steps} steps ran without a compile; raise --steps"
    if (busy := max(eager.disturbance, compiled.disturbance)) > BUSY:
        return f"other processes took {busy:.0%} of the processors; run it on an idle machine"
    if spread[0] < NOISE and spread[1] > 1 / NOISE:
        return "the difference is within the spread"
    return None


def as_text(result: dict[str, Any]) -> str:
    eager, compiled, difference = result["eager"], result["compiled"], result["loss_difference"]
    losses = "the same" if result["same_losses"] else "DIFFERENT"
    losses += f" over {result['steps']} steps ("
    losses += "not finite" if difference is None else f"at most {difference:.1e} apart"
    losses += f", allowed {result['tolerance']:g})"
    if result["losses_with_eager_random_numbers"]:
        losses += ", in an untimed run with eager's random numbers"
    speed, payback = f"cannot tell: {result['cannot_tell']}", "unknown"
    if speedup := result["speedup"]:
        if not result["cannot_tell"]:
            speed = f"{speedup:.2f}x faster" if speedup >= 1 else f"{1 / speedup:.2f}x slower"
            steps = result["pays_after_steps"]
            payback = "never" if steps is None else f"after {steps} steps"
        times = [
            "{:.3g} s ({:.3g} to {:.3g})".format(trial["step_seconds"], *trial["step_range"])
            for trial in (eager, compiled)
        ]
        speed += f"\na step:   {times[0]} eager, {times[1]} compiled"
        speed += "; a speed-up of {:.2f}x to {:.2f}x".format(*result["speedup_range"])
    mib = [f"{trial['peak_bytes'] / 2**20:.0f} MiB" for trial in (eager, compiled)]
    return (
        f"losses:   {losses}\n"
        f"speed:    {speed}\n"
        f"memory:   {mib[0]} eager, {mib[1]} compiled (peak of a rank)\n"
        f"pays off: {payback} (compiling took {compiled['compile_seconds']:.1f} s)"
    )
