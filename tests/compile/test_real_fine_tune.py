"""A real model, real text and an unchanged Trainer script, against plain eager torch."""

import json
import subprocess
import sys

import pytest

from launcher.runs.records import read_record
from tests.jobs import SCRIPTS
from tests.support import ROOT, environment, mylaunch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ONLINE = {"HF_HUB_OFFLINE": None}
DISTANCE = f"""
import sys
sys.modules["deepspeed"] = None  # so that importing it fails
from transformers import AutoModelForCausalLM
ours, eager, start = (
    AutoModelForCausalLM.from_pretrained(name).float().state_dict()
    for name in ("compiled", "eager", "{MODEL}")
)
def distance(first, second):
    return sum(float((first[name] - second[name]).square().sum()) for name in first) ** 0.5
print(distance(ours, eager) / distance(eager, start))
"""


@pytest.mark.download
@pytest.mark.timeout(1500)
def test_smollm2_on_the_flash_path(tmp_path):
    def python(*arguments):
        options = {"cwd": tmp_path, "env": environment(**ONLINE), "text": True, "timeout": 600}
        done = subprocess.run([sys.executable, *arguments], capture_output=True, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    script = [SCRIPTS / "finetune.py", MODEL]
    python(*script, "eager", "4")
    command = ["--config", ROOT / "configs/z3_compile.yaml", "--run-dir", "run", *script]
    done = mylaunch(*command, "compiled", "2", cwd=tmp_path, env=ONLINE, timeout=900)
    assert done.returncode == 0, done.stderr

    for rank in 0, 1:
        record = read_record(tmp_path / f"run/attempt-0/rank-{rank}")
        assert record.compiled == ["30 x LlamaDecoderLayer"]
        assert record.graphs <= 6 and record.breaks == 0
    ours, eager = (
        json.loads((tmp_path / name / "losses.json").read_text()) for name in ("compiled", "eager")
    )
    assert ours == pytest.approx(eager, rel=2e-3)
    assert ours[-1] < 0.7 * ours[0]
    assert float(python("-c", DISTANCE)) < 0.01
