"""Launching the scripts in scripts/."""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

import yaml

from tests.support import mylaunch

SCRIPTS = Path(__file__).parent / "scripts"
INDUCTOR = {"enabled": True, "backend": "inductor"}
AOT_EAGER = {"enabled": True, "backend": "aot_eager"}
OFF = {"enabled": False, "backend": "no"}
# With DeepSpeed's defaults a tiny model's weights are never released, and a test proves nothing.
RELEASING = {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
COMPILED = {"dynamo": {"backend": "aot_eager"}, "deepspeed": {"zero_optimization": RELEASING}}


@dataclass
class Finished:
    folder: Path
    status: int
    stdout: str
    stderr: str

    @property
    def record(self):
        return json.loads((self.folder / "run/attempt-0/rank-0/record.json").read_text())


def launch(folder, config, script, *arguments, ranks=2, flags=(), **options):
    """`script` is a file in scripts/, or a module. The options are those of `mylaunch`."""
    config = {"launch": {"timeout": 200}, **config}
    with tempfile.NamedTemporaryFile("w", suffix=".yaml", dir=folder, delete=False) as file:
        yaml.safe_dump(config, file)
    target = [SCRIPTS / script] if script.endswith(".py") else ["-m", script]
    ours = ["--config", file.name, "--run-dir", "run", "--nproc-per-node", ranks, *flags]
    done = mylaunch(*ours, *target, *arguments, cwd=folder, **options)
    return Finished(folder, done.returncode, done.stdout, done.stderr)
