"""A job with a hostfile: which hosts, and what each of them is given."""

import os
import shlex
import shutil
from dataclasses import replace

from ...config.endpoint import DEFAULT_PORT, format_endpoint, parse_endpoint
from ...config.plan import Job
from ...console import say
from ...errors import Refusal
from ..layout import Layout
from . import environment, filters
from .connection import ssh_command, travelling
from .hostfile import Host, read_hostfile
from .nodes import RemoteNodes


def run(job: Job, *, dry_run: bool) -> int:
    layout = Layout.of(job)
    if layout.forced("node_rank") is not None:
        raise Refusal(
            "--hostfile starts all nodes, and --node-rank only this one. Remove one, or add "
            "--no_ssh."
        )
    hosts, port = choose_hosts(job), job.plan.config.launch.ssh_port
    layouts = _layouts_by_host(layout, hosts)
    if endpoint := layout.forced("rdzv_endpoint"):
        parse_endpoint(endpoint)
    if dry_run:
        for rank, (host, own) in enumerate(zip(hosts, layouts, strict=True)):
            ranks = slots.value if (slots := own.given("nproc_per_node")) else "auto"
            print(f"node {rank} (ranks: {ranks}): {shlex.join(ssh_command(host.name, port))}")
        names = sorted(
            {*travelling(os.environ), *environment.for_ranks(), *job.plan.config.launch.env}
        )
        print(f"sent on stdin, with the job: {' '.join(names)}")
        return 0
    if not shutil.which("ssh"):
        raise Refusal("A hostfile needs ssh, which is not on PATH. Install openssh-client.")

    return RemoteNodes(job, [host.name for host in hosts], layouts).run(endpoint)


def own_layout(job: Job) -> Layout:
    """`--no_ssh`: the hostfile gives the counts, and each host is started by hand."""
    layout, hosts = Layout.of(job), choose_hosts(job)
    rank = layout.given("node_rank")
    if not rank or rank.value >= len(hosts):
        raise Refusal(f"--no_ssh needs this host's --node_rank, from 0 to {len(hosts) - 1}.")
    os.environ.update(environment.for_ranks())
    first = None if layout.given("rdzv_endpoint") else format_endpoint(hosts[0].name, DEFAULT_PORT)
    own = hosts[rank.value]
    layout = layout.granted("the hostfile", nnodes=len(hosts), nproc_per_node=own.slots)
    return replace(layout.granted("the hostfile", rdzv_endpoint=first), devices=own.devices)


def choose_hosts(job: Job) -> list[Host]:
    layout = Layout.of(job)
    path = layout.settings["hostfile"].value
    hosts, nnodes = filters.apply(job, read_hostfile(path)), layout.given("nnodes")
    if (
        nnodes
        and layout.given("num_processes")
        and nnodes.source == layout.settings["num_processes"].source
    ):
        nnodes = None  # only a guess of that flag's
    if not nnodes or nnodes.value == len(hosts):
        return hosts
    if nnodes.value > len(hosts):
        raise Refusal(
            f"launch.nnodes is {nnodes}, but {path} lists {len(hosts)} host(s). "
            f"Add hosts, or use --nnodes {len(hosts)}."
        )
    if layout.forced("hostfile") and not nnodes.forced:
        say(f"launch.nnodes: {len(hosts)} (--hostfile) overrides {nnodes}")
        return hosts
    say(f"using the first {nnodes.value} of the {len(hosts)} hosts in {path} ({nnodes.source})")
    return hosts[: nnodes.value]


def _layouts_by_host(layout: Layout, hosts: list[Host]) -> list[Layout]:
    """Each host's layout, as if it were alone: its place among the others follows later."""
    if (endpoint := layout.given("rdzv_endpoint")) and not endpoint.forced:
        say(f"launch.rdzv_endpoint: the hostfile's first host overrides {endpoint}")
    layout = layout.granted("the hostfile", quiet=True, nnodes=len(hosts)).with_total_shared()
    alone = Layout({name: s for name, s in layout.settings.items() if name == "nproc_per_node"})
    by_slots = {
        slots: alone.granted("the hostfile", nproc_per_node=slots)
        for slots in dict.fromkeys(host.slots for host in hosts)
    }
    return [replace(by_slots[host.slots], devices=host.devices) for host in hosts]
