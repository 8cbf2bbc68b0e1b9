"""The hosts: boot one, run a command on it, pull its plug or its cable."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import psutil

ADDRESSES = {"head": "10.77.0.10", "node0": "10.77.0.20", "node1": "10.77.0.21"}
NODES = ("node0", "node1")
FOLDER_VARIABLE = "TEST_CLUSTER"


def run(*command: object) -> str:
    return subprocess.check_output(list(map(str, command)), text=True, timeout=60)


def wait_for(condition: Callable[[], object], what: str, timeout: float = 120) -> None:
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout:g} s for {what}")
        time.sleep(0.1)


def become(host: str, folder: Path) -> None:
    """Give this process's namespaces a host's name, shared memory and temp directory."""
    run("hostname", host)
    for private in ("/dev/shm", folder / "local"):
        run("mount", "-t", "tmpfs", "tmpfs", private)


def reap_until(pid: int | None) -> int:
    """The work of process 1: collect orphans, so that none lingers as a zombie."""
    while True:
        ended, status = os.wait()
        if ended == pid:
            code = os.waitstatus_to_exitcode(status)
            return 128 - code if code < 0 else code


class Cluster:
    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder or Path(os.environ[FOLDER_VARIABLE])

    def connect(self) -> None:
        run("ip", "link", "set", "lo", "up")
        run("ip", "link", "add", "switch", "up", "type", "bridge")
        run("ip", "address", "add", f"{ADDRESSES['head']}/24", "dev", "switch")
        for node in NODES:
            run("ip", "netns", "add", node)
            run("ip", "link", "add", node, "type", "veth", "peer", "name", "eth0", "netns", node)
            run("ip", "link", "set", node, "master", "switch", "up")
            run("ip", "-n", node, "address", "add", f"{ADDRESSES[node]}/24", "dev", "eth0")
            for device in ("lo", "eth0"):
                run("ip", "-n", node, "link", "set", device, "up")

    def boot(self, node: str) -> None:
        ready = self.folder / f"{node}.ready"
        ready.unlink(missing_ok=True)
        enter = ["nsenter", f"--net=/run/netns/{node}", "unshare", "--uts", "--mount"]
        own_processes = ["--pid", "--fork", "--mount-proc"]
        with open(self.folder / f"{node}.log", "a") as log:
            holder = subprocess.Popen(
                [*enter, *own_processes, sys.executable, __file__, node, str(self.folder)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        wait_for(lambda: ready.exists() or holder.poll() is not None, f"{node} to boot")
        if not ready.exists():
            raise RuntimeError((self.folder / f"{node}.log").read_text())
        ready.write_text(str(psutil.Process(holder.pid).children()[0].pid))

    def restore(self) -> None:
        """Mend what a test has broken, and wait until Slurm has no job left."""
        for node in NODES:
            self.set_link(node, up=True)
            if not (self.folder / f"{node}.ready").exists():
                self.boot(node)

        def idle() -> bool:
            return set(run("sinfo", "--noheader", "--format=%t").split()) == {"idle"}

        wait_for(idle, "Slurm's nodes to be idle")

    def _init(self, node: str) -> int:
        return int((self.folder / f"{node}.ready").read_text())

    def on(self, node: str, directory: Path) -> list[str]:
        """What to put before a command, to run it on a node as someone at its console would."""
        spaces = ["--net", "--uts", "--mount", "--pid"]
        return ["nsenter", f"--target={self._init(node)}", *spaces, "env", f"--chdir={directory}"]

    def kill(self, node: str) -> None:
        """With a node's process 1 go all its processes."""
        init = psutil.Process(self._init(node))
        init.kill()
        wait_for(lambda: not init.is_running(), f"{node} to die")
        (self.folder / f"{node}.ready").unlink()

    def set_link(self, node: str, *, up: bool) -> None:
        run("ip", "link", "set", node, "up" if up else "down")


def _run_node(node: str, folder: Path) -> None:
    become(node, folder)
    subprocess.Popen(["slurmd", "-D", "-c", "-N", node, "-d", str(shutil.which("slurmstepd"))])
    options = [f"-oListenAddress={ADDRESSES[node]}", f"-oHostKey={folder}/{node}.key"]
    subprocess.Popen(["/usr/sbin/sshd", "-D", "-e", "-f", f"{folder}/sshd_config", *options])
    wait_for(lambda: run("ss", "--no-header", "-ltn", "sport = :22"), "sshd", 30)
    (folder / f"{node}.ready").touch()
    reap_until(None)


if __name__ == "__main__":
    _run_node(sys.argv[1], Path(sys.argv[2]))
