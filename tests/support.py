"""Running the real command from a test."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MYLAUNCH = [sys.executable, str(ROOT / "scripts" / "mylaunch")]


def environment(**extra):
    """The caller's environment, less what would change a job's settings, and offline."""
    foreign = ("ACCELERATE_", "SLURM_", "MYLAUNCH_", "TORCHELASTIC_")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
    return {**kept, "HF_HUB_OFFLINE": "1", **{name: str(value) for name, value in extra.items()}}


def mylaunch(*arguments, cwd, env=None, timeout=400):
    return subprocess.run(
        [*MYLAUNCH, *map(str, arguments)],
        cwd=cwd,
        env=environment(**(env or {})),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
