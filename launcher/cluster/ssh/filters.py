"""`--include` and `--exclude`, as the `deepspeed` command reads them: `host@host:0,1`."""

import re
from dataclasses import replace

from ...config.plan import Job
from ...errors import Refusal
from .hostfile import Host


def apply(job: Job, hosts: list[Host]) -> list[Host]:
    launch = job.plan.config.launch
    if launch.include and launch.exclude:
        raise Refusal("--include and --exclude are both given. Use one.")
    if not (launch.include or launch.exclude):
        return hosts
    key = "include" if launch.include else "exclude"
    what = f"launch.{key} is {job.plan.settings['launch', key]}"
    named, chosen = _parse(launch.include or launch.exclude or "", what), []
    if unknown := named.keys() - {host.name for host in hosts}:
        known = ", ".join(host.name for host in hosts)
        raise Refusal(f"{what}, but the job has no host {min(unknown)}. Its hosts: {known}.")
    for host in hosts:
        slots = named.get(host.name)
        if not slots:  # the whole host, or none of it
            chosen += [host] if (slots is None) == (key == "exclude") else []
            continue
        if host.slots is None and key == "exclude":
            raise Refusal(
                f"{what}, but nothing says how many slots {host.name} has. Use --include."
            )
        if host.slots and max(slots) >= host.slots:
            raise Refusal(f"{what}, but {host.name} has {host.slots} slots, counted from 0.")
        if key == "exclude":
            slots = [slot for slot in range(host.slots or 0) if slot not in slots]
        devices = ",".join(map(str, slots))
        chosen += [replace(host, slots=len(slots), devices=devices)] if slots else []
    if not chosen:
        raise Refusal(f"{what}, which leaves no rank. Exclude fewer.")
    return chosen


def _parse(text: str, what: str) -> dict[str, list[int]]:
    named: dict[str, list[int]] = {}
    for part in text.replace(" ", "").split("@"):
        if not (match := re.fullmatch(r"([^:]+)(?::([0-9]{1,6}(?:,[0-9]{1,6})*))?", part)):
            raise Refusal(f"{what}. Write it as in `node0@node1:0,2`.")
        slots = [*named.get(match[1], []), *map(int, re.findall(r"\d+", match[2] or ""))]
        named[match[1]] = list(dict.fromkeys(slots))
    return named
