"""Unchanged scripts in three styles, on two ranks, against one plain PyTorch process."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.support import environment
from tests.worker.jobs import AOT_EAGER, INDUCTOR, OFF, RELEASING, SCRIPTS, launch
from tests.worker.scripts import models

STYLES = ["accelerate", "trainer", "deepspeed"]
DEEPSPEED = {"zero_optimization": RELEASING, "gradient_clipping": 0}
ROWS = 12


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("llama")
    models.llama(12).save_pretrained(folder)
    return folder


def update_error(start, found, expected):
    def distance(other):
        return sum((expected[k] - other[k]).square().sum() for k in expected).sqrt()

    return distance(found) / distance(load_file(start / "model.safetensors"))


def check(job, llama, block):
    assert job.status == 0, job.stderr
    ranks = [job.case("style", rank) for rank in (0, 1)]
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
    found = torch.load(job.folder / "weights-0.pt")
    assert update_error(llama, found, plain.state_dict()) < 1e-3


@pytest.mark.parametrize("style", STYLES)
def test_inductor_from_the_config(tmp_path, llama, style):
    config = {"dynamo": {"backend": "inductor"}, "deepspeed": DEEPSPEED}
    job = launch(tmp_path, config, "styles.py", style, llama)
    check(job, llama, INDUCTOR)
    assert "zero.Init and the engine: " + json.dumps(INDUCTOR) in job.stderr
    assert "\x1b" not in job.stderr


@pytest.mark.parametrize("style", STYLES)
def test_backend_from_the_script(tmp_path, llama, style):
    arguments = [style, llama, "--backend", "aot_eager", "--evaluate-first"]
    job = launch(tmp_path, {"deepspeed": DEEPSPEED}, "styles.py", *arguments)
    check(job, llama, AOT_EAGER)
    if style == "trainer":
        ids = torch.stack([models.numbered_row(number) for number in range(ROWS)])
        before = AutoModelForCausalLM.from_pretrained(llama)(input_ids=ids, labels=ids).loss.item()
        evaluation = json.loads((tmp_path / "evaluation.json").read_text())
        assert evaluation["eval_loss"] == pytest.approx(before, rel=1e-4)
        saved = load_file(tmp_path / "trainer/model.safetensors")
        torch.testing.assert_close(saved, torch.load(tmp_path / "weights-0.pt"))


@pytest.mark.parametrize("style", STYLES)
def test_compile_off(tmp_path, llama, style):
    config = {"dynamo": {"backend": "no"}, "deepspeed": DEEPSPEED}
    check(launch(tmp_path, config, "styles.py", style, llama), llama, OFF)


def test_trl(tmp_path, llama):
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
