"""On CUDA: `make test-gpu`. Each test is one launch. None has run on a GPU yet: see the README."""

import re

import pytest
import torch
from safetensors.torch import load_file

from launcher.runs.cause import root_cause
from launcher.runs.directory import RunDirectory
from launcher.worker.compile.loss import CHECKS_LABELS
from tests.support import ROOT, mylaunch
from tests.worker.gpus import ON_GPU, launch_on_gpus
from tests.worker.jobs import INDUCTOR, RELEASING
from tests.worker.test_everyday import TRAININGS
from tests.worker.test_styles import DEEPSPEED, STYLES, check, llama  # noqa: F401

only_on_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="cannot be rehearsed")


def run(folder, dynamo, script, *cases, ranks=2, **deepspeed):
    config = {"dynamo": dynamo, "deepspeed": {"zero_optimization": RELEASING, **deepspeed}}
    return launch_on_gpus(folder, config, script, *cases, ranks=ranks)


def assert_equal_updates(job, cases):
    for name in cases:
        assert job.case(name)["error"] < 1e-3, name
        assert job.case(name)["graphs"] >= 1, name
        assert job.case(name)["breaks"] == 0, name


@pytest.mark.gpu(part="main-job")
def test_the_main_job(tmp_path):
    command = ["--config", ROOT / "configs/z3_compile.yaml", ROOT / "train.py"]
    done = mylaunch(*command, cwd=tmp_path, env=ON_GPU)
    assert done.returncode == 0, done.stderr
    before, after = map(float, re.findall(r"eval loss \w+ (\S+)", done.stdout))
    assert after < before
    assert "compiled: 4 x LlamaDecoderLayer\n" in done.stderr


@pytest.mark.gpu(part="main-job")
def test_weights_at_odd_offsets(tmp_path):
    """At stage 2 the weights are views of one buffer, and only the first block's are aligned."""
    options = {"ranks": 1, "zero_optimization": {"stage": 2}}
    job = run(tmp_path, {"backend": "inductor"}, "tuned.py", "odd_offsets", **options)
    assert_equal_updates(job, ["odd_offsets"])
    assert job.case("odd_offsets")["aligned"] == [True, False, False, False]


@pytest.mark.parametrize("half", [0, 1])
@pytest.mark.gpu(part="everyday")
def test_everyday_training_on_one_rank(tmp_path, half):
    cases = TRAININGS[half::2]
    job = run(tmp_path, {"backend": "aot_eager"}, "everyday.py", *cases, ranks=1)
    assert_equal_updates(job, cases)


@pytest.mark.gpu(part="two-ranks")
def test_inductor_on_two_ranks(tmp_path):
    cases = ["plain_module", "adamw", "accumulation_and_clipping", "offload", "llama_tied"]
    cases += ["different_experts_on_each_rank", "checkpointing"]
    job = run(tmp_path, {"backend": "inductor"}, "everyday.py", *cases, "bf16")
    assert_equal_updates(job, cases)
    assert job.case("bf16")["error"] < 0.1


@pytest.mark.gpu(part="two-ranks")
def test_tuning(tmp_path):
    cases = ["packed_reduce", "large_vocabulary", "fp16"]
    job = run(tmp_path, {"backend": "inductor"}, "tuned.py", *cases)
    assert job.case("packed_reduce", rank=1)["lengths"] == [0, 7, 1, 12, 3]
    assert_equal_updates(job, ["large_vocabulary"])
    assert job.case("large_vocabulary")["graphs"] == 1 + CHECKS_LABELS
    assert job.case("fp16")["error"] < 0.1


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.gpu(part="styles")
def test_styles(tmp_path, llama, style):  # noqa: F811
    config = {"dynamo": {"backend": "inductor"}, "deepspeed": DEEPSPEED}
    check(launch_on_gpus(tmp_path, config, "styles.py", style, llama), llama, INDUCTOR)


@pytest.mark.gpu(part="modes")
@only_on_cuda
def test_a_mode_with_cuda_graphs_holds_without_them(tmp_path):
    dynamo = {"backend": "inductor", "mode": "reduce-overhead"}
    job = run(tmp_path, dynamo, "everyday.py", "llama_tied", "generate", ranks=1)
    assert_equal_updates(job, ["llama_tied", "generate"])
    assert "Compiling without the CUDA graphs" in job.stderr


@pytest.mark.gpu(part="modes")
@only_on_cuda
def test_cuda_graphs_on_a_whole_model(tmp_path):
    dynamo = {"backend": "inductor", "mode": "reduce-overhead", "use_regional_compilation": False}
    job = run(
        tmp_path, dynamo, "everyday.py", "plain_module", ranks=1, zero_optimization={"stage": 2}
    )
    assert job.case("plain_module")["error"] < 1e-3
    assert "without the CUDA graphs" not in job.stderr


@pytest.mark.gpu(part="modes")
@only_on_cuda
def test_deepcompile(tmp_path):
    cases, block = ["plain_module", "inference"], {"deepcompile": True}
    job = run(tmp_path, {"backend": "inductor"}, "everyday.py", *cases, ranks=1, compile=block)
    assert_equal_updates(job, ["plain_module"])
    assert job.case("inference")["difference"] < 1e-4


@pytest.mark.gpu(part="everyday")
def test_stages_0_to_2(tmp_path):
    job = launch_on_gpus(tmp_path, {"dynamo": {"backend": "aot_eager"}}, "situations.py", "stages")
    assert max(job.case("stages")["errors"]) < 1e-3


@pytest.mark.gpu(part="saving")
def test_saving(tmp_path):
    job = run(tmp_path, {"backend": "no"}, "situations.py", "saves", "adapter", "placeholders")
    assert set(job.case("saves")["distances"].values()) == {0}
    assert job.case("adapter")["distance"] == job.case("placeholders")["distance"] == 0


@pytest.mark.gpu(part="saving")
def test_saving_alone_after_the_other_rank_has_ended(tmp_path):
    job = run(tmp_path, {"backend": "no"}, "lone_save.py")
    assert job.status == 0, job.stderr
    found = load_file(tmp_path / "model/model.safetensors")
    torch.testing.assert_close(found, torch.load(tmp_path / "expected.pt"), rtol=0, atol=0)


@pytest.mark.gpu(part="saving")
def test_a_rank_that_stalls_is_named(tmp_path):
    config = {"launch": {"timeout": 30, "grace": 1}, "deepspeed": {"zero_optimization": RELEASING}}
    job = launch_on_gpus(tmp_path, config, "stalls.py")
    assert job.status == 1, job.stderr
    cause = root_cause(RunDirectory.open(tmp_path / "run"), None)
    assert (cause.kind, cause.rank) == ("hang", 1), job.stderr
    assert cause.location.endswith("in read_data")
