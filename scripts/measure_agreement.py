"""Time the comparison of settings against a real store, with a thread and connection a node."""

import argparse
import resource
import socket
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

from torch.distributed import TCPStore

from launcher.config.agreement import agree, node_facts
from launcher.config.load import load_plan
from launcher.config.plan import Job
from launcher.errors import Refusal

CONFIG = Path(__file__).resolve().parents[1] / "configs" / "z3_compile.yaml"
REPEATS = 5


class Metered:
    """A store that counts its calls, and the bytes of the values that pass."""

    def __init__(self, store):
        self.store, self.calls, self.size = store, 0, 0

    def __getattr__(self, name):
        def call(*arguments):
            result = getattr(self.store, name)(*arguments)
            values = {"set": arguments[1:], "get": [result], "multi_get": result}.get(name, [])
            self.calls += 1
            self.size += sum(map(len, values))
            return result

        return call


def exchange(stores, facts, odd_one):
    def node(number):
        own = {**facts, "dynamo.backend": "eager"} if number == odd_one else facts
        try:
            agree(stores[number], number, len(stores), f"host{number}", own, 120)
        except Refusal:
            return True
        return False

    began = time.perf_counter()
    with ThreadPoolExecutor(len(stores)) as pool:
        refused = list(pool.map(node, range(len(stores))))
    assert set(refused) == {odd_one is not None}
    return time.perf_counter() - began


def measure(nodes, facts):
    listener = socket.create_server(("127.0.0.1", 0), backlog=nodes)
    address, options = listener.getsockname(), {"timeout": timedelta(seconds=120)}
    server = TCPStore(
        *address, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    stores = [Metered(TCPStore(*address, **options)) for _ in range(nodes)]
    same = statistics.median(exchange(stores, facts, None) for _ in range(REPEATS))
    calls, size = (sum(getattr(s, name) for s in stores) // REPEATS for name in ("calls", "size"))
    odd = statistics.median(exchange(stores, facts, nodes - 1) for _ in range(REPEATS))
    print(f"| {nodes:,} | {calls:,} | {size / 1000:,.0f} | {same:.2f} | {odd:.2f} |", flush=True)
    del stores, server


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nodes", nargs="*", type=int, default=[64, 256, 1024])
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    facts = node_facts(Job(load_plan(str(CONFIG)), "train.py"))
    print("| nodes or ranks | store calls | kB | all agree, s | one differs, s |")
    print("|---|---|---|---|---|")
    for count in parser.parse_args().nodes:
        measure(count, facts)
