"""Launching the scripts in scripts/, and reading what their ranks found."""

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

    def case(self, name, rank=0):
        path = self.folder / f"results-{rank}.json"
        results = json.loads(path.read_text()) if path.exists() else {}
        assert name in results, self.stderr
        assert "crash" not in results[name], results[name]["crash"]
        return results[name]

    @property
    def record(self):
        return json.loads((self.folder / "run/attempt-0/rank-0/record.json").read_text())


def launch(folder, config, script, *arguments, flags=(), env=None):
    config = {"launch": {"nproc_per_node": 2, "timeout": 200}, **config}
    with tempfile.NamedTemporaryFile("w", suffix=".yaml", dir=folder, delete=False) as file:
        yaml.safe_dump(config, file)
    target = [SCRIPTS / script] if script.endswith(".py") else ["-m", script]
    command = ["--config", file.name, "--run-dir", "run", *flags, *target, *arguments]
    done = mylaunch(*command, cwd=folder, env=env)
    return Finished(folder, done.returncode, done.stdout, done.stderr)
