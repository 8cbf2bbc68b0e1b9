"""The run directory. Writing to it may fail, and that never stops a job.

run.json                       the job and the package versions
attempt-N/end.json             how the attempt ended (see cause.py)
attempt-N/rank-R/              the rank's output and records
"""

import contextlib
import importlib.metadata
import json
import os
import platform
import secrets
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout

from .. import __version__
from ..console import warn
from ..errors import Refusal
from ..redaction import redact_data

if TYPE_CHECKING:
    from ..config.plan import Job

FORMAT = 1
RUNS = Path("mylaunch-runs")
MANIFEST = "run.json"
PACKAGES = ("torch", "deepspeed", "accelerate", "transformers")

_warned = False


@dataclass(frozen=True)
class RunDirectory:
    path: Path

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", Path(self.path).absolute())

    @classmethod
    def open(cls, path: str | os.PathLike[str] | None = None) -> "RunDirectory":
        """The run at `path`, or the latest under ./mylaunch-runs."""
        if path is None:
            manifests = list(RUNS.glob(f"*/{MANIFEST}"))
            if not manifests:
                raise Refusal(f"There is no run under {RUNS.absolute()}. Name a run directory.")
            path = max(manifests, key=lambda file: (file.stat().st_mtime_ns, file)).parent
        run = cls(Path(path))
        found = run.manifest().get("format")
        if not isinstance(found, int):
            raise Refusal(
                f"{path} is not a run directory: it has no readable {MANIFEST}. "
                "A job prints its run directory when it starts."
            )
        if found > FORMAT:
            raise Refusal(
                f"{path} has format {found}, and this mylaunch reads up to {FORMAT}. "
                "Upgrade mylaunch."
            )
        return run

    def attempt_dir(self, attempt: int) -> Path:
        return self.path / f"attempt-{attempt}"

    def rank_dir(self, rank: int, attempt: int) -> Path:
        return self.attempt_dir(attempt) / f"rank-{rank}"

    def attempts(self) -> list[int]:
        return list(_numbered(self.path, "attempt-"))

    def rank_dirs(self, attempt: int) -> dict[int, Path]:
        return _numbered(self.attempt_dir(attempt), "rank-")

    def manifest(self) -> dict[str, Any]:
        return read_json(self.path / MANIFEST)

    def claim(self) -> FileLock:
        """Keep other jobs out for as long as the result is kept."""
        lock = FileLock(self.path / ".lock", blocking=False, thread_local=False)
        try:
            lock.acquire()
        except Timeout:
            raise Refusal(
                f"Another job is running in {self.path}. Choose another --run-dir."
            ) from None
        except (OSError, NotImplementedError):
            pass  # No locks here, or no room: the first write will say so.
        return lock

    def write_manifest(self, job: "Job", nnodes: int) -> None:
        described = job.without_secrets()[0].to_json()
        versions = {"mylaunch": __version__, "python": platform.python_version()}
        for name in PACKAGES:
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                versions[name] = importlib.metadata.version(name)
        manifest = {"format": FORMAT, "started": time.time(), "nnodes": nnodes}
        write_json(self.path / MANIFEST, {**manifest, "job": described, "versions": versions})


def new_run_name() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"


def own_rank_dir() -> Path | None:
    """This rank's folder. None outside a job, or where the folder could not be made."""
    try:
        run = RunDirectory(Path(os.environ["MYLAUNCH_RUN_DIR"]))
        folder = run.rank_dir(int(os.environ["RANK"]), int(os.environ["MYLAUNCH_ATTEMPT"]))
    except (KeyError, ValueError):
        return None
    return folder if os.path.isdir(folder) else None


def read_json(path: Path) -> dict[str, Any]:
    """The object in the file; empty if it is missing or damaged."""
    try:
        data = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return data if isinstance(data, dict) else {}


def write_json(path: Path, data: Any) -> None:
    """Replace the file in one step, so that a reader or a kill never meets half of it."""
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(json.dumps(redact_data(data), indent=1, default=repr) + "\n")
        draft.replace(path)
    except (OSError, TypeError, ValueError) as error:
        warn_unwritable(path, error)
        with contextlib.suppress(OSError):
            draft.unlink()


def warn_unwritable(path: Path, error: Exception) -> None:
    global _warned
    if not _warned:
        _warned = True
        warn(
            f"cannot write {path}: {getattr(error, 'strerror', None) or error}. The job goes on, "
            "but its logs and records will be incomplete. --run-dir chooses another place."
        )


def _numbered(folder: Path, prefix: str) -> dict[int, Path]:
    try:
        names = [
            name.removeprefix(prefix) for name in os.listdir(folder) if name.startswith(prefix)
        ]
    except OSError:
        return {}
    return {n: folder / f"{prefix}{n}" for n in sorted(int(n) for n in names if n.isdecimal())}
