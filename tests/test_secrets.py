"""No secret goes into a record or a message, wherever it came from."""

import json

import pytest

from launcher import redaction
from launcher.cli import main
from launcher.cluster.slurm import batch, queue
from launcher.config.load import load_plan
from launcher.config.plan import Job
from launcher.errors import Refusal
from tests.support import mylaunch

CONFIG = """
deepspeed: {comet: {api_key: SECRET-of-comet}}
launch: {nproc_per_node: 1, env: {ANY_NAME: SECRET-in-env}}
slurm: {export: "ALL,COLOUR=red,WANDB_API_KEY=SECRET-of-wandb"}
"""
ARGUMENTS = ("--hub_token", "SECRET-of-hub", "--api-key=SECRET-2", "https://me:SECRET-3@host/x")
HARMLESS = ("--eos_token", "<|end|>", "--max_tokens", "100000", "--text_key", "content")


@pytest.fixture(autouse=True)
def in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(redaction, "_known", set())
    (tmp_path / "job.yaml").write_text(CONFIG)
    (tmp_path / "train.py").write_text("import sys; raise ValueError(sys.argv)")


def test_a_failed_job_leaves_none(tmp_path):
    command = ["--config", "job.yaml", "--run-dir", "run", "train.py", *ARGUMENTS, *HARMLESS]
    done = mylaunch(*command, cwd=tmp_path)
    assert "ValueError: ['train.py', '--hub_token', " in done.stderr
    records = [file.read_text() for file in (tmp_path / "run").rglob("*") if file.is_file()]
    assert "SECRET" not in "".join([done.stdout, done.stderr, *records])
    manifest = json.loads((tmp_path / "run/run.json").read_text())
    assert tuple(manifest["job"]["arguments"][-6:]) == HARMLESS


def test_a_queued_job_gets_them_beside_its_script(monkeypatch):
    job = Job(load_plan("job.yaml"), "train.py", (*ARGUMENTS, *HARMLESS))
    submission = queue.prepare(job)
    assert "SECRET" not in submission.script
    assert "--export=ALL,COLOUR=red,WANDB_API_KEY,MYLAUNCH_SUBMITTED_ENV\n" in submission.script
    assert submission.env["WANDB_API_KEY"] == "SECRET-of-wandb"

    frozen = json.loads(submission.script.split("END_OF_JOB")[1].removeprefix("'"))
    with pytest.raises(Refusal, match=r"argument 2, .*deepspeed\.comet\.api_key"):
        batch.thaw(frozen)
    for name, value in submission.env.items():
        monkeypatch.setenv(name, value)
    assert batch.thaw(frozen) == job


@pytest.mark.parametrize(
    "command",
    [
        ["--config", "job.yaml", "--dry-run", "train.py", *ARGUMENTS],
        ["explain", "--config", "job.yaml", "--set", "launch.env=null"],
        ["explain", "--config", "job.yaml", "--set", "launch.env=null", "--json"],
        [
            "explain",
            "--config",
            "job.yaml",
            "--set",
            "deepspeed.comet.api_key=SECRET-4",
            "--set",
            "launch=null",
        ],
    ],
)
def test_commands_show_none(command, capfd):
    assert main(command) == 0
    shown = "".join(capfd.readouterr())
    assert "(not s" in shown and "SECRET" not in shown


@pytest.mark.parametrize(
    "text",
    [
        "deepspeed:\n  comet:\n    api_key: SECRET-1\n    api_key: SECRET-2",
        "deepspeed:\n  comet:\n    api_key: SECRET: 1",
        '{"comet": {\n"api_key": "SECRET-1" "x"]\n}}',
        "dynamo: {}\nhub_token: SECRET",
    ],
)
def test_refusals_show_none(text, tmp_path):
    (tmp_path / "job.yaml").write_text(text)
    with pytest.raises(Refusal, match=r"api_key|hub_token") as refusal:
        load_plan("job.yaml")
    assert "SECRET" not in str(refusal.value)
