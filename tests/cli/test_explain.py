import json

import pytest

from launcher.cli import main
from tests.support import mylaunch

pytestmark = pytest.mark.filterwarnings("ignore")
GPU_JOB = """\
dynamo: {mode: max-autotune}
deepspeed:
  compile: {enabled: auto, backend: auto, deepcompile: true}
  zero_optimization: {stage: 3, reduce_bucket_size: auto, from_a_fork: 1}
  steps_per_print: .inf
  train_batch_size: 8
launch:
  env: {HF_TOKEN: hunter2, NCCL_DEBUG: INFO}
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.yaml").write_text(GPU_JOB)


def test_json_of_a_gpu_job_stands_alone_on_stdout(tmp_path):
    done = mylaunch(
        *("explain", "--config", "job.yaml", "--json", "--set", "mixed_precision=bf16"),
        cwd=tmp_path,
        env={"ACCELERATE_DYNAMO_BACKEND": "INDUCTOR"},
    )
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout, parse_constant=pytest.fail)
    assert (result["dynamo"]["backend"], result["dynamo"]["mode"]) == ("inductor", "max-autotune")
    block = {"enabled": True, "backend": "inductor", "deepcompile": True}
    assert result["deepspeed"]["compile"] == block
    assert result["deepspeed"]["zero_optimization"] == {"stage": 3, "reduce_bucket_size": "auto"}
    assert "model" in result["waiting"]["deepspeed.zero_optimization.reduce_bucket_size"]
    assert (
        result["sources"].items()
        >= {
            "dynamo.mode": "job.yaml:1",
            "dynamo.backend": "environment ACCELERATE_DYNAMO_BACKEND",
            "mixed_precision": "--set",
            "deepspeed.compile.enabled": "TorchDynamoPlugin",
            "launch.timeout": "default",
        }.items()
    )
    assert done.stderr.count("from_a_fork") == 1
    assert "hunter2" not in done.stdout + done.stderr


def test_the_table(capsys):
    assert main(["explain", "--config", "job.yaml", "--nproc-per-node", "4", "--nnodes", "2"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["deepspeed.zero_optimization.stage", "3", "job.yaml:4"] in rows
    assert ["launch.env.NCCL_DEBUG", '"INFO"', "job.yaml:8"] in rows
    assert rows[-1] == ["Ranks:", "8"]
    assert not [row for row in rows if row[-1:] == ["default"]]
    assert main(["explain", "--config", "job.yaml", "--all"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["launch.timeout", "1800", "default"] in rows


@pytest.mark.parametrize("flags", ["--nproc-per-node 3", "--hostfile hosts"])
def test_batch_sizes_are_checked_where_the_ranks_are_known(flags, capsys, tmp_path):
    (tmp_path / "hosts").write_text("a slots=1\nb slots=1\nc slots=1\n")
    assert main(["explain", "--config", "job.yaml", *flags.split()]) == 0
    printed = "".join(capsys.readouterr())
    assert "job.yaml:6: deepspeed.train_batch_size = 8" in printed and "only a pipeline" in printed


def test_a_mistake_that_the_ranks_find_is_printed_once_before_the_script(tmp_path):
    (tmp_path / "ds.json").write_text('{"zero_optimisation": {"stage": 3}}')
    (tmp_path / "train.py").write_text("open('ran', 'w')")
    done = mylaunch("--config", "ds.json", "train.py", cwd=tmp_path)
    assert done.returncode == 2
    assert done.stderr.count("Did you mean zero_optimization?") == 1
    assert "Traceback" not in done.stderr
    assert not (tmp_path / "ran").exists()
