"""The rank's collectives as torch's flight recorder counts them.

It counts every gloo and NCCL collective, also those of C++ and compiled code, and reading the
counts touches no device. So a wait is seen wherever Python happens to block on it.

From torch 2.15 each backend has a recorder of its own name, and "nccl" makes the backend nccl2:
https://github.com/pytorch/pytorch/blob/v2.16.0/torch/csrc/distributed/c10d/hooks/FlightRecorderHook.hpp
"""

import contextlib
import json
import os
import sys
from typing import Any

GLOO, NCCL = "gloo", "nccl"


def are_recorded(backend: str) -> bool:
    """`backend` is as a script names it: "nccl", or "cpu:gloo,cuda:nccl"."""
    size = os.getenv("TORCH_FR_BUFFER_SIZE") or os.getenv("TORCH_NCCL_TRACE_BUFFER_SIZE")
    names = {part.rpartition(":")[2] for part in backend.lower().split(",")}
    return size != "0" and names <= {GLOO, NCCL}


class Collectives:
    def __init__(self) -> None:
        self._counts: dict[tuple[str, str], tuple[int, int]] = {}
        self._unfinished: str | None = None
        self.has_a_group = False

    @property
    def started(self) -> int:
        return sum(max(started, 0) for started, _ in self._counts.values())

    def refresh(self) -> bool:
        """Whether any collective has started or finished since the last call."""
        backends = _backends()
        self.has_a_group = bool(backends)
        counts = {
            (backend, group): (
                int(status["last_enqueued_collective"]),
                int(status["last_completed_collective"]),
            )
            for backend in backends
            for group, status in _read(backend, entries=False).get("pg_status", {}).items()
        }
        changed = counts != self._counts
        if changed:
            self._counts, self._unfinished = counts, None
        return changed

    def unfinished(self) -> str:
        """The backend that has a collective under way, or nothing."""
        if self._unfinished is None:
            behind = {key[0] for key, (started, done) in self._counts.items() if started > done}
            # Gloo's threads finish out of order, so its counts can differ with nothing left to
            # do. The entries settle that; they cost more, so they are read once in each wait.
            entries = _read(GLOO, True).get("entries", []) if behind == {GLOO} else []
            in_gloo = any(not entry["retired"] for entry in entries)
            self._unfinished = min(behind - {GLOO}, default=GLOO if in_gloo else "")
        return self._unfinished


def _backends() -> set[str]:
    """Of the rank's process groups. Before the first of those, torch may be only half imported."""
    names = set()
    groups = getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_pg_map", {})
    for group in list(groups):
        for device in group._device_types:
            with contextlib.suppress(RuntimeError):  # the script is just destroying the group
                names.add(group._get_backend(device).name())
    return names


def _read(backend: str, entries: bool) -> dict[str, Any]:
    native = sys.modules["torch._C._distributed_c10d"]
    try:
        if backend == NCCL:
            return json.loads(native._dump_nccl_trace_json(entries, True))
        name = [] if backend == GLOO else [backend]
        return json.loads(native._dump_fr_trace_json(entries, True, *name))
    except (AttributeError, RuntimeError, TypeError, ValueError):  # this torch does not record it
        return {}
