"""Try changes to a job, and keep those that a trial shows to work."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from ..config.plan import Job
from ..console import say
from ..errors import MylaunchError
from . import changes, trial
from .changes import Change
from .target import Target
from .verdict import Verdict

MOST_SUGGESTIONS, MOST_TRIALS = 3, 8
# A lower stage is worth a line if it takes this share off the slow end of a step's time.
LEAST_GAIN = 0.03

# The job and its target, had the change been typed.
Retyped = Callable[[Change], tuple[Job, Target]]


@dataclass(frozen=True)
class Suggestion:
    change: Change
    verdict: Verdict

    def as_data(self) -> dict[str, Any]:
        shown = (
            "fits",
            "peak_allocated_bytes",
            "peak_reserved_bytes",
            "host_bytes",
            "step_seconds",
        )
        return {
            "change": self.change.title,
            "words": self.change.words,
            "options": list(self.change.options),
            "script_arguments": list(self.change.arguments),
            **{key: self.verdict.as_data()[key] for key in shown},
        }


def suggest(job: Job, verdict: Verdict, retyped: Retyped) -> list[Suggestion]:
    if verdict.fits != "no":
        lower = changes.lower_stage(verdict)
        faster = verdict.step_seconds[1] * (1 - LEAST_GAIN)
        tried = _tried([lower] if lower else [], retyped)
        return [s for s in tried if s.verdict.fits == "yes" and s.verdict.step_seconds[1] < faster]
    found: list[Suggestion] = []
    waiting = iter(dict.fromkeys(changes.candidates(job, verdict)))
    at_once, trials = min(len(os.sched_getaffinity(0)), MOST_SUGGESTIONS), 0
    while len(found) < MOST_SUGGESTIONS and trials < MOST_TRIALS:
        needed = (c for c in waiting if not any(_makes_needless(s, c) for s in found))
        if not (batch := list(itertools.islice(needed, at_once))):
            break
        trials += len(batch)
        for new in _tried(batch, retyped):
            is_needless = any(_makes_needless(old, new.change) for old in found)
            if not _has_its_batch(new, verdict):
                say(f"trying {new.change.title}: no use. The script keeps its own batch sizes.")
            elif new.verdict.fits != "no" and not is_needless:
                found.append(new)
    return found[:MOST_SUGGESTIONS]


def _makes_needless(found: Suggestion, other: Change) -> bool:
    """One that fits well makes needless another that does the same, and more."""

    def levers(change: Change) -> set[str]:
        return {"".join(filter(str.isalpha, what)) for what in change.what}

    return found.verdict.fits == "yes" and levers(found.change) <= levers(other)


def _has_its_batch(new: Suggestion, old: Verdict) -> bool:
    """A script may take no notice of a key, and then trains on another global batch."""

    def samples(verdict: Verdict) -> int:
        groups = verdict.target.ranks // verdict.seen.sequence_group
        return [*verdict.seen.batch, 1][0] * verdict.seen.accumulation * groups

    return (new.change.batch_factor or 1) > 1 or samples(new.verdict) == samples(old)


def _tried(batch: list[Change], retyped: Retyped) -> Iterator[Suggestion]:
    with contextlib.ExitStack() as stack:
        running = []
        for change in batch:
            label = f"trying {change.title}"
            with _or_passed_over(label):
                job, target = retyped(change)
                begun = trial.started(
                    job, target, turn_checkpointing_on=change.turns_checkpointing_on
                )
                running.append((change, target, label, stack.enter_context(begun)))
                say(label)
        for change, target, label, run in running:
            with _or_passed_over(label):
                verdict = Verdict(run.result(label), target)
                say(f"{label}: {verdict.headline}")
                yield Suggestion(change, verdict)


@contextlib.contextmanager
def _or_passed_over(label: str) -> Iterator[None]:
    try:
        yield
    except MylaunchError as error:
        say(f"{label}: no use. {str(error).splitlines()[0]}")
