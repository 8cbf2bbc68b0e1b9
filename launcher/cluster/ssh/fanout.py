"""A job with a hostfile: which hosts, and what each of them is given."""

import os
import shlex
import shutil
from dataclasses import replace

from ...config.plan import Job, Plan
from ...console import say
from ...errors import Refusal
from ..local import allocate, forced, given, parse_endpoint
from .crew import Crew
from .hostfile import Host, read_hostfile
from .link import ssh_command, travelling


def run(job: Job, *, dry_run: bool) -> int:
    hosts = choose_hosts(job)
    jobs = _jobs_by_host(job, hosts)
    if endpoint := forced(job, "rdzv_endpoint"):
        parse_endpoint(endpoint)
    if dry_run:
        for rank, (host, own) in enumerate(zip(hosts, jobs, strict=True)):
            ranks = own.plan.config.launch.nproc_per_node
            print(f"node {rank} (ranks: {ranks}): {shlex.join(ssh_command(host.name))}")
        names = sorted({*travelling(os.environ), *job.plan.config.launch.env})
        print(f"sent on stdin, with the job: {' '.join(names)}")
        return 0
    if not shutil.which("ssh"):
        raise Refusal("A hostfile needs ssh, which is not on PATH. Install openssh-client.")

    return Crew(job.plan.config.launch, [host.name for host in hosts], jobs).run(endpoint)


def choose_hosts(job: Job) -> list[Host]:
    path = job.plan.config.launch.hostfile
    assert path
    if forced(job, "node_rank") is not None:
        raise Refusal("--hostfile starts all nodes, and --node-rank only this one. Remove one.")
    hosts, nnodes = read_hostfile(path), given(job, "nnodes")
    if not nnodes or nnodes.value == len(hosts):
        return hosts
    if nnodes.value > len(hosts):
        raise Refusal(
            f"launch.nnodes is {nnodes}, but {path} lists {len(hosts)} host(s). "
            f"Add hosts, or use --nnodes {len(hosts)}."
        )
    if forced(job, "hostfile") and not nnodes.forced:
        say(f"launch.nnodes: {len(hosts)} (--hostfile) overrides {nnodes}")
        return hosts
    say(f"using the first {nnodes.value} of the {len(hosts)} hosts in {path} ({nnodes.source})")
    return hosts[: nnodes.value]


def _jobs_by_host(job: Job, hosts: list[Host]) -> list[Job]:
    """Each host's job, as if it were alone: its place among the others follows later."""
    layout = [("launch", name) for name in ("hostfile", "nnodes", "node_rank", "rdzv_endpoint")]
    if (endpoint := given(job, "rdzv_endpoint")) and not endpoint.forced:
        say(f"launch.rdzv_endpoint: the hostfile's first host overrides {endpoint}")
    settings = {key: value for key, value in job.plan.settings.items() if key not in layout}
    alone = replace(job, plan=Plan(settings))
    by_slots = {
        slots: allocate(alone, "the hostfile", nproc_per_node=slots)
        for slots in dict.fromkeys(host.slots for host in hosts)
    }
    return [by_slots[host.slots] for host in hosts]
