"""A job inside an allocation: as a task of `srun mylaunch`, or by starting such a step."""

import contextlib
import math
import os
import shlex
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import replace

import psutil

from ... import boot
from ...config.endpoint import format_endpoint
from ...config.plan import Job
from ...console import say
from ...errors import Refusal
from ...supervision.control import SILENCE_SECONDS, Receiver, Sender
from ...supervision.signals import on_signals
from ..devices import gpu_count
from ..layout import Layout
from ..node import entry_point, exit_status, rank_environment, run_here
from . import port
from .allocation import Allocation, current


def run(job: Job, slurm: Allocation, *, dry_run: bool = False) -> int:
    layout = Layout.of(job)
    nnodes, by_hand = layout.forced("nnodes"), layout.forced("node_rank") is not None
    if nnodes and nnodes > len(slurm.hosts) and not by_hand:
        raise Refusal(
            f"launch.nnodes is {layout.given('nnodes')}, but Slurm gave job {slurm.job_id} "
            f"{len(slurm.hosts)} node(s). Ask Slurm for --nodes={nnodes}, or drop the flag."
        )
    if slurm.step_id is None and not by_hand and not _is_on_only_node(layout, slurm):
        return run_step(job, slurm, dry_run=dry_run)
    if slurm.step_id and nnodes not in (None, 1, len(slurm.hosts)) and not by_hand:
        raise Refusal(
            f"launch.nnodes is {layout.given('nnodes')}, but srun started {len(slurm.hosts)} "
            f"nodes. Use srun --nodes={nnodes}, or drop the flag."
        )
    return _run_task(job, slurm, dry_run=dry_run)


def _is_on_only_node(layout: Layout, slurm: Allocation) -> bool:
    # The shell of salloc may be on a login node, where slurmd has set no name.
    return (layout.forced("nnodes") or len(slurm.hosts)) == 1 and "SLURMD_NODENAME" in os.environ


def _run_task(job: Job, slurm: Allocation, *, dry_run: bool) -> int:
    gpus = gpu_count(rank_environment(job))
    if slurm.step_id and 0 < gpus < slurm.tasks[slurm.node] and _gpus_are_bound(os.environ):
        slurm = _one_node_a_task(slurm)
    if slurm.local_task:
        return wait_for_first_task()
    if (count := slurm.tasks[slurm.node]) > 1:
        take_cores_of_all_tasks(os.environ)
    ranks = min(count, gpus or count) if max(slurm.tasks) > 1 else None
    if not ranks and gpus and "SLURM_GPUS_ON_NODE" in os.environ:
        ranks = gpus

    layout, source, quiet = Layout.of(job), f"Slurm job {slurm.job_id}", slurm.node > 0
    if (hostfile := layout.given("hostfile")) and not quiet:
        say(f"launch.hostfile: {source} overrides {hostfile}")
    layout = layout.granted(source, quiet=quiet, nnodes=len(slurm.hosts), nproc_per_node=ranks)
    layout = layout.granted(source, quiet=quiet, node_rank=slurm.node if layout.nnodes != 1 else 0)
    if layout.nnodes == len(slurm.hosts) and slurm.step_id is not None:
        layout = replace(layout, hosts=slurm.hosts)
        if layout.nnodes != 1 and not layout.forced("rdzv_endpoint"):
            endpoint = _endpoint(slurm, job.plan.config.launch.join_timeout, dry_run=dry_run)
            layout = layout.granted(source, quiet=quiet, rdzv_endpoint=endpoint)
    return run_here(job, layout, dry_run=dry_run)


def _gpus_are_bound(environ: Mapping[str, str]) -> bool:
    binding = ("SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND", "SLURM_TRES_BIND", "SLURM_NTASKS_PER_GPU")
    return any(environ.get(name, "none") != "none" for name in binding)


def _one_node_a_task(slurm: Allocation) -> Allocation:
    """A task that sees only its own GPU cannot start the other tasks' ranks."""
    hosts = tuple(
        h for h, count in zip(slurm.hosts, slurm.tasks, strict=True) for _ in range(count)
    )
    node = sum(slurm.tasks[: slurm.node]) + slurm.local_task
    return replace(slurm, hosts=hosts, tasks=(1,) * len(hosts), node=node, local_task=0)


