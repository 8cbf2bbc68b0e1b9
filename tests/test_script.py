"""A script sees what `python script.py` would show it."""

import json
import subprocess
import sys

import pytest

from tests.support import environment, mylaunch

SCRIPT = """
import json, sys
import launcher

if __name__ == "__main__":
    is_main = vars(sys.modules["__main__"]) is globals()
    names = sorted(globals().keys() - {"__annotations__"})
    print(json.dumps([sys.argv, __file__, sys.path[0], is_main, names, launcher.WHOSE]))
"""
SPAWNS = """
from torch.utils.data import DataLoader

def collate(rows):
    return sum(rows)

if __name__ == "__main__":
    spawned = {"num_workers": 1, "multiprocessing_context": "spawn"}
    print(list(DataLoader(range(4), 2, collate_fn=collate, **spawned)))
"""


@pytest.fixture
def project(tmp_path):
    (tmp_path / "config.yaml").write_text("launch: {nproc_per_node: 1}")
    (tmp_path / "launcher.py").write_text("WHOSE = 'the project'")
    (tmp_path / "my code").mkdir()
    (tmp_path / "my code/launcher.py").write_text("WHOSE = 'the script'")
    for name in ("my code/main.py", "module.py"):
        (tmp_path / name).write_text(SCRIPT)
    return tmp_path


@pytest.mark.parametrize("target", [["my code/main.py"], ["-m", "module"]])
def test_as_python_runs_it_even_beside_another_launcher(project, target):
    command, env = [*target, "--config", "a b", "--", "-m"], {"PYTHONPATH": project}
    ours = mylaunch("--config", "config.yaml", *command, cwd=project, env=env)
    plain = subprocess.check_output([sys.executable, *command], cwd=project, env=environment(**env))
    assert json.loads(ours.stdout) == json.loads(plain), ours.stderr


def test_spawned_data_loader_workers(project):
    (project / "spawns.py").write_text(SPAWNS)
    done = mylaunch("--config", "config.yaml", "spawns.py", cwd=project)
    assert done.stdout == "[1, 5]\n", done.stderr
