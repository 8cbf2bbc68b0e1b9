"""`mylaunch compare` and `mylaunch report` on real runs."""

import json
import re

import pytest

from launcher.cli import main
from tests.jobs import INDUCTOR, SCRIPTS
from tests.support import ROOT, mylaunch

# One worker runs them all, so that the comparison is made once.
pytestmark = [pytest.mark.long, pytest.mark.xdist_group("compare")]


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compare")
    flags = ["--config", ROOT / "configs/z3_compile.yaml", "--run-dir", "run", "--steps", 4]
    env = {"SOME_TOKEN": "a-secret-value"}
    return folder, mylaunch(
        "compare", *flags, "--json", SCRIPTS / "dropout.py", cwd=folder, env=env
    )


def test_dropout_does_not_make_equal_training_look_different(compared):
    folder, done = compared
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert result["same_losses"] and len(set(result["eager"]["losses"])) == 4
    assert (result["eager"]["graphs"], result["compiled"]["graphs"]) == (0, 1)
    assert result["speedup"] > 0
    assert [path.name for path in folder.iterdir()] == ["run"]


def test_report(compared, capsys):
    run = compared[0] / "run/compiled"
    assert main(["report", str(run), "--json", "--plot", str(run / "plot.png")]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [rank["engine_block"] for rank in report["ranks"]] == [INDUCTOR] * 2
    assert report["ranks"][1]["steps"] == 4
    assert report["ranks"][0]["deepspeed"]["zero_optimization"]["stage"] == 3
    assert report["versions"]["torch"]
    assert report["ranks"][0]["compile_seconds"] > 0
    assert (run / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_report_of_a_killed_job(compared, capsys):
    run = compared[0] / "run/eager"
    (run / "attempt-0/end.json").unlink()
    with open(run / "attempt-0/rank-0/steps.jsonl", "a") as steps:
        steps.write('{"seconds": 0.')
    assert main(["report", str(run)]) == 0
    text = capsys.readouterr().out
    assert "still running, or killed" in text and "steps 4," in text
    assert re.match(r"step 4, loss [0-9.]+\n", text), text
    assert "tuned:" not in text and "rank 1\n" not in text
    assert main(["report", str(run), "--all"]) == 0
    text = capsys.readouterr().out
    assert "rank 1\n" in text
    for choice in ("fused AdamW", "direct gloo transfers", "step on gradients in place"):
        assert f"tuned: {choice} = True" in text


def test_the_run_directory_holds_no_secret(compared):
    files = [path for path in (compared[0] / "run").rglob("*") if path.is_file()]
    assert files and not [path for path in files if b"a-secret-value" in path.read_bytes()]
