"""How the nodes of a step find a free port on node 0, with no shared file system.

Any one port worked out from the job's number may be taken. So the number gives several: node 0
listens on the first that is free and tells whoever connects the step's name and the real port.
"""

import contextlib
import hashlib
import socket
import subprocess
import threading
import time

from ...console import say
from ...errors import MylaunchError
from ...supervision.network import free_port, listen

# Below the ports that Linux hands out by itself, and Kubernetes' node ports.
PORTS = range(20000, 29000)
CANDIDATES = 8
PROGRESS_SECONDS = 10


def candidates(step: str) -> list[int]:
    digests = (hashlib.sha256(f"{step}/{n}".encode()).hexdigest() for n in range(CANDIDATES))
    return [PORTS[int(digest, 16) % len(PORTS)] for digest in digests]


def announce(step: str, host: str) -> int:
    """On node 0: choose the port, and tell it to the others for as long as this process lives."""
    for candidate in candidates(step):
        with contextlib.suppress(OSError):
            server, port = listen(host, candidate), free_port()
            greeting = f"mylaunch {step} {port}\n".encode()
            threading.Thread(target=_greet, args=(server, greeting), daemon=True).start()
            return port
    raise MylaunchError(
        f"Ports {', '.join(map(str, candidates(step)))} are all in use on {host}. "
        "Choose one with --rdzv-endpoint HOST:PORT."
    )


def _greet(server: socket.socket, greeting: bytes) -> None:
    while True:
        with contextlib.suppress(OSError), server.accept()[0] as caller:
            caller.sendall(greeting)


def discover(step: str, host: str, timeout: float) -> int:
    began = reported = time.monotonic()
    while (now := time.monotonic()) - began < timeout:
        for candidate in candidates(step):
            with contextlib.suppress(OSError), socket.create_connection((host, candidate), 2) as s:
                name, _, port = s.recv(256).decode(errors="replace").strip().rpartition(" ")
                if name == f"mylaunch {step}" and port.isdecimal():
                    return int(port)
        if now - reported > PROGRESS_SECONDS:
            reported = now
            say(f"waiting for node 0 ({host}): {now - began:.0f} of {timeout:g} s")
        time.sleep(0.25)
    raise MylaunchError(
        f"node 0 ({host}) did not come within {timeout:g} s (launch.join_timeout). If a firewall "
        "is in the way, name an open port with --rdzv-endpoint HOST:PORT."
    )


def address_of(node: str) -> str:
    """A node's name in Slurm need not be its name in DNS."""
    with contextlib.suppress(OSError):
        socket.getaddrinfo(node, None)
        return node
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        command = ["sinfo", "--noheader", f"--nodes={node}", "--format=%o"]
        for address in subprocess.check_output(command, text=True, timeout=60).split():
            return address
    return node
