"""The faults, and how a job has to end after each."""

import contextlib
import random
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass

import psutil

from . import inject
from .job import RANKS, Job, Stuck

Action = Callable[[Job, random.Random], None]


@dataclass(frozen=True)
class Fault:
    name: str
    action: Action
    status: int
    # What node 0 has to say about it.
    says: str = ""
    # The script gets to save, so no step may be done twice.
    saves: bool = False
    settings: tuple[str, ...] = ()
    nodes: tuple[int, ...] = (1, 1, 2)
    # Strike while the job is still starting, and not between its steps.
    early: bool = False
    # In the run of the Trainer script under ZeRO-3, on one of these numbers of ranks.
    sharded_on: tuple[int, ...] = ()


def to_rank(number: int) -> Action:
    return lambda job, rng: job.rank(rng.randrange(RANKS)).send_signal(number)


def to_launcher(number: int) -> Action:
    return lambda job, rng: rng.choice(job.launchers).send_signal(number)


def interrupt_twice(job: Job, rng: random.Random) -> None:
    for _ in range(2):
        job.launchers[0].send_signal(signal.SIGINT)
        time.sleep(rng.uniform(0.1, 0.2))


def kill_agent(job: Job, rng: random.Random) -> None:
    agent = job.rank(0).parent()
    assert agent
    agent.kill()


def kill_node_1(job: Job, rng: random.Random) -> None:
    job.launchers[1].kill()
    job.launchers.pop().wait()


def kill_during_save(job: Job, rng: random.Random) -> None:
    rank, output = job.rank(rng.randrange(RANKS)), job.folder / "output"

    def entries() -> set[str]:
        return {entry.name for entry in output.iterdir()} if output.exists() else set()

    before = entries()
    job.wait_for(lambda: entries() - before, "a save")
    time.sleep(rng.uniform(0, 0.03))
    rank.kill()


def crash_and_restart(job: Job, rng: random.Random) -> None:
    to_rank(rng.choice([signal.SIGKILL, inject.RAISE]))(job, rng)
    job.wait_for(lambda: "restart 1 of 1" in job.output(), "its restart")
    job.wait_for_steps(1)
    job.launchers[0].terminate()


def kill_a_neighbour(job: Job, rng: random.Random) -> None:
    """A second job in the same folder is killed, and this one has to go on."""
    ranks = [job.rank(number) for number in range(RANKS)]
    other = Job(job.folder, f"beside-{job.mark}", [*job.arguments, f"--output=beside-{job.mark}"])
    try:
        # Held still meanwhile, or it would use up its steps.
        for rank in ranks:
            rank.suspend()
        other.wait_for_steps(1)
    finally:
        other.launchers[0].kill()
        other.launchers[0].wait()
        left = other.orphans(10)
        for rank in ranks:
            rank.resume()
    if left:
        raise Stuck(f"the second job left {left}")
    job.wait_for_steps(2)
    job.launchers[0].terminate()


def survives(action: Action, says: str = "") -> Action:
    """The job has to go on after `action`. It is then told to save and stop."""

    def then_stop(job: Job, rng: random.Random) -> None:
        action(job, rng)
        job.wait_for(lambda: any(says in log.read_text() for log in job.logs), repr(says))
        job.wait_for_steps(2)
        job.launchers[0].terminate()

    return then_stop


def pause_all(job: Job, rng: random.Random) -> None:
    """As `scontrol suspend` does, with one rank waiting for the other."""
    job.rank(rng.randrange(RANKS)).suspend()
    time.sleep(2)
    processes = job.processes()
    for number, seconds in (signal.SIGSTOP, inject.LONG), (signal.SIGCONT, 0):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        time.sleep(seconds)


_SLOW = "slow work done"
_SOON = ("launch.timeout=8",)
_TERM, _KILL = signal.SIGTERM, signal.SIGKILL
FAULTS = (
    Fault("a rank raises", to_rank(inject.RAISE), 1, "ValueError: injected fault"),
    Fault("a rank exits with 7", to_rank(inject.EXIT_7), 7, "status 7"),
    Fault("a rank is killed", to_rank(_KILL), 137, "SIGKILL"),
    Fault("a rank segfaults", to_rank(signal.SIGSEGV), 139, "SIGSEGV"),
    Fault("a rank hangs", to_rank(inject.HANG), 1, "misbehave", settings=_SOON),
    Fault("a rank is frozen", to_rank(signal.SIGSTOP), 1, "launch.timeout", settings=_SOON),
    Fault("a rank ends early", to_rank(inject.EXIT_0), 1, settings=_SOON),
    Fault("Ctrl-C", to_launcher(signal.SIGINT), 130, "SIGINT"),
    Fault("Ctrl-C twice", interrupt_twice, 130, "SIGINT"),
    Fault("SIGHUP", to_launcher(signal.SIGHUP), 129, "SIGHUP"),
    Fault("SIGTERM", to_launcher(_TERM), 143, "SIGTERM", saves=True),
    Fault("SIGUSR1", to_launcher(signal.SIGUSR1), 138, saves=True),
    Fault("SIGTERM at the start", to_launcher(_TERM), 143, nodes=(1,), early=True),
    Fault("the launcher is killed", to_launcher(_KILL), 137, nodes=(1,)),
    Fault("the launcher is killed at the start", to_launcher(_KILL), 137, nodes=(1,), early=True),
    Fault("the agent is killed", kill_agent, 137, "agent", nodes=(1,)),
    Fault("node 1 is killed", kill_node_1, 1, "node 1", nodes=(2,)),
    Fault("a second job is killed", kill_a_neighbour, 143, saves=True),
    Fault("a kill during a save", kill_during_save, 137, "SIGKILL"),
    Fault("a crash with max_restarts", crash_and_restart, 143, settings=("launch.max_restarts=1",)),
    Fault(
        "SIGUSR1, with no run directory to write to",
        to_launcher(signal.SIGUSR1),
        138,
        "cannot write",
        saves=True,
        settings=("launch.run_dir=/dev/null/run",),
    ),
    Fault("a rank is slow", survives(to_rank(inject.WORK), _SLOW), 143, "", True, _SOON),
    Fault("the job is paused", survives(pause_all), 143, saves=True, settings=_SOON),
    *(
        Fault(name, survives(to_rank(number), _SLOW), 143, "", True, _SOON, sharded_on=(2,))
        for name, number in [("a slow save", inject.SLOW_SAVE), ("a skewed save", inject.LATE_SAVE)]
    ),
    Fault("a kill during a sharded save", kill_during_save, 137, "SIGKILL", sharded_on=(2,)),
    Fault(
        "a sharded rank hangs", to_rank(inject.HANG), 1, "misbehave", False, _SOON, sharded_on=(2,)
    ),
    Fault(
        "SIGUSR1 on another number of ranks",
        to_launcher(signal.SIGUSR1),
        138,
        "SIGUSR1: saving step",
        saves=True,
        nodes=(1,),
        sharded_on=(1, 3),
    ),
)
