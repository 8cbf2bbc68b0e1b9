"""The launcher that ssh starts on each host: take the job, say if it can run, then run it."""

import ipaddress
import json
import os
import socket

from ...config.plan import Job
from ...errors import Refusal
from ..entry import entry_point
from ..local import allocate, free_port, place, run_here
from ..tether import Receiver
from .link import MEANT, READY, SSH_STATUS


@entry_point
def main() -> int:
    tether = Receiver()
    order = tether.receive()
    job = Job.from_json(order["job"])
    os.environ.update(order["environment"])
    answer = {"problems": _problems(job, order["directory"]), "port": free_port(), **_addresses()}
    for stream in (1, 2):
        os.write(stream, READY + json.dumps(answer).encode() + b"\n")
    start = tether.receive()
    status = run_here(allocate(job, "the hostfile", **start["launch"]), tuple(start["hosts"]))
    if status == SSH_STATUS:
        os.write(2, MEANT)
    return status


def _problems(job: Job, directory: str) -> list[str]:
    same_paths = "Every host needs the same paths."
    try:
        os.chdir(directory)
        if not job.is_module and not os.path.exists(job.script):
            return [f"There is no {job.script} in {directory}. {same_paths}"]
        place(job)
    except OSError as error:
        return [f"Cannot enter {directory}: {error.strerror}. {same_paths}"]
    except Refusal as refusal:
        return list(refusal.problems)
    return []


def _addresses() -> dict[str, str | bool]:
    """The address that ssh came in on: a hostfile's name may be an alias that only ssh knows."""
    fields = os.environ.get("SSH_CONNECTION", "").split()
    name = socket.gethostname()
    if len(fields) != 4:
        return {"name": name, "address": name, "loopback": False}
    loopback = ipaddress.ip_address(fields[2]).is_loopback
    return {"name": name, "address": fields[2], "loopback": loopback}
