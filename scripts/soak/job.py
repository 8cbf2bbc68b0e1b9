"""One job under test, on one node or on two that meet over loopback."""

import contextlib
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]
MARK = "SOAK_JOB"
RANKS = 2
SHARED_MEMORY = Path("/dev/shm")


class Stuck(Exception):
    """The job did not get to where a round needs it."""


class Job:
    def __init__(
        self, folder: Path, name: str, arguments: list[str], nodes: int = 1, ranks: int = RANKS
    ) -> None:
        self.folder, self.mark = folder, secrets.token_hex(8)
        self.arguments = arguments
        self.logs = [folder / f"{name}-node{node}.log" for node in range(nodes)]
        self.temp = folder / "tmp"
        self.temp.mkdir(exist_ok=True)
        self._temp_before = set(self.temp.iterdir())
        self._shared_files: set[str] = set()
        with socket.create_server(("127.0.0.1", 0)) as probe:
            endpoint = f"127.0.0.1:{probe.getsockname()[1]}"
        environ = {**os.environ, MARK: self.mark, "TMPDIR": str(self.temp)}
        self.launchers = []
        for node, log in enumerate(self.logs):
            flags = [f"--nproc-per-node={ranks // nodes}", f"--nnodes={nodes}"]
            if nodes > 1:
                flags += [f"--node-rank={node}", f"--rdzv-endpoint={endpoint}"]
            with open(log, "w") as file:
                self.launchers.append(
                    subprocess.Popen(
                        [sys.executable, str(ROOT / "scripts" / "mylaunch"), *flags, *arguments],
                        cwd=folder,
                        env=environ,
                        stdin=subprocess.DEVNULL,
                        stdout=file,
                        stderr=file,
                        preexec_fn=_default_signals,
                    )
                )

    def output(self) -> str:
        return self.logs[0].read_text(errors="replace")

    def losses(self) -> list[tuple[int, float]]:
        lines = re.findall(r"\bstep (\d+) loss (\S+)\s", self.output())
        return [(int(step), float(loss)) for step, loss in lines]

    def wait_for(self, condition: Callable[[], object], what: str, timeout: float = 600) -> None:
        deadline = time.monotonic() + timeout
        while not condition():
            if time.monotonic() > deadline or self.launchers[0].poll() is not None:
                raise Stuck(f"the job never came to {what}")
            time.sleep(0.005)

    def wait_for_steps(self, count: int) -> None:
        wanted = len(self.losses()) + count
        self.wait_for(lambda: len(self.losses()) >= wanted, "its next steps")
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                self._shared_files |= {mapped.path for mapped in process.memory_maps()}

    def wait(self, timeout: float) -> list[int | None]:
        deadline = time.monotonic() + timeout
        for launcher in self.launchers:
            with contextlib.suppress(subprocess.TimeoutExpired):
                launcher.wait(max(0, deadline - time.monotonic()))
        return [launcher.poll() for launcher in self.launchers]

    def processes(self) -> list[psutil.Process]:
        everyone = psutil.process_iter(["environ"])
        return [p for p in everyone if (p.info["environ"] or {}).get(MARK) == self.mark]

    def rank(self, number: int) -> psutil.Process:
        """The oldest process with this rank: its DataLoader and compile workers inherit RANK."""
        found = [p for p in self.processes() if p.info["environ"].get("RANK") == str(number)]
        if not found:
            raise Stuck(f"rank {number} is not there")
        return min(found, key=lambda process: (process.create_time(), process.pid))

    def orphans(self, patience: float) -> list[str]:
        """The processes still there after `patience` seconds. They are killed."""
        deadline = time.monotonic() + patience
        while self.processes() and time.monotonic() < deadline:
            time.sleep(0.1)
        found = []
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                found.append(" ".join(process.cmdline()))
                process.kill()
        return found

    def leftover_files(self) -> list[str]:
        shared = [Path(name) for name in self._shared_files]
        files = [file for file in shared if file.parent == SHARED_MEMORY and file.exists()]
        files += set(self.temp.iterdir()) - self._temp_before
        # Inductor's cache is meant to outlive a job.
        cache = rf"torchinductor_.*|mylaunch-{os.getuid()}-[0-9a-f]{{16}}"  # it is meant to stay
        return [str(file) for file in files if not re.fullmatch(cache, file.name)]


def _default_signals() -> None:
    """A soak under nohup, or in the background of a script, would pass these on as ignored."""
    for number in (signal.SIGHUP, signal.SIGINT):
        signal.signal(number, signal.SIG_DFL)
