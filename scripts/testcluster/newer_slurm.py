"""Slurm from Debian 13, beside a system that has an older one. Nothing of the system changes.

Slurm 23.11 renamed the variables for GPUs. The packages are unpacked into a folder with their own C
library, and each program is pointed at that.
"""

import shutil
import subprocess
from pathlib import Path

FOLDER = Path("/var/cache/mylaunch-testcluster/trixie")
SOURCE = "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] {} trixie main\n"
MIRROR = "http://deb.debian.org/debian"
PACKAGES = ("slurmctld", "slurmd", "slurm-client")
PROGRAMS = FOLDER / "programs"


def is_needed() -> bool:
    version = subprocess.check_output(["slurmd", "-V"], text=True).split()[1]
    return tuple(map(int, version.split(".")[:2])) < (23, 11)


def plugins() -> Path:
    return next(FOLDER.glob("root/usr/lib/*/slurm-wlm"))


def install() -> None:
    if PROGRAMS.exists():
        return
    shutil.rmtree(FOLDER, ignore_errors=True)
    for name in ("lists/partial", "archives/partial", "root", "draft"):
        (FOLDER / name).mkdir(parents=True)
    (FOLDER / "status").touch()
    (FOLDER / "sources.list").write_text(SOURCE.format(MIRROR))
    places = {
        "Etc::sourcelist": "sources.list",
        "Etc::sourceparts": "none",
        "State::lists": "lists",
        "State::status": "status",
        "Cache": "",
    }
    apt = ["apt-get", "-qq", *(f"-oDir::{key}={FOLDER / name}" for key, name in places.items())]
    subprocess.run([*apt, "update"], check=True)
    fetch = ["install", "--yes", "--download-only", "--no-install-recommends"]
    subprocess.run([*apt, *fetch, *PACKAGES], check=True)
    root = FOLDER / "root"
    for package in FOLDER.glob("archives/*.deb"):
        subprocess.run(["dpkg", "--extract", package, root], check=True)
    libraries = plugins().parent
    loader = next(libraries.glob("ld-linux*"))
    for name in ("slurmctld", "slurmd", "slurmstepd", "salloc", "sbatch", "scancel", "scontrol",
                 "sinfo", "squeue", "srun"):  # fmt: skip
        source = next(path for path in root.glob(f"usr/*bin/{name}*") if not path.is_symlink())
        program = shutil.copy(source, FOLDER / "draft" / name)
        # The old kind of search path also holds for the plugins that the program loads.
        for change in (
            ["--set-interpreter", loader],
            ["--force-rpath", "--set-rpath", f"{plugins()}:{libraries}"],
        ):
            subprocess.run(["patchelf", *change, program], check=True)
    (FOLDER / "draft").rename(PROGRAMS)
