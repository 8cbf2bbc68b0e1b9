"""The rank's collectives as torch's flight recorder counts them.

It counts every gloo and NCCL collective, also those of C++ and compiled code, and reading the
counts touches no device. So a wait is seen wherever Python happens to block on it.
"""

import json
import sys
from typing import Any

GLOO, NCCL = "_dump_fr_trace_json", "_dump_nccl_trace_json"


class Collectives:
    def __init__(self) -> None:
        self._counts: dict[tuple[str, str], tuple[int, int]] = {}
        self._unfinished: str | None = None

    @property
    def started(self) -> int:
        return sum(max(started, 0) for started, _ in self._counts.values())

    def refresh(self) -> bool:
        """Whether any collective has started or finished since the last call."""
        counts = {
            (recorder, group): (
                int(status["last_enqueued_collective"]),
                int(status["last_completed_collective"]),
            )
            for recorder in (GLOO, NCCL)
            for group, status in _read(recorder, entries=False).get("pg_status", {}).items()
        }
        changed = counts != self._counts
        if changed:
            self._counts, self._unfinished = counts, None
        return changed

    def unfinished(self) -> str:
        """The recorder that has a collective under way, or nothing."""
        if self._unfinished is None:
            behind = {key[0] for key, (started, done) in self._counts.items() if started > done}
            # Gloo's threads finish out of order, so its counts can differ with nothing left to
            # do. The entries settle that; they cost more, so they are read once in each wait.
            entries = _read(GLOO, True).get("entries", []) if behind == {GLOO} else []
            in_gloo = any(not entry["retired"] for entry in entries)
            self._unfinished = NCCL if NCCL in behind else GLOO if in_gloo else ""
        return self._unfinished


def _read(recorder: str, entries: bool) -> dict[str, Any]:
    # Wait for a process group: before that, torch may be only half imported.
    groups = getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_pg_map", None)
    dump = getattr(sys.modules.get("torch._C._distributed_c10d"), recorder, None)
    if not groups or dump is None:
        return {}
    try:
        return json.loads(dump(entries, True))
    except (RuntimeError, TypeError, ValueError):
        return {}
