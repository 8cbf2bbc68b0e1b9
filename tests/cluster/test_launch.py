"""From flags and variables to a Placement. The ranks themselves are started only at the end."""

import os
import socket
import subprocess
import sys

import pytest

from launcher.cluster import devices, launch, node
from launcher.cluster.slurm import port, step
from launcher.config.plan import Placement
from launcher.errors import Refusal
from launcher.runtime import cgroups
from launcher.supervision import front
from tests.cluster.jobs import make_job
from tests.cluster.probing import AWKWARD, PROBE, probes, with_a_driver
from tests.support import MYLAUNCH, environment, mylaunch

STEP = {
    "SLURM_JOB_ID": 7,
    "SLURM_JOB_NODELIST": "gpu[1-3]",
    "SLURM_STEP_ID": 0,
    "SLURM_STEP_NODELIST": "gpu[2-3]",
    "SLURM_STEP_TASKS_PER_NODE": "1(x2)",
    "SLURM_NODEID": 1,
}
PER_GPU = {**STEP, "SLURM_STEP_TASKS_PER_NODE": "4(x2)"}
BATCH = {"SLURM_JOB_ID": 7, "SLURM_JOB_NODELIST": "gpu1", "SLURMD_NODENAME": "gpu1"}
HEAD = ("gpu2", port.candidates("7.0.0")[0])
HOSTS = ("gpu2", "gpu3")
KUBEFLOW = {"MASTER_ADDR": "job-master-0", "MASTER_PORT": 23456, "WORLD_SIZE": 3, "RANK": 2}
MASTER = ("job-master-0", 23456)
OLD_FILE = {"launch": {"nnodes": 9, "node_rank": 0, "nproc_per_node": 8, "rdzv_endpoint": "a:1"}}


@pytest.fixture
def place(monkeypatch):
    def place(job, variables=(), gpus=0):
        monkeypatch.setattr(os, "environ", environment(**dict(variables)))
        monkeypatch.setattr(front, "run_node", lambda job, placement, dry_run: placement)
        monkeypatch.setattr(port, "address_of", lambda name: name)
        for module in (node, step):
            monkeypatch.setattr(module, "gpu_count", lambda _: gpus)
        return launch.launch(job, dry_run=True)

    return place


@pytest.mark.parametrize(
    ("job", "variables", "gpus", "expected"),
    [
        (make_job(), {}, 0, Placement(2)),
        (make_job(), {}, 8, Placement(8)),
        (make_job(rdzv_endpoint="localhost:0", nproc_per_node=3), {}, 0, Placement(3)),
        (
            make_job(nnodes=2, node_rank=1, rdzv_endpoint="[::1]:5"),
            {},
            0,
            Placement(2, 2, 1, ("::1", 5)),
        ),
        (
            make_job(nnodes=2, node_rank=0, rdzv_endpoint="a"),
            {},
            0,
            Placement(2, 2, 0, ("a", 29500)),
        ),
        (make_job(), STEP, 8, Placement(8, 2, 1, HEAD, HOSTS)),
        (make_job(OLD_FILE), PER_GPU, 4, Placement(4, 2, 1, HEAD, HOSTS)),
        (make_job(OLD_FILE), {**STEP, "SLURM_GPUS_ON_NODE": 4}, 4, Placement(4, 2, 1, HEAD, HOSTS)),
        (
            make_job(nproc_per_node=1, rdzv_endpoint="ib:5"),
            PER_GPU,
            4,
            Placement(1, 2, 1, ("ib", 5), HOSTS),
        ),
        (make_job(nnodes=1), STEP, 0, Placement(2)),
        (
            make_job(),
            {**STEP, "SLURM_STEP_TASKS_PER_NODE": "2,1"},
            0,
            Placement(1, 2, 1, HEAD, HOSTS),
        ),
        (
            make_job(),
            {**PER_GPU, "SLURM_GPUS_PER_TASK": 1, "SLURM_LOCALID": 2},
            1,
            Placement(1, 8, 6, HEAD, ("gpu2",) * 4 + ("gpu3",) * 4),
        ),
        (make_job(OLD_FILE), BATCH, 0, Placement(8)),
        (make_job(nnodes=1), {**BATCH, "SLURM_JOB_NODELIST": "gpu[1-2]"}, 0, Placement(2)),
        (
            make_job(nnodes=2, node_rank=1, rdzv_endpoint="a:1"),
            BATCH,
            0,
            Placement(2, 2, 1, ("a", 1)),
        ),
        (make_job(), KUBEFLOW, 0, Placement(2, 3, 2, MASTER)),
        (make_job(nnodes=1), KUBEFLOW, 0, Placement(2)),
        (
            make_job(OLD_FILE),
            {
                **KUBEFLOW,
                "WORLD_SIZE": 12,
                "PET_NNODES": "3:3",
                "PET_NODE_RANK": 1,
                "PET_NPROC_PER_NODE": 4,
            },
            4,
            Placement(4, 3, 1, MASTER),
        ),
        (
            make_job(nnodes=4, rdzv_endpoint="a:1"),
            {"JOB_COMPLETION_INDEX": 3},
            0,
            Placement(2, 4, 3, ("a", 1)),
        ),
        (make_job(), {"JOB_COMPLETION_INDEX": 3}, 0, Placement(2)),
    ],
)
def test_placement(place, job, variables, gpus, expected):
    assert place(job, variables, gpus) == expected


