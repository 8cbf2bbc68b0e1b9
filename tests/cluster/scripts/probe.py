"""A rank without torch. It says what it was given; with WAIT set, it then waits to be stopped."""

import json
import os
import signal
import socket
import sys
import time
from pathlib import Path

rank = os.environ["RANK"]
asked = []
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda number, _: asked.append(number))

shown = {
    name: value
    for name, value in os.environ.items()
    if name.startswith(("PROBE_", "NCCL_")) or name in ("WORLD_SIZE", "LOCAL_RANK", "MASTER_PORT")
}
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
