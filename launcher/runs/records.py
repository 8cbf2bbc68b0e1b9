"""What each rank records about compile and speed. The run directory's format version covers it."""

import contextlib
import json
import statistics
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

RECORD_FILE = "record.json"
STEPS_FILE = "steps.jsonl"
TRIAL_FILE = "trial.json"
TRIAL_VARIABLE = "MYLAUNCH_TRIAL"
ESTIMATE_VARIABLE = "MYLAUNCH_ESTIMATE"


class Reason(BaseModel):
    text: str
    place: str


class Blocks(BaseModel):
    """How the blocks of one class have run. The rest of `count` never ran compiled."""

    name: str
    count: int = 0
    whole: int = 0
    in_parts: int = 0
    eager: int = 0
    # Why some did not run as one graph.
    cause: Reason | None = None

    def __str__(self) -> str:
        compiled = self.whole + self.in_parts
        share = "" if compiled == self.count else f"{compiled} of "
        parts = f" ({self.in_parts} in parts)" if self.in_parts else ""
        return f"{share}{self.count} x {self.name}{parts}"


class Spent(BaseModel):
    """Of `of` blocks and other modules, `count` keep their weights, gradients or activations."""

    kind: str
    count: int
    of: int
    bytes: int
    # What allows no more, if not the budget.
    limit: str | None = None


class Budget(BaseModel):
    """`memory_budget` in the latest micro-batch. `frugal` is the need with nothing spent."""

    limit: int
    frugal: int
    spent: list[Spent]
    is_auto: bool = False


class Split(BaseModel):
    """The medians over recent steps, from one optimizer step's end to the next."""

    steps: int
    data: float
    compute: float
    waiting: float
    optimizer: float
    tokens: float | None = None
    padding: float | None = None

    @property
    def seconds(self) -> float:
        return self.data + self.compute + self.waiting + self.optimizer


class Position(BaseModel):
    """Where training stands. `seconds_a_step` counts evaluations and saves, and no compiles."""

    step: int = 0
    of: int | None = None
    loss: float | str | None = None
    loss_step: int = 0
    seconds_a_step: float | None = None


class Record(BaseModel):
    rank: int
    init_block: dict[str, Any] | None = None
    engine_block: dict[str, Any] | None = None
    dynamo: dict[str, Any] = {}
    deepspeed: dict[str, Any] = {}
    tuning: dict[str, Any] = {}
    compiled: list[str] = []
    blocks: list[Blocks] = []
    eager: list[str] = []
    graphs: int = 0
    breaks: int = 0
    recompiles: int = 0
    recompile_limit_hit: bool = False
    backward_captures: int = 0
    cache_hits: int = 0
    compile_seconds: float = 0
    break_reasons: list[Reason] = []
    recompile_reasons: list[Reason] = []
    peak_bytes: int = 0
    memory_kind: str = "process"
    budget: Budget | None = None
    split: Split | None = None
    has_a_data_loader: bool = True
    position: Position | None = None


class Step(NamedTuple):
    seconds: float
    compile_seconds: float
    peak_bytes: int
    # False for a forward of an engine that has no optimizer.
    training: bool

    def as_line(self) -> str:
        return json.dumps(self._asdict()) + "\n"


def read_record(folder: Path) -> Record | None:
    try:
        return Record.model_validate_json((folder / RECORD_FILE).read_bytes())
    except (OSError, ValueError):
        return None


def read_steps(folder: Path) -> list[Step]:
    steps = []
    with contextlib.suppress(OSError), open(folder / STEPS_FILE, "rb") as file:
        for line in file:
            with contextlib.suppress(ValueError, TypeError):  # a kill may cut the last line
                steps.append(Step(**json.loads(line)))
    return of_the_job(steps)


def of_the_job(steps: list[Step]) -> list[Step]:
    """The training steps, or the forwards of a job that does not train."""
    return [step for step in steps if step.training] or steps


def steady(steps: list[Step]) -> list[float]:
    """The seconds of each step, less the first and those that compiled."""
    return [step.seconds for step in steps[1:] if not step.compile_seconds]


def steady_seconds(steps: list[Step]) -> float | None:
    return statistics.median(steady(steps)) if steady(steps) else None
