"""The Python interface, and the direction of imports."""

import ast
import re
import subprocess
import sys

import pytest

import launcher
from tests.support import ROOT, environment

CONFIG = ROOT / "configs/z3_compile.yaml"
# The modules at the top of the package, such as `errors`, are for all.
MAY_IMPORT = {
    "config": set(),
    "runtime": set(),
    "standin": set(),
    "isolation": {"runtime"},
    "runs": {"config", "runtime"},
    "supervision": {"config", "runtime", "runs"},
    "cluster": {"config", "supervision"},
    "sharding": {"config", "runtime", "runs"},
    "compile": {"config", "runtime", "runs", "sharding"},
    "tuning": {"config", "runtime", "runs", "sharding"},
    "tensors": {"runtime", "runs", "sharding"},
    "libraries": {"runtime", "runs", "tensors"},
    "checkpoints": {"runtime", "runs", "sharding", "tensors"},
    "step": {"config", "runtime", "runs", "sharding", "tensors", "compile", "tuning"}
    | {"checkpoints"},
    "integration": {"config", "runtime", "runs", "sharding", "tensors", "compile", "tuning"}
    | {"checkpoints", "step", "libraries"},
    "estimate": {"config", "runtime", "runs", "supervision", "cluster", "standin", "tuning"}
    | {"step", "isolation"},
    "cli": {"config", "runs", "cluster", "compile", "checkpoints", "integration", "estimate"}
    | {"isolation"},
}


def test_resolve():
    resolved = launcher.resolve(launcher.load_config(CONFIG, ["dynamo.backend=aot_eager"]))
    assert resolved["deepspeed"]["compile"] == {"enabled": True, "backend": "aot_eager"}
    assert resolved["dynamo"]["backend"] == "aot_eager"
    assert "--set" in resolved["sources"]["dynamo.backend"]


def test_a_bad_config_raises_our_error():
    with pytest.raises(launcher.MylaunchError, match="inductor"):
        launcher.load_config(CONFIG, ["dynamo.backend=inductr"])


def test_the_example_of_the_docs():
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.S)
    command = [sys.executable, "-c", example]
    done = subprocess.run(
        command, cwd=ROOT, env=environment(), capture_output=True, text=True, timeout=200
    )
    assert done.stdout.count("{'enabled': True, 'backend': 'aot_eager'}") == 2, done.stderr
    assert re.search(r"graphs [12], breaks 0", done.stderr)


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_imports_go_one_way(layer):
    for file in (ROOT / "launcher" / layer).rglob("*.py"):
        depth = len(file.relative_to(ROOT / "launcher").parts)
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [getattr(node, "module", None) or alias.name for alias in node.names]
                tops, level = {name.partition(".")[0] for name in names}, getattr(node, "level", 0)
                assert level or "launcher" not in tops, f"{file}: imports must be relative"
                if level == depth:
                    assert tops & MAY_IMPORT.keys() <= MAY_IMPORT[layer] | {layer}, file


def test_every_folder_has_its_place_in_that_order():
    assert {file.parent.name for file in ROOT.glob("launcher/*/__init__.py")} == MAY_IMPORT.keys()
