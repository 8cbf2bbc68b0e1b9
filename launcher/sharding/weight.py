"""What sharding notes on each weight of an engine."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..runtime.zero import Module, NotPickled

RECORD = "_mylaunch_record"


class Turns:
    """The order of a model's reduces."""

    def __init__(self) -> None:
        self.places = itertools.count()
        # ZeRO's hooks that wait for their turn. None unless a barrier's backward has just run.
        self.waiting: list[tuple[Any, Callable[[Any], None]]] | None = None


@dataclass(eq=False)
class WeightRecord(NotPickled):
    # The module whose block owns it.
    owner: Module
    turns: Turns
    # The entry in the path check's log of the module that has the weight.
    use: int | None = None
    # Its place in the order of reduces. None if it is behind no barrier.
    order: int | None = None
    # The last backward that gave it a gradient, and whether this one has given it zeros instead.
    last_backward: int = -1
    got_zeros: bool = False
    # Whether a backward of this step has given it a gradient on this rank.
    got_gradient: bool = False


def record_of(weight: Any) -> WeightRecord | None:
    return vars(weight).get(RECORD) or None
