"""One ssh connection, and the launcher at its other end."""

import collections
import contextlib
import json
import os
import shlex
import subprocess
import threading
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import IO, Any

from ... import boot
from ...config.plan import Job
from ...supervision.control import SILENCE_SECONDS, Sender
from ..layout import Layout
from . import environment

READY = b"mylaunch-ready "
# A job can end with ssh's own status, 255. The remote launcher then says that it meant to.
SSH_STATUS, MEANT = 255, b"mylaunch-ended\n"
# docs/clusters.md lists these, and a test holds the two together.
TRAVELLING_NAMES = (
    *("PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "PYTHONUNBUFFERED", "PYTHONHASHSEED"),
    *(
        "CC",
        "CXX",
        "CUDA_HOME",
        "CUDA_VISIBLE_DEVICES",
        "OMP_NUM_THREADS",
        "TOKENIZERS_PARALLELISM",
    ),
)
TRAVELLING_PREFIXES = (
    *("NCCL_", "GLOO_", "FI_", "UCX_", "TORCH_", "TORCHINDUCTOR_", "TORCHDYNAMO_", "PYTORCH_"),
    *("TRITON_", "DS_", "ACCELERATE_", "TRANSFORMERS_", "HF_", "WANDB_"),
)
# Python itself may need these two to start, so they cannot wait for stdin.
_STARTUP_NAMES = ("LD_LIBRARY_PATH", "PYTHONPATH")
_LONGEST_LINE = 1 << 16
_console = {1: threading.Lock(), 2: threading.Lock()}


def travelling(environ: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value
        for name, value in environ.items()
        if name in TRAVELLING_NAMES or name.startswith(TRAVELLING_PREFIXES)
    }


def ssh_command(host: str, port: int | None = None) -> list[str]:
    startup = [f"{name}={os.environ[name]}" for name in _STARTUP_NAMES if name in os.environ]
    remote = shlex.join(["env", *startup, *boot.command("cluster.ssh.remote")])
    options = (
        "BatchMode=yes",
        f"ConnectTimeout={SILENCE_SECONDS}",
        "ServerAliveInterval=5",
        f"ServerAliveCountMax={SILENCE_SECONDS // 5}",
        *([f"Port={port}"] if port else []),
    )
    return ["ssh", "-T", *(f"-o{option}" for option in options), "--", host, f"exec {remote}"]


class Connection:
    def __init__(self, host: str, job: Job, layout: Layout) -> None:
        self.host = host
        self.started = self._meant = False
        # What the remote launcher answered once it had the job.
        self.answer: dict[str, Any] | None = None
        # What ssh and the login scripts said before that.
        self.early_output: collections.deque[bytes] = collections.deque(maxlen=5)
        # In a session of its own, so that Ctrl-C reaches the ranks and does not end ssh.
        pipe, command = subprocess.PIPE, ssh_command(host, job.plan.config.launch.ssh_port)
        variables = travelling(os.environ) | environment.for_ranks()
        self._ssh = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True
        )
        assert self._ssh.stdin
        self.control = Sender(self._ssh.stdin)
        self.control.send(
            job=job.to_json(),
            layout=asdict(layout),
            directory=os.getcwd(),
            environment=variables,
        )
        self._relays = [
            threading.Thread(target=self._relay, args=(source, target), daemon=True)
            for source, target in ((self._ssh.stdout, 1), (self._ssh.stderr, 2))
        ]
        for relay in self._relays:
            relay.start()

    def poll(self) -> int | None:
        return self._ssh.poll()

    def is_lost(self) -> bool:
        """Whether ssh could not connect, its link dropped, or its command was killed."""
        if self.poll() != SSH_STATUS:
            return False
        self.finish(0)
        return not self._meant

    def finish(self, patience: float) -> None:
        """Wait for ssh to end, or end it, and pass on the rest of its output."""
        try:
            self._ssh.wait(patience)
        except subprocess.TimeoutExpired:
            self._ssh.kill()
            self._ssh.wait()
        for relay in self._relays:
            # A master connection that ssh left in the background may hold the pipe open.
            relay.join(5)
            while relay.is_alive() and any(lock.locked() for lock in _console.values()):
                relay.join(1)

    def _relay(self, source: IO[bytes], target: int) -> None:
        """Copy output in whole lines. The remote launcher sends READY on both streams."""
        ready = False
        for block in _whole_lines(source.fileno()):
            if not ready:
                before, found, after = block.partition(READY)
                if target == 2:
                    self.early_output.extend(filter(bytes.strip, before.splitlines()))
                if not found:
                    continue
                answer, _, block = after.partition(b"\n")
                ready, self.answer = True, json.loads(answer)
            if block.endswith(MEANT):
                self._meant, block = True, block.removesuffix(MEANT)
            with _console[target], contextlib.suppress(OSError):
                while block:
                    block = block[os.write(target, block) :]


def _whole_lines(descriptor: int) -> Iterator[bytes]:
    pending = b""
    while chunk := os.read(descriptor, _LONGEST_LINE):
        pending += chunk
        end = max(pending.rfind(b"\n"), pending.rfind(b"\r")) + 1
        if len(pending) - end > _LONGEST_LINE:
            end = len(pending)
        yield pending[:end]
        pending = pending[end:]
    yield pending
