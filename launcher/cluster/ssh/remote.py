"""The launcher that ssh starts on each host: take the job, say if it can run, then run it."""

import ipaddress
import os
import socket
from dataclasses import replace

from ...codec import from_data
from ...config.plan import Job
from ...console import hold, say
from ...errors import Refusal
from ...supervision.control import Receiver, as_line
from ...supervision.network import free_port
from ..layout import Layout
from ..node import entry_point, place, run_here
from .connection import MEANT, READY, SSH_STATUS


@entry_point
def main() -> int:
    control = Receiver()
    order = control.receive()
    job, layout = Job.from_json(order["job"]), from_data(Layout, order["layout"])
    os.environ.update(order["environment"])
    answer = {
        "problems": _problems(job, layout, order["directory"]),
        "port": free_port(),
        **_addresses(),
    }
    for stream in (1, 2):
        os.write(stream, READY + as_line(answer))
    start = control.receive()
    hold()
    for note in start["notes"]:
        say(note)
    layout = layout.granted("the hostfile", **start["launch"])
    status = run_here(job, replace(layout, hosts=tuple(start["hosts"])))
    if status == SSH_STATUS:
        os.write(2, MEANT)
    return status


def _problems(job: Job, layout: Layout, directory: str) -> list[str]:
    same_paths = "Every host needs the same paths."
    try:
        os.chdir(directory)
        if not job.is_module and not os.path.exists(job.script):
            return [f"There is no {job.script} in {directory}. {same_paths}"]
        place(job, layout)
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
