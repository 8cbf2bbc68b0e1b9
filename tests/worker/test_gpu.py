"""Parity on CUDA, with one rank on each GPU. These have not run yet: see the README."""

import pytest

from tests.worker.jobs import RELEASING, launch

pytestmark = pytest.mark.gpu
ALL_GPUS = {"launch": {"timeout": 200}}
CASES = ["llama_tied", "plain_module", "checkpointing", "adamw", "offload", "generate"]


def run(folder, dynamo, script, *cases, **deepspeed):
    config = {"dynamo": dynamo, "deepspeed": {"zero_optimization": RELEASING, **deepspeed}}
    return launch(folder, config | ALL_GPUS, script, *cases, env={"NVIDIA_TF32_OVERRIDE": 0})


@pytest.mark.parametrize(
    ("dynamo", "deepspeed", "cases"),
    [
        ({}, {}, CASES),
        ({"mode": "reduce-overhead"}, {}, ["llama_tied"]),
        ({}, {"compile": {"deepcompile": True}}, ["plain_module"]),
    ],
    ids=["inductor", "cuda-graphs", "deepcompile"],
)
def test_updates_equal_eager(tmp_path, dynamo, deepspeed, cases):
    job = run(tmp_path, {"backend": "inductor", **dynamo}, "everyday.py", *cases, **deepspeed)
    for name in cases:
        assert job.case(name)["error"] < 1e-3
        assert job.case(name)["graphs"] >= 1


def test_deepcompile_without_an_optimizer(tmp_path):
    block = {"deepcompile": True}
    job = run(tmp_path, {"backend": "inductor"}, "everyday.py", "inference", compile=block)
    assert job.case("inference")["difference"] < 1e-4


def test_saving(tmp_path):
    job = run(tmp_path, {"backend": "no"}, "situations.py", "adapter")
    assert job.case("adapter")["distance"] == 0
