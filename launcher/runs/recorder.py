"""This rank's record. Steps are timed on the host, so recording forces no device sync."""

import contextlib
import os
import resource
import time
from typing import Any

import torch

from ..runtime import ranks
from . import compiles, coverage, phases
from .directory import own_rank_dir, write_json
from .records import RECORD_FILE, STEPS_FILE, Record, Step
from .summary import summary_lines

WRITE_EVERY_SECONDS = 10

record = Record(rank=ranks.rank())
steps: list[Step] = []
_step_began: float | None = None
_compile_seconds_before = 0.0
_steps_written = 0
_last_write = 0.0
_trains = False
_whole_models: list[str] = []


def tuned(choice: str, value: Any) -> None:
    record.tuning[choice] = value


def compiled(what: str) -> None:
    """For a whole model. Blocks are counted as they run."""
    if what not in _whole_models:
        _whole_models.append(what)


def ran_eager(notice: str) -> None:
    if notice not in record.eager:
        record.eager.append(notice)
        ranks.tell(notice)


def init_built(block: dict[str, Any]) -> None:
    record.init_block = dict(block)


def engine_built(engine: Any, dynamo: dict[str, Any]) -> None:
    global _trains, _step_began
    record.engine_block = dict(engine.config["compile"])
    record.dynamo = dynamo
    if engine.basic_optimizer is not None and not _trains:
        _trains, _step_began = True, None
        record.deepspeed = {}
    record.deepspeed = record.deepspeed or _as_json(engine.config)
    write()


def _as_json(config: dict[str, Any]) -> dict[str, Any]:
    """JSON has no infinity, which accelerate puts in for `steps_per_print`."""
    return {
        name: _as_json(value) if isinstance(value, dict) else value
        for name, value in config.items()
        if value != float("inf")
    }


def forward_started() -> None:
    """A step runs from its first forward that needs gradients, so it leaves out evaluation."""
    global _step_began, _compile_seconds_before
    if _step_began is None and (torch.is_grad_enabled() or not _trains):
        _step_began, _compile_seconds_before = time.perf_counter(), compiles.seconds()


def forward_ended() -> None:
    if not _trains:  # in an inference job, each forward is a step
        step_ended()


def step_ended() -> None:
    global _step_began
    now = time.perf_counter()
    if _step_began is not None:
        compiling = compiles.seconds() - _compile_seconds_before
        steps.append(Step(now - _step_began, compiling, note_peak(), training=_trains))
        _step_began = None
        if compiling or now - _last_write > min(WRITE_EVERY_SECONDS, len(steps) / 10):
            write()


def note_peak() -> int:
    """The peak so far, also after torch's own count has been reset."""
    if torch.cuda.is_initialized():
        peak = int(torch.cuda.max_memory_allocated())
    else:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    kind = "GPU" if torch.cuda.is_initialized() else "process"
    earlier = record.peak_bytes if record.memory_kind == kind else 0
    record.peak_bytes, record.memory_kind = max(peak, earlier), kind
    return record.peak_bytes


def write() -> None:
    global _steps_written, _last_write
    _last_write = time.perf_counter()
    note_peak()
    compiles.describe(record)
    record.split, record.has_a_data_loader = phases.medians(), phases.has_a_data_loader
    record.blocks = coverage.by_class()
    record.compiled = _whole_models + [str(b) for b in record.blocks if b.whole or b.in_parts]
    folder = own_rank_dir()
    if folder is None:
        return
    write_json(folder / RECORD_FILE, record.model_dump(mode="json"))
    # write_json has warned of a full disk.
    with contextlib.suppress(OSError), open(folder / STEPS_FILE, "a") as file:
        file.writelines(step.as_line() for step in steps[_steps_written:])
    _steps_written = len(steps)


def child_has_recorded() -> bool:
    """Whether a child process of this rank has built an engine."""
    folder = own_rank_dir()
    return folder is not None and (folder / RECORD_FILE).exists()


def close(*, summary: bool) -> None:
    write()
    if summary:
        lines = summary_lines(record, steps)
        if not (record.engine_block or {}).get("enabled"):
            lines.append("Compile is off. To turn it on: --set dynamo.backend=inductor")
        if "MYLAUNCH_RUN_DIR" in os.environ:
            lines.append(f"details: mylaunch report {os.environ['MYLAUNCH_RUN_DIR']}")
        ranks.tell("\n".join(lines))
