"""Run a job's first rank on a hollow stand-in GPU."""

import contextlib
import importlib.util
import itertools
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from .. import boot
from ..config.plan import Job, Placement, Plan
from ..config.settings import Setting
from ..console import say
from ..errors import MylaunchError, Refusal
from ..runs.records import ESTIMATE_VARIABLE
from ..standin import Unavailable, build
from ..standin.node import Node
from ..supervision import rank_variables
from .observation import ACTIVITY_FILE, OBSERVATION_FILE, Observation, Request
from .target import Target

# Where a node's memory is not known, nothing is done differently for lack of it.
AMPLE_HOST_BYTES = 2**40
PROGRESS_SECONDS = 15
LAST_LINES = 15
# Variables that would make the rank one of a real job, or give it that job's folders.
INHERITED = ("SLURM_", "OMPI_", "PMI", "MPI_", "TORCHELASTIC_", "MYLAUNCH_", "DS_ACCELERATOR")


class ScriptFailed(MylaunchError):
    def __init__(self, message: str, exit_status: int) -> None:
        super().__init__(message)
        self.exit_status = exit_status


def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


class Trial:
    def __init__(self, process: "subprocess.Popen[bytes]", folder: Path) -> None:
        self._process, self._folder = process, folder

    def result(self, label: str) -> Observation:
        began = time.monotonic()
        while True:
            with contextlib.suppress(subprocess.TimeoutExpired):
                status = self._process.wait(PROGRESS_SECONDS)
                break
            activity = (self._folder / ACTIVITY_FILE).read_text()
            say(f"{label}: {activity} ({time.monotonic() - began:.0f} s)")
        file = self._folder / OBSERVATION_FILE
        seen = Observation.model_validate_json(file.read_bytes()) if file.exists() else None
        if status and not (seen and seen.unsized and not seen.failure):
            raise self._failure(seen, 128 - status if status < 0 else status)
        if not (seen and seen.has_engine):
            raise Refusal(
                "The script built no DeepSpeed engine, so there is nothing to estimate. Pass a "
                "--config with a deepspeed section, and use accelerator.prepare, the Trainer or "
                "deepspeed.initialize."
            )
        return seen

    def _failure(self, seen: Observation | None, status: int) -> MylaunchError:
        lines = (self._folder / "log").read_text(errors="replace").splitlines()
        if seen and seen.failure and seen.failure.is_ours:
            return Refusal(f"{seen.failure.place}: {seen.failure.text}")
        if status == Refusal.exit_status and (ours := _last_message(lines)):
            return Refusal(ours)
        if seen and seen.failure:
            place = f" at {seen.failure.place}" if seen.failure.place else ""
            cause = f"The script fails{place}: {seen.failure.text}"
        else:
            cause = f"The script ends with status {status}."
        lines = [line for line in lines if not line.startswith("frame #")]  # a stack of C++
        return ScriptFailed("\n".join([cause, "Its last lines:", *lines[-LAST_LINES:]]), status)


def _last_message(lines: list[str]) -> str:
    ours = itertools.takewhile(lambda line: line.startswith("mylaunch: "), reversed(lines))
    return "\n".join(line.removeprefix("mylaunch: ") for line in reversed(list(ours)))


def prepare() -> None:
    """Builds the device, which takes a minute the first time."""
    try:
        build.library(announce=say)
    except Unavailable as error:
        raise Refusal(str(error)) from None


@contextlib.contextmanager
def started(job: Job, target: Target, *, turn_checkpointing_on: bool = False) -> Iterator[Trial]:
    """Nothing that it has written outlasts this context."""
    prefix = "mylaunch-estimate-no-real-weights-"
    with tempfile.TemporaryDirectory(prefix=prefix, ignore_cleanup_errors=True) as name:
        folder = Path(name)
        (folder / ACTIVITY_FILE).write_text("starting")
        request = Request(
            folder=str(folder),
            host_bytes=target.host_bytes or AMPLE_HOST_BYTES,
            turn_checkpointing_on=turn_checkpointing_on,
        )
        cache: dict[tuple[str, ...], Setting] = {
            ("compile_cache",): Setting(str(folder / "compiled"), "mylaunch estimate", True)
        }
        job = replace(job, plan=Plan(job.plan.settings | cache))
        environ = _environment(job, target, folder) | {ESTIMATE_VARIABLE: request.model_dump_json()}
        with open(folder / "log", "wb") as log:
            process = subprocess.Popen(
                boot.command("estimate.isolated"),
                env=environ,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            yield Trial(process, folder)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _environment(job: Job, target: Target, folder: Path) -> dict[str, str]:
    placement = Placement(target.per_node, target.nodes, gpus=target.per_node)
    slots = [target.per_node] * target.nodes
    environ = {name: value for name, value in os.environ.items() if not name.startswith(INHERITED)}
    environ |= rank_variables.node_variables(job, placement)
    # Nothing listens at this address, and the stand-in connects to nothing.
    environ |= rank_variables.torchrun_variables(slots, 0, 0, ("127.0.0.1", 29500))
    environ.pop("TORCHINDUCTOR_CACHE_DIR", None)
    (folder / "tmp").mkdir()
    environ |= {
        rank_variables.JOB_VARIABLE: rank_variables.job_file(job),
        "TMPDIR": str(folder / "tmp"),
        "TRITON_CACHE_DIR": str(folder / "triton"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "OMP_NUM_THREADS": "1",
    }
    memory = target.card.bytes - target.allowance
    return Node(min(target.per_node, 16), memory, triton=has_triton(), hollow=True).environment(
        environ
    )
