"""Running the real command from a test."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MYLAUNCH = [sys.executable, str(ROOT / "scripts" / "mylaunch")]
SEARCH_PATH = filter(None, [str(ROOT / "tests/site"), os.environ.get("PYTHONPATH")])
# The second spares Inductor a trial build for each of the CPU's instruction sets.
QUICKER = {"PYTHONPATH": os.pathsep.join(SEARCH_PATH), "TORCHINDUCTOR_VEC_ISA_OK": 1}


def environment(**extra):
    """The caller's environment, less what would change a job's settings: offline, with no GPU.

    A variable that is given as None is left out.
    """
    foreign = ("ACCELERATE_", "SLURM_", "MYLAUNCH_", "TORCHELASTIC_", "PYTHONDONTWRITEBYTECODE")
    foreign += ("TORCHINDUCTOR_CACHE_DIR",)  # torch sets it when the tests import it
    kept = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
    ours = {"HF_HUB_OFFLINE": 1, "CUDA_VISIBLE_DEVICES": "", **QUICKER, **extra}
    return {name: str(value) for name, value in (kept | ours).items() if value is not None}


def mylaunch(*arguments, cwd, env=None, timeout=400, **options):
    return subprocess.run(
        [*MYLAUNCH, *map(str, arguments)],
        cwd=cwd,
        env=environment(**(env or {})),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=timeout,
        **options,
    )
