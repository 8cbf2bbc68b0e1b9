"""Real launches that a test can watch, signal, and check for what they leave behind."""

import contextlib
import json
import os
import re
import secrets
import subprocess
import textwrap
import time
from pathlib import Path

import psutil
import pytest

from launcher.runs.cause import root_cause
from launcher.runs.directory import RunDirectory
from tests.support import MYLAUNCH, environment

PATIENCE = 150
PRELUDE = """\
import os, signal, sys, time
from pathlib import Path
RANK, ATTEMPT = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
def mark(name): Path(f"{name}-{RANK}").write_text(str(os.getpid()))
def wait_for(name):
    while not os.path.exists(name): time.sleep(0.02)
"""


def wait_until(condition, timeout=PATIENCE):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


class Launch:
    def __init__(self, folder, script, launch, flags, env, run_dir, prefix, **popen):
        self.folder, self._tag = folder, secrets.token_hex(4)
        self.script = folder / f"script_{self._tag}.py"
        self.script.write_text(PRELUDE + textwrap.dedent(script))
        config = folder / f"config_{self._tag}.yaml"
        config.write_text(json.dumps({"launch": {"nproc_per_node": 2, **launch}}))
        self.temp = folder / f"t{self._tag}"
        self.temp.mkdir()
        self.run_dir = run_dir and folder / run_dir
        place = ["--run-dir", self.run_dir] if run_dir else []
        self._out, self._err = folder / f"{self._tag}.out", folder / f"{self._tag}.err"
        with self._out.open("wb") as out, self._err.open("wb") as err:
            self.process = subprocess.Popen(
                [*prefix, *MYLAUNCH, *map(str, ["--config", config, *place, *flags, self.script])],
                cwd=folder,
                env=environment(**{"TEST_LAUNCH": self._tag, "TMPDIR": self.temp, **env}),
                **{"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err, **popen},
            )

    @property
    def stdout(self):
        return self._out.read_text()

    @property
    def stderr(self):
        return self._err.read_text()

    @property
    def run(self):
        return RunDirectory.open(self.run_dir)

    @property
    def agent(self):
        return psutil.Process(self.process.pid).children()[0]

    def cause(self, attempt=None):
        return root_cause(self.run, attempt)

    def log(self, rank, attempt=0, name="stderr.log"):
        return (self.run.rank_dir(rank, attempt) / name).read_text()

    def line_of(self, text):
        lines = self.script.read_text().splitlines()
        return f"{self.script}:{next(i for i, line in enumerate(lines, 1) if text in line)}"

    def until(self, condition):
        def met():
            ended = self.process.poll() is not None
            return condition() or (ended and pytest.fail(f"ended early:\n{self.stderr}"))

        wait_until(met)

    def until_marked(self, *names):
        files = [self.folder / name for name in names]
        self.until(lambda: all(file.exists() and file.read_text() for file in files))
        return [int(file.read_text()) for file in files]

    def until_said(self, text):
        self.until(lambda: text in self.stderr)

    def processes(self):
        found = psutil.process_iter(["environ"])
        return [p for p in found if (p.info["environ"] or {}).get("TEST_LAUNCH") == self._tag]

    def temp_files(self):
        """Less the compile cache, which is meant to stay."""
        cache = rf"torchinductor_.*|mylaunch-{os.getuid()}-[0-9a-f]{{16}}"
        return [name for name in os.listdir(self.temp) if not re.fullmatch(cache, name)]

    def ends_with(self, status):
        """Every end is also checked for orphans, temp files and tracebacks."""
        assert self.process.wait(PATIENCE) == status, self.stderr
        assert not self.processes()
        assert not self.temp_files()
        assert "Traceback" not in self.stderr

    def is_gone_within(self, seconds):
        self.process.wait(seconds)
        wait_until(lambda: not self.processes(), seconds)

    def kill_all(self):
        processes = self.processes()
        for action in (psutil.Process.suspend, psutil.Process.kill):
            for process in processes:
                with contextlib.suppress(psutil.Error):
                    action(process)
        self.process.wait()


@pytest.fixture
def start(tmp_path_factory):
    # A short path, since sockets are made below it.
    folder = Path(tmp_path_factory.mktemp("j"))
    launches = []

    def start(script, *flags, env=None, run_dir="run", prefix=(), popen=None, **launch):
        launches.append(
            Launch(folder, script, launch, flags, env or {}, run_dir, prefix, **(popen or {}))
        )
        return launches[-1]

    start.folder = folder
    yield start
    for launch in launches:
        launch.kill_all()
