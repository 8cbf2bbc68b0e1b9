"""What nodes tell each other. Each is sent whole, again and again: a missed one is no loss."""

from dataclasses import dataclass, field

from ..runs.cause import Cause
from .diagnosis import RankEnd

UNNUMBERED = -1


@dataclass
class State:
    """From each node to node 0."""

    token: str  # tells apart two launchers that claim one node rank
    node: int  # UNNUMBERED until node 0 has given it one
    nnodes: int
    host: str
    slots: int = 1  # how many ranks it runs
    phase: str = "joining"  # then running, ended, and joining again or left
    round: str = ""  # the last one that it started
    # What it takes the next attempt to be. A launcher that replaces a lost one knows less.
    attempt: int = 0
    restarts: int = 0
    out_of_patience: bool = False
    head_address: str | None = None  # where it reached node 0
    stop: int = 0
    kill: bool = False
    signal_counts: dict[str, int] = field(default_factory=dict)
    trouble: str = ""  # failure, or echo if its ranks only lost a connection
    stuck: bool = False  # all its ranks only wait for others
    waited: float = 0
    stood_still: float = 0  # the longest of its ranks, whether they wait or seem to work
    busy: str | None = None
    working: bool = False  # a rank that does not wait is getting on
    collectives: int = 0
    asked_timeout: float = 0  # the longest that a script has asked for
    places: list[tuple[int, str]] = field(default_factory=list)  # what each rank does, and where
    ends: list[RankEnd] = field(default_factory=list)
    error: Cause | None = None  # if it could not start its ranks


@dataclass
class Orders:
    """From node 0 to all."""

    round: str = ""
    tokens: list[str] = field(default_factory=list)  # of the launchers in the round, by node
    slots: list[int] = field(default_factory=list)  # of each node
    port: int = 0  # of the ranks' store
    attempt: int = 0
    restarts: int = 0
    run_name: str = ""
    head_address: str | None = None
    halt: str = ""  # failure, hang, or stuck after a stop signal
    decided: bool = False
    cause: Cause | None = None
    retry: bool = False
    # For launchers outside a round.
    missing: str = ""
    numbers: dict[str, int] = field(default_factory=dict)  # for those that had none, by token
    abort: Cause | None = None
    rejected: dict[str, str] = field(default_factory=dict)
    stop: int = 0
    kill: bool = False
    signal_counts: dict[str, int] = field(default_factory=dict)
    head_host: str = ""
    head_left: bool = False


@dataclass(frozen=True)
class Seen:
    """A node's last state, with the times (node 0's) at which it was first and last heard."""

    state: State
    first: float
    last: float