def _endpoint(slurm: Allocation, timeout: float, *, dry_run: bool) -> str:
    head = port.address_of(slurm.hosts[0])
    step = f"{slurm.job_id}.{slurm.step_id}.{os.environ.get('SLURM_RESTART_COUNT', 0)}"
    if dry_run:
        return format_endpoint(head, port.candidates(step)[0])
    if slurm.node == 0:
        return format_endpoint(head, port.announce(step, head))
    return format_endpoint(head, port.discover(step, head, timeout))


def srun_command(job: Job, slurm: Allocation, environ: Mapping[str, str]) -> list[str]:
    nodes = Layout.of(job).forced("nnodes") or len(slurm.hosts)
    each = slurm.tasks[0]
    if "SLURM_GPUS_PER_TASK" in environ and "SLURM_NTASKS" in environ:
        each = max(each, int(environ["SLURM_NTASKS"]) // len(slurm.hosts))
    options = [f"--nodes={nodes}", f"--ntasks={nodes * each}", f"--ntasks-per-node={each}"]
    # Slurm 22.05 does not pass this on from sbatch to srun.
    if cores := environ.get("SLURM_CPUS_PER_TASK"):
        options.append(f"--cpus-per-task={cores}")
    if "SLURM_PTY_PORT" in environ:
        options.append("--overlap")
    # Don't let srun kill the other tasks when one fails: they need time to save a checkpoint and
    # report the cause.
    patience = math.ceil(job.plan.config.launch.grace) + 2 * SILENCE_SECONDS
    options += ["--kill-on-bad-exit=0", f"--wait={patience}", "--export=ALL", "--input=all"]
    return ["srun", "--quiet", *options, *boot.command("cluster.slurm.step")]


def run_step(
    job: Job, slurm: Allocation, *, dry_run: bool = False, received: list[int] | None = None
) -> int:
    """Run the job under srun. The signals that we pass on to it are noted in `received`."""
    command = srun_command(job, slurm, os.environ)
    if dry_run:
        print(shlex.join(command))
        return 0
    if not shutil.which("srun"):
        raise Refusal(
            f"Slurm job {slurm.job_id} has {len(slurm.hosts)} node(s), but srun is not on PATH. "
            "Start mylaunch under srun, or use --nnodes 1."
        )
    environ = {k: v for k, v in os.environ.items() if not k.startswith("SLURM_PTY_")}
    # In a session of its own: Ctrl-C is for the ranks, and srun would answer it with a report.
    srun = subprocess.Popen(command, stdin=subprocess.PIPE, env=environ, start_new_session=True)
    assert srun.stdin
    control = Sender(srun.stdin)
    control.send(job=job.to_json())

    def forward(number: int) -> None:
        control.send(signal=number)
        if received is not None:
            received.append(number)

    with on_signals(forward):
        return exit_status(srun.wait())


@entry_point
def main() -> int:
    """A task of the step that `run_step` starts."""
    # No time-out on the heartbeat: srun stalls whenever the file system of its log does.
    job = Job.from_json(Receiver(patience=math.inf).receive()["job"])
    slurm = current(os.environ)
    assert slurm
    return _run_task(job, slurm, dry_run=False)


_STEP_VARIABLES = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_NODEID")


def wait_for_first_task() -> int:
    """A node's first task starts all its ranks. The others stay as long as it does, since a site
    may end a step soon after any of its tasks has ended.
    """
    wanted = {name: os.environ.get(name) for name in _STEP_VARIABLES} | {"SLURM_LOCALID": "0"}
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            environ = process.environ()
            if all(environ.get(name) == value for name, value in wanted.items()):
                found.append((process.create_time(), process.pid, process))
    if found:
        with on_signals(lambda _: None), contextlib.suppress(psutil.Error):
            min(found)[-1].wait()
    return 0


def take_cores_of_all_tasks(environ: Mapping[str, str]) -> None:
    """Slurm binds each task to its own cores, and the ranks would inherit the first task's."""
    if environ.get("SLURM_CPU_BIND_TYPE") != "mask_cpu:":
        return
    with contextlib.suppress(OSError, ValueError):
        masks = [int(mask, 16) for mask in environ.get("SLURM_CPU_BIND_LIST", "").split(",")]
        cores = {n for mask in masks for n in range(mask.bit_length()) if mask >> n & 1}
        os.sched_setaffinity(0, cores | os.sched_getaffinity(0))
