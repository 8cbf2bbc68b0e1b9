"""These tests run on the head of scripts/testcluster: `make test-cluster`."""

import contextlib
import os
import subprocess

import psutil
import pytest
import yaml

from scripts.testcluster.hosts import FOLDER_VARIABLE, Cluster, run, wait_for
from tests.cluster.probing import probes
from tests.support import environment


class Started:
    """A command in the background, with its output in a file."""

    def __init__(self, command, folder, log, env):
        self.log = log
        with open(log, "w") as file:
            self.process = subprocess.Popen(
                list(map(str, command)),
                cwd=folder,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
            )

    @property
    def output(self):
        return self.log.read_text()

    def wait(self, timeout=200):
        return self.process.wait(timeout)

    def wait_for_probes(self, count):
        def there():
            assert self.process.poll() is None, self.output
            return len(probes(self.output)) >= count

        wait_for(there, f"{count} ranks")


class Site:
    """A user's folder on the cluster."""

    def __init__(self, folder):
        self.folder, self.cluster, self.started = folder, Cluster(), []
        self.env = environment(SLURM_CONF=os.environ["SLURM_CONF"], CUDA_VISIBLE_DEVICES=None)

    def config(self, env=None, launch=None, **sections):
        launch = {"nproc_per_node": 1, "grace": 20, **(launch or {}), "env": env or {}}
        (self.folder / "job.yaml").write_text(yaml.safe_dump({"launch": launch, **sections}))
        return ["--config", "job.yaml"]

    def hostfile(self, text="node0 slots=1\nnode1 slots=1\n"):
        (self.folder / "hosts").write_bytes(text.encode())
        return ["--hostfile", "hosts"]

    def start(self, *command, on=None, env=None):
        prefix = self.cluster.on(on, self.folder) if on else []
        log = self.folder / f"console-{len(self.started)}.log"
        job = Started([*prefix, *command], self.folder, log, {**self.env, **(env or {})})
        self.started.append(job)
        return job

    def run(self, *command, status=0, **options):
        job = self.start(*command, **options)
        assert job.wait() == status, job.output
        return job.output

    def processes(self):
        """Whatever runs in this folder, on any host: the head sees them all."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.cwd() == str(self.folder) and process.name() != "slurmstepd":
                    found.append(process)
        return found

    def assert_nothing_is_left(self, within=30):
        with contextlib.suppress(TimeoutError):
            wait_for(lambda: not self.processes(), "", within)
        assert [process.cmdline() for process in self.processes()] == []


@pytest.fixture
def site(tmp_path):
    if FOLDER_VARIABLE not in os.environ:
        pytest.fail("These tests need the test cluster: make test-cluster")
    folder = tmp_path / "it's a $folder; really"
    folder.mkdir()
    site = Site(folder)
    yield site
    for log in sorted([*folder.glob("*.log"), *folder.glob("*.out")]):
        print(f"--- {log.name}\n{log.read_text()}")
    run("scancel", "--me")
    for process in site.processes():
        with contextlib.suppress(psutil.Error):
            process.kill()
    for job in site.started:
        job.wait(10)
    site.cluster.restore()