def test_an_elastic_kubeflow_job_takes_its_rank_from_the_pod_name(place, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "job-worker-1")
    variables = {"PET_NNODES": "2:2", "PET_RDZV_ENDPOINT": "job-worker-0:23456"}
    assert place(make_job(), variables) == Placement(2, 2, 1, ("job-worker-0", 23456))


def test_a_line_says_what_the_allocation_or_a_flag_overrode(place, capsys):
    place(make_job(OLD_FILE, nproc_per_node=2), {**PER_GPU, "SLURM_NODEID": 0})
    said = capsys.readouterr().err
    assert "launch.nnodes: 2 (Slurm job 7) overrides 9 (job.yaml)" in said
    assert "launch.nproc_per_node: 2 (flag) overrides 4 (Slurm job 7)" in said


@pytest.mark.parametrize(
    ("job", "variables", "message"),
    [
        (make_job(nnodes=2), {}, "Add --node-rank R and --rdzv-endpoint HOST:PORT"),
        (make_job(nnodes=2, node_rank=2, rdzv_endpoint="a:1"), {}, "counted from 0"),
        (make_job(nnodes=2, node_rank=0, rdzv_endpoint="a:0"), {}, "from 1 to 65535"),
        (make_job(nproc_per_node=4), {}, "has 2 visible GPU"),
        (make_job(nnodes=2), BATCH, "Slurm gave job 7 1 node"),
        (make_job(), {**STEP, "SLURM_NODEID": 5}, "make no sense"),
        (make_job(), {"PET_NNODES": "1:4"}, "fixed size"),
        (make_job(), {**KUBEFLOW, "RANK": "x"}, "RANK=x"),
    ],
)
def test_refusal(place, job, variables, message):
    with pytest.raises(Refusal, match=message):
        place(job, variables, gpus=2)


def test_a_batch_script_starts_a_step_on_all_its_nodes(place, capsys):
    variables = {**BATCH, "SLURM_JOB_NODELIST": "gpu[1-3]", "SLURM_CPUS_PER_TASK": 16}
    assert place(make_job(OLD_FILE), variables) == 0
    assert "--nodes=3 --ntasks=3 --ntasks-per-node=1 --cpus-per-task=16" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("job", "variables", "threads"),
    [
        (make_job(), {**BATCH, "SLURM_CPUS_ON_NODE": 8}, "4"),
        (make_job(nnodes=4, node_rank=0, rdzv_endpoint="localhost:1"), {}, "8"),
        (make_job(nnodes=4, node_rank=0, rdzv_endpoint="a:1"), {}, None),
        (make_job(), {**BATCH, "SLURM_CPUS_ON_NODE": 8, "OMP_NUM_THREADS": 7}, "7"),
    ],
)
def test_threads_on_a_machine_that_is_not_all_ours(place, monkeypatch, job, variables, threads):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    monkeypatch.setattr(cgroups, "cpu_quota", lambda: 1000)
    place(job, variables)
    assert os.environ.get("OMP_NUM_THREADS") == threads


def test_the_gpu_count_is_the_drivers_answer(tmp_path):
    assert devices._cuda_count(with_a_driver(tmp_path) | {"CUDA_VISIBLE_DEVICES": "0,4,5"}) == 3
    assert devices._rocm_count({"HIP_VISIBLE_DEVICES": "0,2,-1,3"}) == 2
    assert devices._rocm_count({"HIP_VISIBLE_DEVICES": ""}) == 0


def test_a_missing_compiler_is_one_line_before_any_rank(tmp_path):
    (tmp_path / "job.yaml").write_text("dynamo: {backend: inductor}\n")
    env = {"PATH": tmp_path, "CXX": ""}
    result = mylaunch("--config", "job.yaml", PROBE, cwd=tmp_path, env=env)
    assert (result.returncode, result.stdout) == (2, "")
    assert len(result.stderr.splitlines()) == 1
    assert "C++ compiler" in result.stderr


def test_under_torchrun_there_is_no_second_set_of_ranks(tmp_path):
    (tmp_path / "job.yaml").write_text("launch: {nproc_per_node: 3, env: {PROBE_V: x}}\n")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        free = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
    command = [*torchrun, f"--master-port={free}", *MYLAUNCH, "--config=job.yaml", PROBE, *AWKWARD]
    result = subprocess.run(
        command, cwd=tmp_path, env=environment(), capture_output=True, text=True, timeout=200
    )
    assert result.returncode == 0, result.stderr
    seen = [(p["rank"], p["WORLD_SIZE"], p["PROBE_V"], p["argv"]) for p in probes(result.stdout)]
    assert seen == [(rank, "2", "x", AWKWARD) for rank in (0, 1)]


def test_kubeflow_pods_meet_with_no_flag(tmp_path):
    (tmp_path / "job.yaml").write_text("launch: {nproc_per_node: 1}\n")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": probe.getsockname()[1], "WORLD_SIZE": 2}
    command = [*MYLAUNCH, "--config=job.yaml", PROBE]
    pods = [
        subprocess.Popen(
            command,
            cwd=tmp_path,
            env=environment(**job, RANK=rank),
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in (1, 0)
    ]
    try:
        outputs = [pod.communicate(timeout=200)[0] for pod in pods]
    finally:
        for pod in pods:
            pod.kill()
    assert [pod.returncode for pod in pods] == [0, 0]
    assert [[p["rank"] for p in probes(output)] for output in outputs] == [[1], [0]]
