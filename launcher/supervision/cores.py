"""This node's cores, and each rank's share of them."""

import math
import os
from pathlib import Path

from ..config.schema import Launch
from ..errors import Refusal
from ..runtime import cgroups


def usable() -> int:
    """A container may see all cores, and have the time of only a few."""
    return max(1, math.floor(min(len(os.sched_getaffinity(0)), cgroups.cpu_quota())))


def shares(launch: Launch, ranks: int) -> list[list[int]]:
    """The cores that each rank is bound to. Empty if they are not bound."""
    if not launch.bind_cores:
        return []
    allowed = os.sched_getaffinity(0)
    cores = _listed(launch.core_list) if launch.core_list else sorted(allowed, key=_position)
    if not set(cores) <= allowed or len(cores) < ranks:
        raise Refusal(
            f"{ranks} ranks cannot be bound to separate cores: the job may use {len(allowed)}, and "
            f"{len(allowed & set(cores))} of them are chosen. Change or drop the binding flags."
        )
    each = len(cores) // ranks
    return [cores[rank * each :][:each] for rank in range(ranks)]


def _listed(text: str) -> list[int]:
    spans = (part.partition("-") for part in text.split(","))
    return sorted(
        {n for first, _, last in spans for n in range(int(first), int(last or first) + 1)}
    )


def _position(core: int) -> tuple[int, ...]:
    """So that the threads of one core, and the cores of one socket, go to the same rank."""
    folder = Path(f"/sys/devices/system/cpu/cpu{core}/topology")
    files = (folder / name for name in ("physical_package_id", "core_id"))
    return (*(int(file.read_text()) for file in files if file.exists()), core)
