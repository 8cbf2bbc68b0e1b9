"""The docs' commands run, as far as they can without starting a job, and their links lead on."""

import json
import re
import shlex
import shutil
import subprocess

import pytest

from launcher.cli import main
from tests.support import ROOT

pytestmark = pytest.mark.filterwarnings("ignore")
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
ZERO_3 = {"zero_optimization": {"stage": 3}}
FILES = {
    "ds.json": json.dumps(ZERO_3),
    "job.yaml": json.dumps({"deepspeed": ZERO_3}),
    "acc.yaml": "distributed_type: DEEPSPEED\ndeepspeed_config: {zero_stage: 3}",
    "hosts": "gpu-a slots=2\ngpu-b slots=2",
    "train.py": "",
    "my_script.py": "",
}


def commands(start):
    """Those in code blocks and between backticks, less the synopses, which say FILE."""
    pattern = rf"(?:^ *(?:\$ )?|`)({start}[^`#\n]*)"
    found = {c.strip() for page in PAGES for c in re.findall(pattern, page.read_text(), re.M)}
    return sorted(command for command in found if "FILE" not in command)


@pytest.mark.parametrize("command", commands(r"mylaunch (?:explain |submit |compare )?--config "))
def test_a_command_is_accepted(command, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "configs", "configs")
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    _, *words = shlex.split(command.replace("--node-rank R", "--node-rank 0"))
    if words[0] == "compare":  # it has no dry run; tests/worker/test_compare.py runs it
        words = re.sub(r"--steps \d+", "", " ".join(words[1:])).split()
    if words[0] != "explain":
        words.insert(words.index("--config"), "--dry-run")
    assert main(words) == 0, capfd.readouterr().err
    assert capfd.readouterr().out


@pytest.mark.parametrize("target", sorted({c.split()[1] for c in commands(r"make [a-z]")}))
def test_a_make_target_exists(target):
    done = subprocess.run(["make", "--dry-run", target], cwd=ROOT, capture_output=True, timeout=60)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / (file or page.name)).read_text()
        titles = re.findall(r"^#+ (.*)", text, re.M)
        anchors = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
        assert not anchor or anchor in anchors, f"{file}#{anchor}"
