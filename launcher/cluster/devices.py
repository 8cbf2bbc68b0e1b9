"""What this node has for its ranks, found out without importing torch: GPUs and a compiler."""

import glob
import os
import shlex
import shutil
import socket
import subprocess
import sys
from collections.abc import Mapping
from importlib import metadata
from itertools import takewhile

from ..config.schema import Config
from ..errors import Refusal

CPU_RANKS = 2

# The driver knows the rules for CUDA_VISIBLE_DEVICES, UUIDs, MIG and cgroups. It is asked in a
# process of its own, so that this one stays free of CUDA state.
_ASK_CUDA = """
import ctypes
cuda, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
print(0 if cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)) else count.value)
"""


def gpu_count(environ: Mapping[str, str]) -> int:
    if environ.get("DS_ACCELERATOR") == "cpu":
        return 0
    if os.path.exists("/dev/kfd") and not _has_nvidia_driver():
        return 0 if _torch_is_cpu_only() else _rocm_count(environ)
    if _has_nvidia_driver() or environ.get("CUDA_VISIBLE_DEVICES"):
        return 0 if _torch_is_cpu_only() else _cuda_count(environ)
    return 0


def granted_gpus(environ: Mapping[str, str]) -> int | None:
    """What Slurm has given this job or step on this node, to all its tasks."""
    if (count := environ.get("SLURM_GPUS_ON_NODE", "")).isdecimal():
        return int(count)
    return None


def refuse_unusable_gpus(environ: Mapping[str, str]) -> None:
    """For a job that finds no GPU. On CPUs it would run for weeks, and hold the GPUs meanwhile."""
    named = environ.get("CUDA_VISIBLE_DEVICES", "")
    if environ.get("DS_ACCELERATOR"):
        return
    if granted := granted_gpus(environ):
        what = f"Slurm has granted {granted} GPU(s)"
    elif named not in ("", "-1") and _has_nvidia_driver():
        what = f"CUDA_VISIBLE_DEVICES is {named}"
    else:
        return
    why = "torch is a build for CPUs" if _torch_is_cpu_only() else "the driver offers 0"
    raise Refusal(
        f"{what} on {socket.gethostname()}, but {why}. Check torch's build, nvidia-smi, and that a "
        "container has the GPUs. To train on the CPUs, set DS_ACCELERATOR=cpu."
    )


def _has_nvidia_driver() -> bool:
    return os.path.exists("/dev/nvidiactl") or os.path.exists("/dev/dxg")


def _torch_is_cpu_only() -> bool:
    found = next(iter(metadata.distributions(name="torch")), None)
    return found is not None and found.version.endswith("+cpu")


def _cuda_count(environ: Mapping[str, str]) -> int:
    try:
        command = [sys.executable, "-I", "-S", "-c", _ASK_CUDA]
        answer = subprocess.run(command, env=environ, capture_output=True, timeout=120)
        return int(answer.stdout)
    except (subprocess.TimeoutExpired, ValueError):
        return 0


def _rocm_count(environ: Mapping[str, str]) -> int:
    for name in ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"):
        if name in environ:
            devices = environ[name].split(",")
            return len(list(takewhile(lambda device: device.strip() not in ("", "-1"), devices)))
    return len(glob.glob("/sys/bus/pci/drivers/amdgpu/*/drm/renderD*"))


def require_compiler(config: Config, gpus: int, environ: Mapping[str, str]) -> None:
    """A missing compiler would otherwise show minutes later, as a traceback on every rank."""
    if config.dynamo.backend == "inductor" and not config.dynamo.disable:
        user, default = "Inductor", "g++"
    elif config.deepspeed and not gpus:
        user, default = "DeepSpeed on CPU", "c++"
    else:
        return
    compiler = environ.get("CXX") or default
    path = environ.get("PATH")
    if shutil.which(compiler, path=path) or shutil.which(_program(compiler), path=path):
        return
    missing = f"CXX={compiler} is not a program" if environ.get("CXX") else f"there is no {default}"
    raise Refusal(
        f"{user} needs a C++ compiler, and {missing} on {socket.gethostname()}. "
        "Install one (apt install g++) or point CXX to it."
    )


def _program(command: str) -> str:
    """The first word of a command such as "ccache g++"."""
    try:
        return shlex.split(command)[0]
    except (ValueError, IndexError):
        return command
