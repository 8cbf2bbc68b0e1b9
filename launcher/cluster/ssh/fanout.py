"""Start a launcher on every host of a hostfile. No rank starts until all hosts have answered."""

import os
import shlex
import shutil
import time
from dataclasses import replace

from ...config.plan import Job, Plan
from ...console import say
from ...errors import MylaunchError, Refusal
from ..entry import exit_status
from ..local import allocate, forced, format_endpoint, given, parse_endpoint
from ..tether import LAST_WORDS_SECONDS, SILENCE_SECONDS, on_stop_signals
from .hostfile import Host, read_hostfile
from .link import Link, ssh_command, travelling

POLL_SECONDS = 0.1
PROGRESS_SECONDS = 10
SSH_FAILED = 255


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

    links: list[Link] = []
    received: list[int] = []

    def forward(number: int) -> None:
        received.append(number)
        for link in links:
            link.tether.send(signal=number)

    with on_stop_signals(forward):
        try:
            for host, own in zip(hosts, jobs, strict=True):
                links.append(Link(host.name))
                order = {"directory": os.getcwd(), "environment": travelling(os.environ)}
                links[-1].tether.send(job=own.to_json(), **order)
            _await_answers(links, job.plan.config.launch.join_timeout, received)
            if received:
                return 128 + received[0]
            _start(links, endpoint or _endpoint(links))
            return _await_end(links, job.plan.config.launch.grace)
        finally:
            for link in links:
                link.tether.close()
            deadline = time.monotonic() + LAST_WORDS_SECONDS + 1
            for link in links:
                link.finish(max(0, deadline - time.monotonic()) if link.answer else 0)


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


def _await_answers(links: list[Link], timeout: float, received: list[int]) -> None:
    began = reported = time.monotonic()
    while waiting := [link for link in links if not link.answer and link.poll() is None]:
        now, names = time.monotonic(), ", ".join(link.host for link in waiting)
        if received or now - began > timeout:
            break
        if now - reported > PROGRESS_SECONDS:
            reported = now
            say(f"waiting for {names} to answer over ssh ({now - began:.0f} of {timeout:g} s)")
        time.sleep(POLL_SECONDS)
    if received:
        return
    if silent := [_why_silent(link, timeout) for link in links if not link.answer]:
        raise Refusal(*silent, "No rank was started.")
    if problems := [
        f"{link.host}: {problem}"
        for link in links
        for problem in (link.answer or {}).get("problems", ())
    ]:
        raise Refusal(*problems)


def _why_silent(link: Link, timeout: float) -> str:
    status = link.poll()
    if status is None:
        return f"{link.host} did not answer over ssh within {timeout:g} s (launch.join_timeout)."
    link.finish(0)
    said = " ".join(line.decode(errors="replace").strip() for line in link.early_output)
    if status == SSH_FAILED:
        return (
            f"Cannot reach {link.host}: {said}\n  `ssh {link.host}` has to work without a prompt."
        )
    return (
        f"Cannot start mylaunch on {link.host} (status {status}): {said}\n"
        "  Every host needs this Python and mylaunch at the same paths."
    )


def _endpoint(links: list[Link]) -> str:
    answers = [link.answer for link in links if link.answer]
    head = answers[0]
    # With `localhost` first in the file, the other hosts need a name that means something to them.
    only_local = head["loopback"] and not all(answer["loopback"] for answer in answers)
    return format_endpoint(head["name" if only_local else "address"], head["port"])


def _start(links: list[Link], endpoint: str) -> None:
    hosts = [link.host for link in links]
    for rank, link in enumerate(links):
        launch = {"nnodes": len(links), "node_rank": rank, "rdzv_endpoint": endpoint}
        link.tether.send(launch=launch, hosts=hosts)


def _await_end(links: list[Link], grace: float) -> int:
    """The nodes end one another. Only one that outlasts node 0 for too long is cut off here."""
    statuses: dict[int, int] = {}
    deadline = float("inf")
    while len(statuses) < len(links) and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
        for rank, link in enumerate(links):
            if rank in statuses or (status := link.poll()) is None:
                continue
            statuses[rank] = exit_status(status)
            if status == SSH_FAILED:
                say(f"the ssh session to {link.host} (node {rank}) ended with status {status}")
            if rank == 0 and status:
                deadline = time.monotonic() + grace + SILENCE_SECONDS
    status = statuses[0] or max(statuses.values())
    lost = [links[rank].host for rank, value in statuses.items() if value == SSH_FAILED]
    if status == SSH_FAILED and len(lost) < len(links):
        raise MylaunchError(f"The job ended because {', '.join(lost)} was lost.")
    return status
