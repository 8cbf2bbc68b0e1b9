"""Whether all ranks make a call that needs them all, found out without a collective."""

import time
from collections import Counter

from . import exchange

_calls: Counter[tuple[str, int]] = Counter()


def all_come(call: str, patience: float | None) -> bool:
    """The same answer on every rank that asks.

    False after `patience` seconds, or when another rank's script has ended. Without a `patience`
    it is half of `launch.timeout`, so that the answer comes before the job counts as hung.
    """
    job = exchange.current()
    _calls[call, job.steps] += 1
    key = f"{call}/{job.steps}/{_calls[call, job.steps]}"
    deadline = time.monotonic() + (patience or job.timeout.total_seconds() / 2)
    present = job.store.add(key, 1)
    while present < job.ranks and time.monotonic() < deadline and not job.store.add("ended", 0):
        if job.store.check([f"{key}/verdict"]):
            break
        time.sleep(exchange.POLL_SECONDS)
        present = job.store.add(key, 0)
    verdict = "all" if present == job.ranks else "some"
    return job.store.compare_set(f"{key}/verdict", "", verdict) == b"all"
