"""`mylaunch compare`: the user's script for some steps eager, then compiled."""

import contextlib
import json
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..console import say
from ..errors import MylaunchError, Refusal
from .estimate import add_unprotected_flag
from .options import job_from, job_parser

if TYPE_CHECKING:
    from ..config.plan import Job
    from ..runs.comparison import Trial


def main(argv: list[str]) -> int:
    parser = job_parser("mylaunch compare", "Run a script eager and compiled, and compare the two.")
    parser.add_argument("--steps", metavar="N", type=int, default=10, help="default: 10")
    parser.add_argument("--json", action="store_true", help="print JSON, for tools")
    add_unprotected_flag(parser)
    args = parser.parse_args(argv)
    if args.steps < 2:
        raise Refusal("--steps must be 2 or more: the first step compiles, and is not timed.")
    job = job_from(args)
    from ..isolation import kernel
    from ..runs import comparison
    from ..runs.directory import RUNS, new_run_name

    launch = job.plan.config.launch
    if launch.nnodes not in ("auto", 1) or launch.hostfile:
        raise Refusal("compare runs on one node. Pass --nnodes 1, and no hostfile.")
    kernel.require(unprotected=args.unprotected)
    folder = Path(launch.run_dir or RUNS / f"{new_run_name()}-compare")
    eager = _trial(job, folder / "eager", args.steps, {("dynamo", "backend"): "no"})
    compiled = _trial(job, folder / "compiled", args.steps, {})
    if not compiled.graphs:
        raise Refusal("Nothing was compiled. Name a backend: --set dynamo.backend=inductor.")
    same_random = None
    differ = comparison.loss_difference(eager, compiled) > comparison.tolerance(eager)
    if eager.drew_random_numbers and differ:
        # Inductor draws dropout's numbers its own way. Eager's way is slower, so it is not timed.
        same_random = _trial(job, folder / "same-random", args.steps, {}, eager_random=True)
    result = comparison.verdict(eager, compiled, same_random)
    print(json.dumps(result, indent=2) if args.json else comparison.as_text(result))
    return 0 if result["same_losses"] else 1


def _trial(
    job: "Job", folder: Path, steps: int, changes: dict[Any, Any], eager_random: bool = False
) -> "Trial":
    from ..config.plan import Plan
    from ..config.settings import Setting
    from ..runs.comparison import Trial
    from ..runs.directory import RunDirectory
    from ..runs.records import TRIAL_VARIABLE
    from .stack import clean_stdout

    if folder.exists():
        raise Refusal(f"{folder} holds an earlier trial. Name another --run-dir.")
    changes = changes | {
        ("launch", "run_dir"): str(folder),
        ("launch", "max_restarts"): 0,
        ("launch", "env", TRIAL_VARIABLE): json.dumps(
            {"steps": steps, "eager_random": eager_random}
        ),
    }
    forced = {key: Setting(value, "mylaunch compare", True) for key, value in changes.items()}
    say(f"compare: {steps} steps, {folder.name}")
    before = _processor_seconds()
    with clean_stdout():
        status = _run_isolated(replace(job, plan=Plan(job.plan.settings | forced)), folder)
    if status:
        error = MylaunchError(f"The {folder.name} trial failed, so there is nothing to compare.")
        error.exit_status = status
        raise error
    total, others = (now - then for now, then in zip(_processor_seconds(), before, strict=True))
    return replace(Trial.read(RunDirectory(folder)), disturbance=max(others / total, 0))


def _run_isolated(job: "Job", folder: Path) -> int:
    """Only its records, what it compiles and what it downloads from the Hub outlast it."""
    from ..cluster.layout import Layout
    from ..cluster.node import entry_point, run_here
    from ..config.compile_cache import folder_for
    from ..isolation import kernel

    kept = [folder, folder_for(job.plan), kernel.hugging_face_caches()[kernel.HUB]]
    for path in kept:
        with contextlib.suppress(OSError):
            path.mkdir(parents=True, exist_ok=True)

    def run() -> int:
        kernel.enter(Path(scratch), list(filter(Path.is_dir, kept)))
        return run_here(job, Layout.of(job))

    prefix = "mylaunch-compare-"
    with tempfile.TemporaryDirectory(prefix=prefix, ignore_cleanup_errors=True) as scratch:
        return kernel.in_a_child(entry_point(run))


def _processor_seconds() -> tuple[float, float]:
    """On the processors that this job may use: all their time, and what others took of it."""
    import psutil

    ours = psutil.Process()
    usable = [times for n, times in enumerate(psutil.cpu_times(True)) if n in ours.cpu_affinity()]
    total = sum(sum(times) - times.guest - times.guest_nice for times in usable)
    busy = total - sum(times.idle + times.iowait for times in usable)
    return total, busy - sum(ours.cpu_times()[:4])
