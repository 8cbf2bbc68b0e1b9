"""The ranks of a job against what Slurm or mpirun has granted. Each node has two dummy GPUs."""

import os
import shlex
import subprocess

import pytest

from scripts.testcluster.hosts import wait_for
from tests.cluster.probing import PROBE, layout, probes, with_a_driver
from tests.support import MYLAUNCH

pytestmark = pytest.mark.cluster
COMMAND = shlex.join(map(str, [*MYLAUNCH, PROBE]))
ALL_FOUR = ["node0", "node0", "node1", "node1"]
BOUND = "-N2 --ntasks-per-node=2 --gpus-per-task=1"
# What enroot's hook for PyTorch images exports in each task.
PYXIS = "RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_NTASKS MASTER_ADDR=node0"


@pytest.fixture
def gpus(site, tmp_path):
    site.env |= with_a_driver(tmp_path / "driver")
    return site


def batch(site, options, line, status=0):
    """Not with `sbatch --wait`, which looks only every 32 s."""
    script = f"#!/bin/sh\n#SBATCH -o batch.log {options}\n{line}\necho $? >ended; mv ended status\n"
    (site.folder / "job.sh").write_text(script)
    site.run("sbatch", "job.sh")
    wait_for((site.folder / "status").exists, "the job to end")
    assert int((site.folder / "status").read_text()) == status
    return (site.folder / "batch.log").read_text()


@pytest.mark.parametrize(
    ("options", "line", "hosts"),
    [
        (BOUND, f"srun {COMMAND}", ALL_FOUR),
        (BOUND, COMMAND, ALL_FOUR),
        ("-N2 --gpus=4 --ntasks-per-gpu=1", COMMAND, ALL_FOUR),
        (
            "-N2 --ntasks-per-node=2 --gpus-per-node=2",
            "srun sh -c " + shlex.quote(f"{PYXIS} MASTER_PORT=5 exec {COMMAND}"),
            ALL_FOUR,
        ),
        (
            "-N1 -w node0 -n2 --gpus-per-task=1",
            "srun " + shlex.join(map(str, [*MYLAUNCH, "--nnodes", 1, PROBE])),
            ALL_FOUR[:2],
        ),
    ],
    ids=["bound", "bound-without-srun", "per-gpu", "pyxis", "one-node"],
)
def test_one_job_with_a_rank_for_each_gpu(gpus, options, line, hosts):
    output = batch(gpus, options, line)
    assert layout(output) == hosts
    nodes = "2 nodes" if hosts == ALL_FOUR else "1 node"
    assert output.startswith(
        f"mylaunch: {nodes}, {len(hosts)} ranks, {len(hosts)} GPUs, from Slurm"
    )
    devices = set()
    for probe in probes(output):
        assert (probe["SLURM_PROCID"], probe["WORLD_SIZE"]) == (str(probe["rank"]), str(len(hosts)))
        devices.add((probe["host"], probe["CUDA_VISIBLE_DEVICES"].split(",")[probe["local_rank"]]))
    assert len(devices) == len(hosts)


def test_a_step_that_an_interactive_shell_starts(gpus):
    inner = f"srun --overlap -n4 {COMMAND} >step.log 2>&1; {COMMAND} >shell.log 2>&1"
    command = ["srun", *BOUND.split(), "--pty", "sh", "-c", f"[ $SLURM_PROCID != 0 ] || ({inner})"]
    ours, theirs = os.openpty()
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    subprocess.run(command, cwd=gpus.folder, env=gpus.env, timeout=120, check=True, **streams)
    for descriptor in ours, theirs:
        os.close(descriptor)
    for log in "step.log", "shell.log":
        assert layout((gpus.folder / log).read_text()) == ALL_FOUR


def test_gpus_that_cannot_be_used(site):
    assert "granted 2 GPU(s)" in batch(site, "--gpus-per-node=2", COMMAND, status=2)


def test_submit_with_gpus_in_all_and_setup_and_no_export(gpus):
    setup = [
        f"export {name}={shlex.quote(gpus.env[name])}"
        for name in ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH")
    ]
    sections = {"slurm": {"gpus": 4, "wait": True, "output": "job.out"}, "setup": setup}
    config = gpus.config({"PROBE_V": "a $b"}, {"nproc_per_node": "auto"}, **sections)
    gpus.run(*MYLAUNCH, "submit", *config, PROBE, env={"SBATCH_EXPORT": "NONE"})
    output = (gpus.folder / "job.out").read_text()
    assert layout(output) == ALL_FOUR
    assert {probe["PROBE_V"] for probe in probes(output)} == {"a $b"}


def test_mpirun(site):
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--host", "node0:2,node1:2"]
    # mpirun hands its working folder to a shell, so it gets a plain one.
    output = site.run(*mpirun, "--wdir", site.folder.parent, "--map-by", "node", *MYLAUNCH, PROBE)
    assert layout(output) == ALL_FOUR
    assert "2 nodes, 4 ranks, 0 GPUs, from mpirun" in output
    assert all(len(probe["cores"]) == len(os.sched_getaffinity(0)) for probe in probes(output))


def test_a_hostfile_with_a_filter_a_port_and_deepspeed_env(site):
    (site.folder / ".deepspeed_env").write_text("PROBE_V=from the file\n")
    hostfile = site.hostfile("node0 slots=2\nnode1 slots=2\n")
    output = site.run(*MYLAUNCH, *hostfile, "--exclude=node1:0", "--ssh_port=2200", PROBE)
    assert output.startswith("mylaunch: 2 nodes, 3 ranks")
    seen = [(p["PROBE_V"], p.get("CUDA_VISIBLE_DEVICES"), p["CROSS_RANK"]) for p in probes(output)]
    assert seen == [("from the file", None, "0")] * 2 + [("from the file", "1", "1")]


@pytest.mark.parametrize("way", ["c10d", "no_ssh"])
def test_nodes_that_are_started_by_hand(site, way):
    c10d = ["--nnodes=2", "--nproc_per_node=1", "--rdzv_backend=c10d", "--rdzv_endpoint=node0"]
    jobs = [
        site.start(
            *MYLAUNCH,
            *(c10d if way == "c10d" else [*site.hostfile(), "--no_ssh", f"--node_rank={number}"]),
            PROBE,
            on=f"node{number}",
        )
        for number in (1, 0)
    ]
    assert [job.wait() for job in jobs] == [0, 0]
    assert layout("".join(job.output for job in jobs)) == ["node0", "node1"]
