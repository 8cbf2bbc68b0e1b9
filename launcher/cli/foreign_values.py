"""A foreign flag's value as its own tool reads it, and what those tools do unasked."""

import os
from collections.abc import Iterator
from pathlib import Path

from ..console import say
from ..errors import Refusal

# The flag as it was typed, a key, and its value.
Flag = tuple[str, str, str]
DEFAULT_HOSTFILE = "/job/hostfile"
_OF_ACCELERATE = ("--num-processes", "--num-machines", "--machine-rank", "--main-process-port")
_OF_ACCELERATE += ("--mixed-precision", "--gpu-ids", "--main-process-ip")  # type: ignore[assignment]


def translate(flag: str, key: str, value: str) -> Iterator[Flag]:
    name = flag.lstrip("-").replace("_", "-")
    if key in ("launch.nproc_per_node", "launch.nnodes") and value in ("gpu", "-1"):
        value = "auto"
    elif key == "launch.nproc_per_node" and value == "cpu":
        value = str(len(os.sched_getaffinity(0)))
    elif key == "launch.nnodes" and ":" in value:
        value, _, most = value.partition(":")
        if value != most:
            raise Refusal(f"{flag} {value}:{most}: a job has a fixed size. Use --nnodes N.")
    elif name == "rdzv-conf":
        yield from _rendezvous_options(flag, value)
        return
    elif name == "enable-each-rank-log":
        yield flag, "launch.redirects", "3"
    elif name == "cpu":
        yield flag, "launch.env.CUDA_VISIBLE_DEVICES", ""
    elif name == "zero3-init-flag" and value.lower() not in ("true", "false"):
        raise Refusal(f"{flag} {value}: expected true or false.")
    if (name, value) != ("gpu-ids", "all"):
        yield flag, key, value


def _rendezvous_options(flag: str, text: str) -> Iterator[Flag]:
    keys = {
        "timeout": "join_timeout",
        "join_timeout": "join_timeout",
        "rdzv_backend": "rdzv_backend",
    }
    for option in filter(None, map(str.strip, text.split(","))):
        name, _, value = map(str.strip, option.partition("="))
        if name in keys:
            yield flag, f"launch.{keys[name]}", value
        else:
            say(f"not needed with mylaunch, and not used: {flag} {name}")


def accelerates_default(typed: list[str]) -> str | None:
    """The file of `accelerate config`, for a line that was one of `accelerate launch`."""
    cache = Path(os.getenv("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    file = Path(os.getenv("HF_HOME", cache), "accelerate/default_config.yaml").expanduser()
    if not file.is_file() or b"DEEPSPEED" not in file.read_bytes():
        return None
    if any(flag.replace("_", "-") in _OF_ACCELERATE for flag in typed):
        say(f"using accelerate's default config, {file}")
        return str(file)
    say(f"warning: `accelerate launch` would use {file}. To do so here, pass it as --config.")
    return None


def default_hostfile(flags: list[Flag]) -> list[Flag]:
    """The `deepspeed` command reads it, unless it is told where the nodes are."""
    typed = {flag.replace("_", "-") for flag, _, _ in flags}
    placed = any(key == "launch.hostfile" for _, key, _ in flags) or any(
        name in os.environ for name in ("SLURM_JOB_ID", "OMPI_COMM_WORLD_SIZE", "LOCAL_RANK")
    )
    foreign = typed & {"--nproc-per-node", "--nnodes", "--standalone", *_OF_ACCELERATE}
    if placed or foreign or not os.path.isfile(DEFAULT_HOSTFILE):
        return []
    return [("the default of deepspeed", "launch.hostfile", DEFAULT_HOSTFILE)]
