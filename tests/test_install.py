"""A wheel built here runs the main job in a new environment outside the checkout."""

import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.support import ROOT, environment


@pytest.mark.download
@pytest.mark.timeout(1200)
def test_the_wheel(tmp_path):
    def run(*command):
        options = {"cwd": tmp_path, "env": environment(), "capture_output": True, "text": True}
        done = subprocess.run(command, **options, timeout=900)
        assert done.returncode == 0, done.stdout + done.stderr
        return done

    ignored = shutil.ignore_patterns(".*", "build", "*.egg-info", "mylaunch-runs", "output")
    shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)
    run(sys.executable, "-m", "build", "--outdir", "dist", "source")
    [wheel] = (tmp_path / "dist").glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert "launcher/py.typed" in names
    others = [n for n in names if not n.startswith("launcher/") and ".dist-info/" not in n]
    assert [name.partition(".data/")[2] for name in others] == ["scripts/mylaunch"]

    run(sys.executable, "-m", "venv", "env")
    run("env/bin/pip", "install", "--constraint", ROOT / "constraints.txt", wheel)
    for file in ("train.py", "configs/z3_compile.yaml"):
        shutil.copy(ROOT / file, tmp_path)
    shutil.rmtree(tmp_path / "source")
    done = run("env/bin/mylaunch", "--config", "z3_compile.yaml", "train.py")
    before, after = map(float, re.findall(r"eval loss \w+ (\S+)", done.stdout))
    assert after < before
    assert "compiling with inductor: 4 x LlamaDecoderLayer" in done.stderr
    assert (tmp_path / "output/model.safetensors").stat().st_size > 3e6
