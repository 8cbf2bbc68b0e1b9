"""The last step of every launch: work out this node's Placement, and run its ranks."""

import functools
import os
import signal
import socket
from collections.abc import Callable, Mapping
from dataclasses import replace

from ..config.endpoint import parse_endpoint
from ..config.plan import Job, Placement
from ..console import release, say
from ..errors import MylaunchError, Refusal
from ..supervision import cores, front
from ..supervision.network import is_loopback
from .devices import CPU_RANKS, gpu_count, refuse_unusable_gpus, require_compiler
from .layout import Layout
from .ssh import filters
from .ssh.hostfile import Host


def run_here(job: Job, layout: Layout, *, dry_run: bool = False) -> int:
    layout = with_devices_chosen(job, layout)
    placement = place(job, layout)
    if layout.devices is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = layout.devices
    if threads := _threads_on_shared_machine(placement, os.environ):
        os.environ.setdefault("OMP_NUM_THREADS", str(threads))
    return front.run_node(job, placement, dry_run=dry_run)


def with_devices_chosen(job: Job, layout: Layout) -> Layout:
    """`--include` and `--exclude` without a hostfile: each node is `localhost` to itself."""
    launch = job.plan.config.launch
    if launch.hostfile or not (launch.include or launch.exclude):
        return layout
    # As for the `deepspeed` command, the numbers are the node's own, whatever was visible before.
    environ = {k: v for k, v in rank_environment(job).items() if k != "CUDA_VISIBLE_DEVICES"}
    [host] = filters.apply(job, [Host("localhost", gpu_count(environ) or None)])
    layout = layout.granted(
        "--include" if launch.include else "--exclude", nproc_per_node=host.slots
    )
    return replace(layout, devices=host.devices)


def rank_environment(job: Job) -> dict[str, str]:
    return {**os.environ, **job.plan.config.launch.env}


def place(job: Job, layout: Layout) -> Placement:
    """Where this node stands, once it is known that it can run its ranks."""
    environ, layout = rank_environment(job), layout.with_total_shared()
    if layout.devices is not None:
        environ["CUDA_VISIBLE_DEVICES"] = layout.devices
    gpus = gpu_count(environ)
    if not gpus:
        refuse_unusable_gpus(environ)
    nproc, nnodes, rank, endpoint = (
        layout.given(name) for name in ("nproc_per_node", "nnodes", "node_rank", "rdzv_endpoint")
    )
    if nproc and 0 < gpus < nproc.value:
        raise Refusal(
            f"launch.nproc_per_node is {nproc}, but this node has {gpus} visible GPU(s). "
            f"Use --nproc-per-node {gpus}, or leave it unset."
        )
    ranks = nproc.value if nproc else gpus or CPU_RANKS
    nodes = nnodes.value if nnodes else 1
    if rank and rank.value >= nodes:
        raise Refusal(
            f"launch.node_rank is {rank}, but the job has {nodes} node(s), counted from 0. "
            "Give every node the same --nnodes and a --node-rank below it."
        )
    is_numbered = rank and (rank.value or layout.hosts)
    if nodes == 1:
        placement = Placement(ranks)
    elif endpoint and job.plan.config.launch.rdzv_backend == "c10d" and not is_numbered:
        placement = Placement(ranks, nodes, 0, parse_endpoint(endpoint.value), is_unnumbered=True)
    elif rank and endpoint:
        placement = Placement(
            ranks, nodes, rank.value, parse_endpoint(endpoint.value), layout.hosts
        )
    else:
        wanted = {"--node-rank R": rank, "--rdzv-endpoint HOST:PORT": endpoint}
        raise Refusal(
            f"launch.nnodes is {nnodes}, but nothing says where the other nodes are. Add "
            f"{' and '.join(flag for flag, value in wanted.items() if not value)} on each node, "
            "give a --hostfile, or use Slurm (mylaunch submit). For this node alone: --nnodes 1."
        )
    require_compiler(job.plan.config, gpus, environ)
    sources = [setting.source for setting in (nnodes, nproc) if setting]
    sources += [] if nproc else ["the visible GPUs" if gpus else "the default for CPUs"]
    return replace(placement, gpus=gpus, source=" and ".join(dict.fromkeys(sources)))


def _threads_on_shared_machine(placement: Placement, environ: Mapping[str, str]) -> int | None:
    """A rank's threads where not all visible cores are this node's."""
    share = usable = cores.usable()
    if (allocated := environ.get("SLURM_CPUS_ON_NODE", "")).isdecimal():
        share = min(usable, int(allocated) // placement.launchers_on_host)
    elif placement.endpoint and is_loopback(placement.endpoint[0]):
        share //= placement.nnodes
    return max(1, share // placement.nproc_per_node) if share < usable else None


def entry_point(main: Callable[[], int]) -> Callable[[], int]:
    """For a launcher that we start on another node: it reports errors as the command does."""

    @functools.wraps(main)
    def reporting() -> int:
        try:
            return main()
        except MylaunchError as error:
            release()
            say(f"on {socket.gethostname()}: {error}")
            return error.exit_status
        except KeyboardInterrupt:
            return 128 + signal.SIGINT

    return reporting


def exit_status(returncode: int) -> int:
    return 128 - returncode if returncode < 0 else returncode
