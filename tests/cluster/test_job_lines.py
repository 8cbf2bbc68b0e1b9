"""Lines of torchrun, accelerate launch and deepspeed, with that one word changed."""

import os
import shlex
import socket
import subprocess
from types import SimpleNamespace

import pytest

from launcher.cli import foreign_values, main
from launcher.cluster import node, tasks
from launcher.cluster.slurm import port, step
from launcher.cluster.ssh import environment as deepspeed_env
from launcher.runtime import cgroups
from launcher.supervision import cores, front
from tests.cluster.probing import PROBE, probes
from tests.jobs import SCRIPTS
from tests.support import MYLAUNCH, environment, mylaunch

JOB = {"SLURM_JOB_ID": 7, "SLURM_JOB_NODELIST": "a,b", "SLURMD_NODENAME": "a"}
JOB |= {"SLURM_GPUS_ON_NODE": 8}
PER_NODE = JOB | {"SLURM_STEP_ID": 0, "SLURM_STEP_TASKS_PER_NODE": "1(x2)", "SLURM_NODEID": 1}
PER_GPU = PER_NODE | {"SLURM_STEP_TASKS_PER_NODE": "8(x2)", "SLURM_LOCALID": 0, "SLURM_PROCID": 8}
BOUND = PER_GPU | {"SLURM_TRES_PER_TASK": "gres/gpu=1", "CUDA_VISIBLE_DEVICES": 0}
ON_ONE = {"SLURM_STEP_NODELIST": "a", "SLURM_NODEID": 0}
PYXIS = {"RANK": 8, "LOCAL_RANK": 0, "WORLD_SIZE": 16, "MASTER_ADDR": "a", "MASTER_PORT": 5}
MPI = {
    f"OMPI_COMM_WORLD_{k}": v
    for k, v in {"RANK": 8, "SIZE": 16, "LOCAL_RANK": 0, "LOCAL_SIZE": 8}.items()
}
C10D = "--rdzv_backend c10d --rdzv_endpoint a:29811"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """A dry run on a node of eight GPUs."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tune.py").touch()
    (tmp_path / "hosts").write_text("a slots=8 max_slots=8\nb slots=8\n")
    (tmp_path / "acc.yaml").write_text(
        "distributed_type: DEEPSPEED\nnum_machines: 2\nnum_processes: 16\nmachine_rank: 0"
    )

    def run(line, variables=()):
        def visible(environ):
            return len(environ.get("CUDA_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7").split(","))

        seen = SimpleNamespace(ranks=None)

        def started(job, place, dry_run):
            seen.job, seen.place = job, place
            seen.ranks = (place.nnodes, place.nproc_per_node, place.node_rank)
            return 0

        given = {"CUDA_VISIBLE_DEVICES": None, "HOME": tmp_path, **dict(variables)}
        monkeypatch.setattr(os, "environ", environment(**given))
        monkeypatch.setattr(front, "run_node", started)
        monkeypatch.setattr(port, "address_of", lambda name: name)
        for module in node, step:
            monkeypatch.setattr(module, "gpu_count", visible)
        seen.status = main(["--dry-run", *shlex.split(line), "tune.py", "--deepspeed", "ds.json"])
        seen.out, seen.err = capsys.readouterr()
        return seen

    return run


@pytest.mark.parametrize(
    ("line", "variables", "ranks"),
    [
        ("", {}, (1, 8, 0)),
        ("--num_gpus=4 --master_port=29811", {}, (1, 4, 0)),
        ("--exclude localhost:1", {}, (1, 7, 0)),
        ("--hostfile hosts --no_ssh --node_rank 1 --master_addr a --master_port 5", {}, (2, 8, 1)),
        ("--standalone --nproc_per_node gpu", {}, (1, 8, 0)),
        ("--standalone --nproc_per_node 8", JOB, (1, 8, 0)),
        (
            f"--nnodes 2 --nproc_per_node 8 {C10D} --rdzv_id 7 --tee 3 --role b:",
            PER_NODE,
            (2, 8, 1),
        ),
        (
            "--config_file acc.yaml --num_machines 2 --num_processes 16 --machine_rank 0 "
            "--rdzv_backend c10d --main_process_ip a --main_process_port 29811",
            PER_NODE,
            (2, 8, 1),
        ),
        ("--num_processes 16", PER_NODE, (2, 8, 1)),
        (
            "--config_file acc.yaml --num_processes 7",
            PER_NODE | ON_ONE | {"SLURM_STEP_TASKS_PER_NODE": 1},
            (1, 7, 0),
        ),
        ("", PER_GPU, (2, 8, 1)),
        ("", PER_GPU | PYXIS, (2, 8, 1)),
        ("", PER_GPU | {"SLURM_PTY_PORT": 5}, (2, 8, 1)),
        ("", BOUND, (16, 1, 8)),
        ("", BOUND | PYXIS, (16, 1, 8)),
        ("--nnodes 2 --nproc_per_node 8", BOUND, (16, 1, 8)),
        (
            "--nnodes 1",
            BOUND | ON_ONE | {"SLURM_STEP_TASKS_PER_NODE": 8, "SLURM_LOCALID": 3},
            (8, 1, 3),
        ),
        (
            "",
            BOUND | {"SLURM_STEP_TASKS_PER_NODE": "2(x2)", "CUDA_VISIBLE_DEVICES": "0,1,2,3"},
            (4, 4, 2),
        ),
        ("", MPI, (2, 8, 1)),
        ("", MPI | PER_NODE | ON_ONE, (2, 8, 1)),
    ],
)
def test_the_ranks_of_a_line(run, line, variables, ranks):
    seen = run(line, variables)
    assert seen.ranks == ranks, seen.err
    assert seen.job.arguments == ("--deepspeed", "ds.json")


@pytest.mark.parametrize(
    ("line", "variables", "figures"),
    [
        ("", PER_NODE | {"SLURM_GPUS_ON_NODE": 4}, "4 GPU(s) on this node, but 8 are visible"),
        ("", PER_NODE | {"SLURM_STEP_TASKS_PER_NODE": "2(x2)"}, "2 task(s) and 8 GPU(s)"),
        ("--nproc_per_node 4", BOUND, "4 (--nproc_per_node), but Slurm job 7 has 8 tasks"),
        ("", BOUND | {"SLURM_NTASKS_PER_GPU": 2, "SLURM_GPUS_ON_NODE": 4}, "of 4 in all"),
        ("--num_processes 7", PER_NODE, "does not divide among the nodes, 2"),
        ("--nnodes 4", MPI, "mpirun has started 2"),
        ("--hostfile hosts --exclude b:8", {}, "b has 8 slots"),
    ],
)
def test_counts_that_disagree_stop_the_job(run, line, variables, figures):
    seen = run(line, variables)
    assert seen.status == 2 and figures in seen.err, seen.err


def test_devices_and_hosts_are_chosen(run):
    assert run("--include localhost:4,5,6,7", {"CUDA_VISIBLE_DEVICES": 0}).ranks == (1, 4, 0)
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "4,5,6,7"
    out = run("--hostfile hosts --exclude b:0,1 --ssh_port 2200").out
    assert "node 0 (ranks: 8)" in out and "node 1 (ranks: 6)" in out
    assert out.count("-oPort=2200") == 2
    assert "node 1 (ranks: 2)" in run("--hostfile hosts --num_processes 4").out


def test_the_default_hostfile_is_only_for_lines_of_deepspeed(run, monkeypatch):
    monkeypatch.setattr(foreign_values, "DEFAULT_HOSTFILE", "hosts")
    assert "node 1 (ranks: 4)" in run("--num_gpus 4").out
    assert run("--nproc_per_node 4").ranks == (1, 4, 0)


def test_accelerates_flags(run):
    nvme = "--offload_param_device nvme --offload_param_nvme_path /scratch/swap"
    config = run(f"--use_deepspeed --zero_stage 3 {nvme} --gpu_ids 0,1,2,3").job.plan.config
    offload = {"device": "nvme", "nvme_path": "/scratch/swap"}
    assert config.deepspeed["zero_optimization"] == {"stage": 3, "offload_param": offload}
    assert config.launch.env["CUDA_VISIBLE_DEVICES"] == "0,1,2,3"
    assert run("--use_deepspeed").job.plan.config.deepspeed["zero_optimization"] == {"stage": 2}
    assert not run("--multi_gpu --dynamo_backend no").job.plan.config.launch.use_deepspeed
    assert (
        run(f"--nnodes 2 {C10D} --rdzv_conf timeout=900").job.plan.config.launch.join_timeout == 900
    )


def test_deepspeed_env_as_people_write_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", {"HOME": "/nowhere", "BASE": "/b"})
    text = "\ufeff# mine\r\nA=1\r\n\r\nexport B=\"$BASE/x y\"\nC='$(id)=$BASE'\n"
    (tmp_path / ".deepspeed_env").write_text(text)
    expected = {"A": "1", "B": "/b/x y", "C": "$(id)=$BASE", "PYTHONPATH": str(tmp_path)}
    assert deepspeed_env.for_ranks() == expected


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("0::/", {"cpu.max": "250000 100000"}),
        ("2:cpu,cpuacct:/", {"cpu.cfs_quota_us": "250000", "cpu.cfs_period_us": "100000"}),
    ],
)
def test_a_containers_cpu_quota(line, files, tmp_path, monkeypatch):
    (folder := tmp_path / line.split(":")[1]).mkdir(exist_ok=True)
    for name, text in (files | {"own": line}).items():
        (folder / name).write_text(text + "\n")
    monkeypatch.setattr(cgroups, "ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "OWN", folder / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    assert cores.usable() == 2


def test_more_tasks_than_gpus_run_one_rank_a_gpu():
    assert tasks.ranks_for("Slurm", 16, 4, 4) == 4


def test_gpus_that_are_granted_but_unusable_stop_the_job(tmp_path):
    done = mylaunch(PROBE, cwd=tmp_path, env=JOB | {"SLURM_JOB_NODELIST": "a"})
    assert (done.returncode, done.stdout) == (2, "")
    assert "granted 8 GPU(s)" in done.stderr and "DS_ACCELERATOR=cpu" in done.stderr


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_logs_cores_and_the_local_rank(tmp_path):
    flags = "--bind_cores_to_rank --num_accelerators 2 --log-dir logs --redirects 3 --master_port 1"
    done = mylaunch(*flags.split(), PROBE, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "")
    assert done.stderr.startswith("mylaunch: 1 node, 2 ranks, 0 GPUs, from --num_accelerators\n")
    assert "--master_port" in done.stderr
    first, second = probes("".join(f.read_text() for f in tmp_path.glob("logs/*/*/*/stdout.log")))
    assert not set(first["cores"]) & set(second["cores"])
    assert (second["local_rank"], second["argv"], second["CROSS_SIZE"]) == (1, [], "1")
    assert "NCCL_SOCKET_IFNAME" not in first


def test_c10d_nodes_need_no_rank(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        endpoint = f"127.0.0.1:{probe.getsockname()[1]}"
    flags = f"--nnodes 3 --nproc_per_node 1 --rdzv_backend c10d --rdzv_endpoint {endpoint} --tee 1"
    options = {"cwd": tmp_path, "env": environment(), "stdout": subprocess.PIPE, "text": True}
    nodes = [
        subprocess.Popen([*MYLAUNCH, *flags.split(), "--role=pod:", *own, PROBE], **options)
        for own in ([], ["--machine_rank=0"], ["--node_rank=1"])
    ]
    try:
        outputs = [process.communicate(timeout=200)[0] for process in nodes]
    finally:
        for process in nodes:
            process.kill()
    assert all(output.startswith("[pod:0]:probe") for output in outputs)
    ranks = [probes(output.removeprefix("[pod:0]:"))[0]["rank"] for output in outputs]
    assert (sorted(ranks), ranks[2]) == ([0, 1, 2], 1)


def test_without_a_config_the_script_decides(tmp_path):
    done = mylaunch(SCRIPTS / "own_choice.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stdout.split() == ["DistributedDataParallel", "DeepSpeedEngine", "2"]
    assert "To turn it on: --set dynamo.backend=inductor" in done.stderr


COMMAND = """#!{python}
import subprocess, sys
import torch
torch.distributed.init_process_group("gloo")
if sys.argv[1] == "child":
    sys.exit(subprocess.call([sys.executable, {script!r}]))
words = [sys.executable] if sys.argv[1] == "python" else sys.argv[1:]
subprocess.run([*words, {script!r}], check=True)
"""


@pytest.mark.parametrize(
    "way",
    [
        "torchrun --nproc_per_node 8",
        *(pytest.param(way, marks=pytest.mark.long) for way in ("child", "python")),
    ],
)
def test_an_installed_command_that_trains_in_a_child(way, tmp_path):
    (command := tmp_path / "bin/tuner").parent.mkdir()
    command.write_text(COMMAND.format(python=MYLAUNCH[0], script=str(SCRIPTS / "whole_build.py")))
    command.chmod(0o755)
    flags = "--num_processes 2 --use_deepspeed --zero_stage 3 --zero3_init_flag false"
    path = f"{command.parent}{os.pathsep}{os.environ['PATH']}"
    done = mylaunch(*flags.split(), "tuner", *way.split(), cwd=tmp_path, env={"PATH": path})
    assert done.returncode == 0, done.stderr
    assert done.stdout.split() == ["False", "True", "2"] * 2
    assert "ZeRO stage 3" in done.stderr
