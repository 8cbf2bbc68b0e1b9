"""What the steps of all engines in this process share. It imports no torch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ..config.schema import Config
from ..runs.watcher import Watcher
from .timing import Timing


@dataclass(eq=False)
class Job:
    config: Config
    # The live TorchDynamoPlugin's fields.
    dynamo: Callable[[], dict[str, Any]]
    watcher: Watcher = field(default_factory=Watcher)
    # That of each engine under accelerate. It outlives the engine.
    timings: list[Timing] = field(default_factory=list)
    # The steps that the Trainer has said it will take.
    planned_steps: int | None = None


_current: Job | None = None


def start(config: Config, dynamo: Callable[[], dict[str, Any]]) -> None:
    global _current
    _current = Job(config, dynamo)


def current() -> Job:
    assert _current, "the patches are installed only after the job has started"
    return _current
