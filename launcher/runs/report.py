"""A run directory as data and as text, for a job that has ended, was killed or still runs."""

from dataclasses import asdict
from typing import Any

from . import advice
from .cause import exit_status, root_cause
from .directory import FORMAT, RunDirectory
from .records import Record, Step, read_record, read_steps, steady_seconds
from .summary import summary_lines, warnings


def ranks_of(run: RunDirectory) -> list[tuple[Record, list[Step]]]:
    """What each rank of the last attempt has recorded so far."""
    folders = run.rank_dirs(max(run.attempts(), default=0)).values()
    return [(record, read_steps(folder)) for folder in folders if (record := read_record(folder))]


def as_data(run: RunDirectory) -> dict[str, Any]:
    cause, ranks = root_cause(run), ranks_of(run)
    return {
        "format": FORMAT,
        "run_dir": str(run.path),
        "versions": run.manifest().get("versions", {}),
        "attempts": len(run.attempts()),
        "exit_status": exit_status(run),
        "cause": asdict(cause) if cause else None,
        "time": advice.time_split([record for record, _ in ranks]),
        "ranks": [
            record.model_dump(mode="json")
            | {
                "steps": len(steps),
                "first_step_seconds": steps[0].seconds if steps else None,
                "step_seconds": steady_seconds(steps),
                "warnings": warnings(record),
            }
            for record, steps in ranks
        ],
    }


def as_text(run: RunDirectory) -> str:
    status, attempts = exit_status(run), len(run.attempts())
    state = "still running, or killed" if status is None else f"ended with status {status}"
    versions = run.manifest().get("versions", {})
    lines = [
        f"{run.path}: {state}" + (f", in attempt {attempts}" if attempts > 1 else ""),
        ", ".join(f"{name} {version}" for name, version in versions.items()),
    ]
    ranks = ranks_of(run)
    if not ranks:
        lines.append("No rank has built an engine.")
    if split := advice.time_split([record for record, _ in ranks]):
        lines += ["", *advice.as_lines(split)]
    for record, steps in ranks:
        lines += ["", f"rank {record.rank}", *(f"  {line}" for line in _rank_lines(record, steps))]
    if cause := root_cause(run):
        lines += ["", cause.render()]
    return "\n".join(lines)


def _rank_lines(record: Record, steps: list[Step]) -> list[str]:
    lines = summary_lines(record, steps)
    lines += [f"tuned: {choice} = {value}" for choice, value in record.tuning.items()]
    for label, reasons in ("break", record.break_reasons), ("recompile", record.recompile_reasons):
        for reason in reasons:
            lines += [
                f"{label}: {reason.text}",
                *([f"  at {reason.place}"] if reason.place else []),
            ]
    return lines
