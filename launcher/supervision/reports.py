"""What a rank tells the agent on its node: JSON lines through a pipe, so no disk is needed."""

import signal
from dataclasses import dataclass, field

from .stacks import Frame

# Holds a Channel as JSON.
VARIABLE = "MYLAUNCH_CHANNEL"
# Makes a rank dump its stacks even while it holds the GIL. SIGUSR1 and SIGUSR2 are the script's.
DUMP_SIGNAL = signal.SIGRTMIN + 9


@dataclass(frozen=True)
class Channel:
    """The descriptors of the agent's pipes, and what else a rank needs to be watched."""

    reports: int
    dumps: int
    # Nothing is sent on it. It closes when the agent dies.
    lifeline: int
    interval: float
    timeout: float
    temp_dir: str | None


@dataclass
class Sample:
    """What the rank is doing now."""

    stack: list[Frame] = field(default_factory=list)
    # For how many seconds it has been in one and the same wait for other ranks.
    waited: float | None = None
    busy: str | None = None
    collectives: int = 0
    has_a_group: bool = False
    # The script says that it is at work, or a number in its frames has changed.
    moves: bool = False
    asked_timeout: float = 0
    # The kernel's id of the thread that takes the samples.
    watchdog: int = 0


@dataclass
class Ending:
    """How the script ended."""

    kind: str  # finished, exit, usage, refusal, error (one of ours) or exception
    status: int
    time: float
    stack: list[Frame] = field(default_factory=list)
    message: str = ""
    traceback: str = ""
    # The process only stays on until the other ranks have ended too.
    lingers: bool = False
