"""The command line, up to the job that it hands over."""

import re
import shlex
import subprocess
import sys

import pytest

from launcher.cli import COMMANDS, foreign_flags, main
from launcher.cli.options import job_from, job_parser
from tests.support import MYLAUNCH, ROOT, environment


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("job.yaml", "ds.json"):
        (tmp_path / name).write_text('{"zero_optimization": {"stage": 3}}')
    (tmp_path / "acc.yaml").write_text("distributed_type: DEEPSPEED")
    (tmp_path / "hosts").write_text("node0 slots=2")
    (tmp_path / "train.py").write_text("open('ran', 'w')")


def job(line):
    return job_from(job_parser("mylaunch", "").parse_args(shlex.split(line)))


@pytest.mark.parametrize(
    "arguments",
    [
        "--config theirs --set a -m -h --version",
        "-- --nnodes 9 '' 'a b' --",
        "--n -c -H -",
        "report",
    ],
)
def test_everything_after_the_script_is_the_scripts(arguments):
    for start in ("train.py", "-m train", "-- train.py"):
        made = job(f"--config job.yaml {start} {arguments}")
        assert made.arguments == tuple(shlex.split(arguments))
        assert (made.script, made.is_module) == (start.split()[-1], start.startswith("-m"))


@pytest.mark.parametrize(
    "flags",
    [
        "--nproc-per-node 4 --nnodes 2 --node-rank 1 --rdzv-endpoint node0:1234",
        "--nproc_per_node=4 --nnodes=2:2 --node_rank=1 --rdzv_endpoint=node0:1234",
        "--num_gpus 4 --num_nodes 2 --node_rank 1 --master_addr node0 --master_port 1234",
        "--num_processes 8 --num_machines 2 --machine_rank 1 --main_process_ip node0 "
        "--main_process_port 1234",
        "--num_processes 8 --nnodes 2 --node-rank 1 --rdzv-endpoint node0 --master-port 1234",
    ],
)
def test_each_launchers_spelling_of_one_job(flags):
    launch = job(f"--config_file job.yaml {flags} train.py").plan.config.launch
    assert launch.model_dump(exclude_unset=True) == {
        "nproc_per_node": 4,
        "nnodes": 2,
        "node_rank": 1,
        "rdzv_endpoint": "node0:1234",
    }


def test_flags_beat_the_file_and_say_so(capsys):
    flags = "--zero_stage 2 --dynamo_backend INDUCTOR --mixed_precision no --dynamo_use_dynamic"
    config = job(f"--config job.yaml {flags} --same_network --master_port 1 train.py").plan.config
    assert (config.dynamo.backend, config.dynamo.dynamic) == ("inductor", True)
    assert (config.mixed_precision, config.deepspeed["zero_optimization"]) == ("no", {"stage": 2})
    out, err = capsys.readouterr()
    assert out == ""
    for part in ("2 (--zero_stage) overrides 3 (job.yaml:1)", "--same_network", "--master_port"):
        assert part in err


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("", "nothing to run"),
        ("--config", "expected one argument"),
        ("--config job.yaml --config ds.json train.py", "two configs"),
        ("--config gone.yaml train.py", "gone.yaml: no such config file"),
        ("--config job.yaml trian.py", "Did you mean train.py?"),
        ("--config job.yaml .", "a directory"),
        ("--config job.yaml job.yaml", "not a Python script"),
        ("--config job.yaml -m nothing.here", "no module named nothing"),
        ("--config job.yaml -m train.py", "Leave out -m"),
        ("--config job.yaml python train.py", "Leave this word out"),
        ("explian --config job.yaml", "mylaunch explain"),
        ("--confg job.yaml train.py", "Did you mean --config?"),
        ("--config job.yaml --lr 1 train.py", "go after the script"),
        ("--config job.yaml --include far:0 train.py", "no host far"),
        ("--tee 4 train.py", "such as 3 or 0:1,1:3"),
        ("--use_fsdp train.py", "use accelerate launch"),
        ("--config job.yaml --nnodes 1:4 train.py", "--nnodes N"),
        ("--config job.yaml --nproc-per-node 0 train.py", "--nproc-per-node: "),
        ("--config job.yaml --hostfile gone train.py", "no such file"),
        ("--config job.yaml --set zero_optimization.stage=2 train.py", "deepspeed.zero_opt"),
        ("explain --config job.yaml train.py", "unexpected argument train.py"),
    ],
)
def test_refusals(line, advice, capsys):
    assert main(shlex.split(line)) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert advice in err


def imported(*arguments):
    command = [sys.executable, "-X", "importtime", *MYLAUNCH[1:], *arguments]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=60)
    return done, set(re.findall(r"\| +(\w+)", done.stderr))


@pytest.mark.parametrize("command", ["--version", "--help", "explain --help", "doctor --help"])
def test_help_imports_no_library(command):
    done, modules = imported(*command.split())
    assert done.returncode == 0
    assert 0 < len(done.stdout.splitlines()) < 50
    assert "argparse" in modules
    assert not modules & {"torch", "pydantic", "yaml"}


@pytest.mark.parametrize("command", ["{} train.py", "explain {}", "submit {} train.py"])
def test_our_own_mistakes_are_refused_without_torch(command, tmp_path):
    done, modules = imported(*command.format("--config job.yaml --dynamo_backend what").split())
    assert done.returncode == 2
    assert not modules & {"torch", "deepspeed", "accelerate"}
    assert not (tmp_path / "ran").exists()


def test_the_docs_cover_the_command_line():
    manual = (ROOT / "docs" / "command-line.md").read_text()
    assert all(f"mylaunch {name} " in manual for name in COMMANDS)
    shown = re.findall(r"(?m)^  (--[\w-]+)", job_parser("mylaunch", "").format_help())
    assert [flag for flag in shown if f"`{flag}" not in manual] == []
    taken = [*foreign_flags.TRANSLATED, *foreign_flags.SWITCHES, *foreign_flags.NOT_NEEDED]
    taken = [name for name in taken if not name.startswith("parallelism-config")]
    assert [name for name in taken if f"--{name.replace('-', '_')}`" not in manual] == []
