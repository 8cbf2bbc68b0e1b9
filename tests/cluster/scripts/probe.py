"""A rank without torch. It says what it was given; with WAIT set, it then waits to be stopped."""

import argparse
import json
import os
import signal
import socket
import sys
import time
from pathlib import Path

NAMES = (
    "WORLD_SIZE",
    "LOCAL_RANK",
    "MASTER_PORT",
    "CUDA_VISIBLE_DEVICES",
    "SLURM_PROCID",
    "OMP_NUM_THREADS",
)
rank = os.environ["RANK"]
asked = []
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda number, _: asked.append(number))

shown = {
    name: value
    for name, value in os.environ.items()
    if name.startswith(("PROBE_", "NCCL_", "CROSS_")) or name in NAMES
}
parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
parser.add_argument("--local_rank", type=int, default=-1)
shown |= {"cores": sorted(os.sched_getaffinity(0)), **vars(parser.parse_known_args()[0])}
facts = {"rank": int(rank), "host": socket.gethostname(), "argv": sys.argv[1:], **shown}
os.write(1, f"probe {json.dumps(facts)}\n".encode())
if os.environ.get("FAIL") == rank:
    sys.exit(255)  # which is also how ssh says that it failed
while "WAIT" in os.environ and not asked and not Path("go").exists():
    time.sleep(0.05)
if asked:
    time.sleep(1)
    os.write(1, f"rank {rank} saved after {signal.Signals(asked[0]).name}\n".encode())
    sys.exit(128 + asked[0])
