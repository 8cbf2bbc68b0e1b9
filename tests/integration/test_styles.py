"""Unchanged scripts in three styles, on two ranks, against one plain PyTorch process."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import models
import pytest
import torch
from deepspeed.runtime.config import DeepSpeedConfig
from harness import start_anew
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.jobs import AOT_EAGER, INDUCTOR, OFF, RELEASING, SCRIPTS
from tests.support import environment

STYLES = ["accelerate", "trainer", "deepspeed"]
DEEPSPEED = {"zero_optimization": RELEASING, "gradient_clipping": 0}
ROWS = 12


@pytest.fixture
def llama(tmp_path_factory):
    """Each process writes its own copy, which `save_pretrained` would do only on rank 0."""
    torch.manual_seed(0)
    folder, model = tmp_path_factory.mktemp("llama"), models.llama(12)
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    save_file(model.state_dict(), folder / "model.safetensors")
    return folder


def update_error(start, found, expected):
    def distance(other):
        return sum((expected[k] - other[k]).square().sum() for k in expected).sqrt()

    return distance(found) / distance(load_file(start / "model.safetensors"))


def run_in_this_rank(monkeypatch, *arguments):
    """Spares a launch. Afterwards both ranks' files are there, and models are whole again."""
    monkeypatch.setattr(sys, "argv", ["styles.py", *map(str, arguments)])
    monkeypatch.setattr(DeepSpeedConfig, "__init__", DeepSpeedConfig.__init__)  # it gets watched
    runpy.run_path(SCRIPTS / "styles.py", run_name="__main__")
    torch.distributed.barrier()
    start_anew({})


def check(folder, llama, block):
    ranks = [json.loads((folder / f"found-{rank}.json").read_text()) for rank in (0, 1)]
    for rank in ranks:
        assert rank["engine_block"] == block
        assert rank["init_blocks"] and all(seen == block for seen in rank["init_blocks"])
        assert rank["breaks"] == 0
        assert 1 <= rank["graphs"] <= 6 if block["enabled"] else rank["graphs"] == 0

    steps = [first + second for first, second in zip(*(r["seen"] for r in ranks), strict=True)]
    assert sorted(row for step in steps for row in step) == list(range(ROWS))
    plain = AutoModelForCausalLM.from_pretrained(llama)
    optimizer = torch.optim.AdamW(plain.parameters(), lr=1e-3, weight_decay=0)
    for step in steps:
        ids = torch.stack([models.numbered_row(number) for number in step])
        plain(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    found = torch.load(folder / "weights-0.pt")
    assert update_error(llama, found, plain.state_dict()) < 1e-3


@pytest.mark.parametrize(
    "style", [STYLES[0], *(pytest.param(style, marks=pytest.mark.long) for style in STYLES[1:])]
)
def test_inductor_from_the_config(launch, tmp_path, llama, style):
    config = {"dynamo": {"backend": "inductor"}, "deepspeed": DEEPSPEED}
    job = launch(tmp_path, config, "styles.py", style, llama)
    assert job.status == 0, job.stderr
    check(tmp_path, llama, INDUCTOR)
    assert "zero.Init and the engine: " + json.dumps(INDUCTOR) in job.stderr
    assert "\x1b" not in job.stderr


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.ranks({"deepspeed": DEEPSPEED})
def test_backend_from_the_script(monkeypatch, llama, style):
    run_in_this_rank(monkeypatch, style, llama, "--backend", "aot_eager", "--evaluate-first")
    check(Path(), llama, AOT_EAGER)
    if style == "trainer":
        ids = torch.stack([models.numbered_row(number) for number in range(ROWS)])
        before = AutoModelForCausalLM.from_pretrained(llama)(input_ids=ids, labels=ids).loss.item()
        evaluation = json.loads(Path("evaluation.json").read_text())
        # transformers 5.6 counts each sample's first label too, which nothing predicts.
        assert evaluation["eval_loss"] in [pytest.approx(before * n / 6, rel=1e-4) for n in (6, 5)]
        saved = load_file("trainer/model.safetensors")
        torch.testing.assert_close(saved, torch.load("weights-0.pt"))


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.ranks({"dynamo": {"backend": "no"}, "deepspeed": DEEPSPEED})
def test_compile_off(monkeypatch, llama, style):
    run_in_this_rank(monkeypatch, style, llama)
    check(Path(), llama, OFF)


@pytest.mark.long
def test_trl(launch, tmp_path, llama):
    config = {"dynamo": {"backend": "aot_eager"}, "deepspeed": {"zero_optimization": RELEASING}}
    job = launch(tmp_path, config, "sft.py", llama, "ours", 2)
    assert job.status == 0, job.stderr
    record = job.record
    assert 1 <= record["graphs"] <= 7
    plain = [sys.executable, SCRIPTS / "sft.py", llama, "plain", "4"]
    subprocess.run(plain, cwd=tmp_path, env=environment(), check=True, timeout=200)
    found, expected = (
        load_file(tmp_path / name / "model.safetensors") for name in ("ours", "plain")
    )
    assert update_error(llama, found, expected) < 1e-3
