import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from . import newer_slurm
from .configure import configure
from .hosts import FOLDER_VARIABLE, Cluster, become, reap_until, wait_for

PACKAGES = {
    "slurmctld": "slurm-wlm",
    "munged": "munge",
    "sshd": "openssh-server",
    "ip": "iproute2",
    "mpirun": "openmpi-bin",
    "patchelf": "patchelf",
}


def install() -> None:
    missing = [package for program, package in PACKAGES.items() if not shutil.which(program)]
    if not missing:
        return
    if not shutil.which("apt-get"):
        sys.exit(f"The test cluster needs these, and there is no apt-get: {' '.join(missing)}")
    # Debian starts a package's service on installation, unless this program says no.
    policy = Path("/usr/sbin/policy-rc.d")
    ours = not policy.exists()
    try:
        if ours:
            policy.write_text("#!/bin/sh\nexit 101\n")
            policy.chmod(0o755)
        environ = {**os.environ, "DEBIAN_FRONTEND": "noninteractive"}
        for arguments in (["update"], ["install", "--yes", "--no-install-recommends", *missing]):
            subprocess.run(["apt-get", "-qq", *arguments], env=environ, check=True)
    finally:
        if ours:
            policy.unlink(missing_ok=True)


def outside(command: list[str]) -> int:
    if os.geteuid():
        sys.exit("The test cluster needs root, for its namespaces. A container is a good place.")
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    install()
    # SYSTEM_SLURM=1 tests the system's own, also an older one.
    if newer_slurm.is_needed() and not os.environ.get("SYSTEM_SLURM"):
        newer_slurm.install()
        os.environ["PATH"] = f"{newer_slurm.PROGRAMS}:{os.environ['PATH']}"
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory(prefix="cluster-") as folder:
        kept = {name: value for name, value in os.environ.items() if not name.startswith("SLURM")}
        environ = {
            **kept,
            FOLDER_VARIABLE: folder,
            "SLURM_CONF": f"{folder}/slurm.conf",
            "TMPDIR": f"{folder}/local",
        }
        # The two death signals take the cluster down even when this process is killed.
        isolate = ["setpriv", "--pdeathsig=KILL", "unshare", "--kill-child", "--mount-proc"]
        spaces = ["--pid", "--net", "--uts", "--mount"]
        inner = [sys.executable, "-m", __package__, *command]
        return subprocess.call([*isolate, *spaces, *inner], env=environ)


def head(command: list[str]) -> int:
    cluster = Cluster()
    folder = cluster.folder
    configure(folder)
    become("head", folder)
    cluster.connect()
    munge = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
    with open(folder / "head.log", "w") as log:
        for daemon in (
            ["munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *munge],
            ["slurmctld", "-D", "-c"],
        ):
            subprocess.Popen(daemon, stdout=log, stderr=log, start_new_session=True)
            wait_for((folder / "munge.socket").exists, "munged", 30)
    cluster.restore()
    signal.signal(signal.SIGINT, lambda *_: None)
    # Each host has a temp directory of its own, and pytest's has to be one that all of them see.
    (folder / "shared").mkdir()
    process = subprocess.Popen(
        command, env={**os.environ, "PYTEST_DEBUG_TEMPROOT": f"{folder}/shared"}
    )
    return reap_until(process.pid)


if __name__ == "__main__":
    inside = os.getpid() == 1 and FOLDER_VARIABLE in os.environ
    sys.exit((head if inside else outside)(sys.argv[1:] or ["bash"]))
