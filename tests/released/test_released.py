"""What users have stored still opens. Commit 69ec734 made the files here, and c44ea14 its folder's.

Never make them anew: a later release adds its own beside them. In the sbatch script and the run
directory, the paths of the machine were replaced.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from launcher.cli import main
from tests.support import ROOT, environment, mylaunch

HERE = Path(__file__).parent
# It starts the step's one task here, with the variables that Slurm would set.
SRUN = """#!/bin/sh
while [ "${1#--}" != "$1" ]; do shift; done
SLURM_STEP_ID=0 SLURM_NODEID=0 exec "$@"
"""


def test_a_config_file(capfd):
    assert main(["explain", "--config", str(HERE / "job.yaml"), "--json"]) == 0
    assert json.loads(capfd.readouterr().out)["deepspeed"]["zero_optimization"]["stage"] == 3


def test_a_run_directory(capsys):
    assert main(["report", str(HERE / "run"), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["exit_status"] == 0
    assert [(rank["steps"], rank["graphs"]) for rank in report["ranks"]] == [(5, 2)] * 2
    assert main(["report", str(HERE / "run")]) == 0
    assert "compiled: 2 x LlamaDecoderLayer" in capsys.readouterr().out


def test_a_checkpoint_resumes_with_the_losses_of_the_release(tmp_path):
    def losses(text):
        return [float(loss) for loss in re.findall(r"^step [45] loss (\S+)", text, re.M)]

    shutil.copytree(HERE, tmp_path, dirs_exist_ok=True)
    training = ["--model", "tiny", "--data", "text.txt", "--length", 8, "--lr", 0.1, "--steps", 5]
    done = mylaunch("--config", "job.yaml", ROOT / "train.py", *training, cwd=tmp_path)
    assert "resumed from step 3" in done.stdout, done.stderr
    assert losses(done.stdout) == pytest.approx(losses((HERE / "losses.txt").read_text()), rel=1e-4)


def test_a_requeued_job_finds_the_checkpoint_that_it_wrote_before(tmp_path, monkeypatch):
    from launcher.checkpoints import preemption

    (folder := tmp_path / "checkpoint-2").mkdir()
    (folder / "trainer_state.json").write_text('{"global_step": 2}')
    shutil.copy(HERE / "c44ea14/mylaunch_job.json", folder)
    for name, value in {"CLUSTER_NAME": "cluster", "JOB_ID": "7", "RESTART_COUNT": "1"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    monkeypatch.setattr(sys, "argv", ["finetune.py"])
    job = preemption._this_job() | {"call": 0}
    assert preemption._last_of_this_job(tmp_path, job) == str(folder)


@pytest.mark.parametrize(
    ("file", "shell", "key"),
    [("queued.sbatch", "sh", "GREETING"), ("c44ea14/queued.sbatch", "bash", "launch.env.GREETING")],
)
def test_a_job_that_was_queued_before_the_upgrade(file, shell, key, tmp_path):
    script = (HERE / file).read_text()
    script = script.replace("@PYTHON@", sys.executable).replace("@PACKAGE@", str(ROOT / "launcher"))
    (tmp_path / "show.py").write_text("import os, sys; print(os.environ['GREETING'], sys.argv[1:])")
    (tmp_path / "srun").write_text(SRUN)
    (tmp_path / "srun").chmod(0o755)
    env = environment(
        PATH=f"{tmp_path}{os.pathsep}{os.environ['PATH']}",
        SLURM_JOB_ID=7,
        SLURM_JOB_NODELIST="localhost",
        MYLAUNCH_SUBMITTED_ENV=json.dumps({key: "hello"}),
    )
    options = {"cwd": tmp_path, "env": env, "capture_output": True, "text": True, "timeout": 120}
    done = subprocess.run([shell, "-c", script], **options)
    assert (done.returncode, done.stdout) == (0, "hello ['--name', 'a b']\n"), done.stderr
