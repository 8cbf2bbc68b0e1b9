"""The gloo group in which one rank alone fetches or writes weights.

It is connected when the job starts, so a dead link is told of then, and not at the last save.
"""

import contextlib
import ipaddress
import os
import socket
from datetime import timedelta
from typing import Any

from torch.distributed import PrefixStore, ProcessGroupGloo

from ..errors import MylaunchError
from ..runtime import ranks

CONNECT_SECONDS = 60
VARIABLE = "GLOO_SOCKET_IFNAME"


def connect(store: Any, rank: int, size: int) -> Any:
    """A group keeps the time-out that it connected with, so a trial goes before the lasting one."""
    groups = []
    try:
        for name, timeout in ("trial", timedelta(seconds=CONNECT_SECONDS)), ("link", ranks.NEVER):
            options = ProcessGroupGloo._Options()
            options._timeout, options._threads, options._devices = timeout, 1, _devices()
            groups.append(ProcessGroupGloo(PrefixStore(name, store), rank, size, options))
            groups[-1].barrier().wait()
    except RuntimeError as error:
        raise dead(str(error).strip().partition("\n")[0]) from None
    return groups[-1]


def _devices() -> list[Any]:
    if interfaces := os.environ.get(VARIABLE):
        return [ProcessGroupGloo.create_device(interface=name) for name in interfaces.split(",")]
    if address := _towards_the_store():
        return [ProcessGroupGloo.create_device(hostname=address)]
    return [ProcessGroupGloo.create_default_device()]


def dead(reason: str) -> MylaunchError:
    return MylaunchError(
        "The ranks cannot reach one another through gloo, so a rank cannot save, read or write "
        f"sharded weights alone. Do that on all ranks, or set {VARIABLE} to an interface that "
        f"joins the nodes. On {socket.gethostname()}: {reason}"
    )


def _towards_the_store() -> str | None:
    """Our address on a network that is known to work. gloo would take that of the host's name."""
    with contextlib.suppress(OSError, KeyError):
        family, kind, *_, store = socket.getaddrinfo(
            os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"], type=socket.SOCK_DGRAM
        )[0]
        with socket.socket(family, kind) as probe:
            probe.connect(store)  # which only looks up the route
            address = probe.getsockname()[0]
        return None if ipaddress.ip_address(address).is_loopback else address
    return None
