"""What needs no Slurm. real/ has the rest."""

import json
import re
import socket
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.cluster.slurm import batch, port, queue, step
from launcher.cluster.slurm.allocation import Allocation, expand_counts, expand_hosts
from launcher.cluster.slurm.script import ENV_VARIABLE, limit_seconds, render
from launcher.errors import MylaunchError, Refusal
from tests.cluster.jobs import make_job, with_arguments
from tests.cluster.probing import PROBE
from tests.support import mylaunch

GOLDEN = """\
#!/bin/sh
#SBATCH --job-name="my \\"run\\""
#SBATCH --output=slurm-%j.out
#SBATCH --ntasks-per-node=1
#SBATCH --nodes=4
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@130
#SBATCH --exclusive

# The config as it was at submission: later changes to its file do not count.
exec '/my env/python' batch <<'END_OF_JOB'
JOB
END_OF_JOB
"""


def test_the_script():
    launch = {"max_requeues": 2, "env": {"KEY": "secret"}}
    job = make_job(
        {"launch": launch, "slurm": {"job_name": 'my "run"', "exclusive": True}}, nnodes=4
    )
    script = render(job, ["/my env/python", "batch"])
    assert re.sub(r'(?s)\{"format": 2, .*\}', "JOB", script) == GOLDEN
    assert "secret" not in script


def test_requeue_is_opt_in():
    script = render(make_job(), ["batch"])
    assert "#SBATCH --no-requeue" in script
    assert "--signal" not in script


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.lists(st.text() | st.sampled_from(["\nEND_OF_JOB\n", "$(id)", "\\", "\udcff"])))
def test_any_arguments_come_through_the_shell(arguments):
    job = with_arguments(make_job({"dynamo": {"backend": "no"}}), *arguments)
    shell = subprocess.run(["sh"], input=render(job, ["cat"]), capture_output=True, text=True)
    assert batch.thaw(json.loads(shell.stdout)) == job


def test_env_values_come_beside_the_script(monkeypatch):
    frozen = {**make_job().to_json(), "format": 1, "env": ["PROBE_KEY"]}
    with pytest.raises(Refusal, match="PROBE_KEY"):
        batch.thaw(frozen)
    monkeypatch.setenv(ENV_VARIABLE, '{"PROBE_KEY": "a\\nb"}')
    assert batch.thaw(frozen).plan.config.launch.env == {"PROBE_KEY": "a\nb"}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"slurm": {"job-name": "a\nrm x"}}, "line break"),
        ({"slurm": {"p": "gpu"}}, "long names"),
        ({"slurm": {"wrap": "ls"}}, "replace the job"),
        ({"slurm": {"nodes": 2}, "launch": {"nnodes": 3}}, "Remove one"),
        ({"slurm": {"time": "2:00"}, "launch": {"max_requeues": 1}}, "never train"),
        ({"slurm": {"no-requeue": True}, "launch": {"max_requeues": 1}}, "forbids"),
    ],
)
def test_refusal(config, message):
    with pytest.raises(Refusal, match=message):
        queue.prepare(make_job(config))


@pytest.mark.parametrize(
    ("slurm", "expected"),
    [
        ({"gpus-per-node": "h100:8"}, 16),
        ({"gres": "gpu:4"}, 8),
        ({"ntasks_per_node": 5}, 10),
        ({}, 6),
        ({"exclusive": True}, None),
    ],
)
def test_the_world_size_that_batch_sizes_are_checked_against(slurm, expected):
    job = make_job({"slurm": slurm, "launch": {"nproc_per_node": 3}}, nnodes=2)
    assert queue.prepare(job).world_size == expected


def test_slurms_notations():
    assert expand_hosts("gpu[08-10,12],login") == ("gpu08", "gpu09", "gpu10", "gpu12", "login")
    assert expand_hosts("r[1-2]n[9-10]-ib") == ("r1n9-ib", "r1n10-ib", "r2n9-ib", "r2n10-ib")
    assert expand_counts("4(x2),1") == (4, 4, 1)
    times = ("5", "5:30", "1:00:00", "1-2", "1-0:1", "UNLIMITED")
    assert list(map(limit_seconds, times)) == [300, 330, 3600, 93600, 86460, None]


def test_nodes_find_a_free_port_when_the_jobs_first_is_taken(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as stranger:
        monkeypatch.setattr(port, "candidates", lambda _: ports)
        ports = [stranger.getsockname()[1], port.free_port()]
        chosen = port.announce("7.0", "127.0.0.1")
        assert port.discover("7.0", "127.0.0.1", 60) == chosen
    with pytest.raises(MylaunchError, match=r"node 0 \(127.0.0.1\) did not come"):
        port.discover("8.0", "127.0.0.1", 0.1)


def test_submit_checks_deepspeeds_keys_before_it_queues(tmp_path):
    (tmp_path / "job.yaml").write_text("deepspeed: {zero_optimization: {stage: 3, overlap_com: 1}}")
    result = mylaunch("submit", "--config=job.yaml", "--dry-run", PROBE, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert "overlap_com" in result.stderr


def test_a_dry_run_prints_the_script_and_needs_no_sbatch(tmp_path):
    (tmp_path / "job.yaml").write_text("slurm:\n  time: 12:00:00\n")
    options = {"cwd": tmp_path, "env": {"PATH": tmp_path}}
    script = mylaunch("submit", "--config=job.yaml", "--dry-run", PROBE, **options).stdout
    assert "#SBATCH --time=12:00:00\n" in script
    assert sys.executable in script
    result = mylaunch("submit", "--config=job.yaml", PROBE, **options)
    assert result.returncode == 2
    assert "sbatch is not on PATH" in result.stderr


def test_setup_lines_run_first_and_a_failure_stops_the_job():
    def run(*setup):
        script = render(make_job({"setup": list(setup)}), ["printenv", "V"])
        return subprocess.run(["bash"], input=script, capture_output=True, text=True)

    assert run("export V='a, b'").stdout == "a, b\n"
    failed = run("export V=1", "module load 'cuda")
    assert (failed.returncode, failed.stdout) == (2, "")
    assert "setup failed: module load 'cuda" in failed.stderr


@pytest.mark.parametrize("runtime", ["pyxis", "apptainer"])
def test_a_containers_values_stay_words(runtime):
    image, mount = "my $(image).sqsh", "/da ta:/data"
    job = make_job({"container": {"image": image, "runtime": runtime, "mounts": [mount]}})
    command = step.srun_command(job, Allocation("7", ("a", "b"), (1, 1)), {})
    assert command[-3] == "python3"
    assert any(word in (image, f"--container-image={image}") for word in command)
    assert any(word.endswith(mount) for word in command)
