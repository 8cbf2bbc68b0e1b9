"""The agent's process. A thread runs the job; the main thread listens to the front process."""

import contextlib
import json
import os
import signal
import socket
import sys
import tempfile
import threading
import traceback
from typing import Any, NoReturn

import psutil

from ...config.plan import Job
from ...console import say
from ...errors import MylaunchError, Refusal
from ...runs.cause import Cause
from ...runs.diagnosis import explain_stop
from ..placement import Placement
from . import cleanup
from .member import Member
from .output import Messages, Screen
from .signals import HANDLED, STOPPING, signals_to_handle
from .team import Ended


class AgentProcess:
    def __init__(self, front: socket.socket, request: dict[str, Any]) -> None:
        self._front = front
        self._importing = True
        self._exit_lock = threading.Lock()
        place = request["placement"]
        endpoint = place["endpoint"] and tuple(place["endpoint"])
        placement = Placement(**{**place, "endpoint": endpoint, "hosts": tuple(place["hosts"])})
        job = Job.from_json(request["job"])
        self.member = Member(job, placement, request["token"], _take_screens(), self._tell_front)
        # In memory, since launch.env may hold secrets and the disk may be full.
        descriptor = os.memfd_create("job")
        with open(descriptor, "w", closefd=False) as file:
            json.dump(request["job"], file)
        self._job_file = f"/proc/{os.getpid()}/fd/{descriptor}"
        self._temp_dir: str | None = None
        with contextlib.suppress(OSError):
            self._temp_dir = tempfile.mkdtemp(prefix="myl-")
        self._tell_front(temp_dir=self._temp_dir)

    def run_job(self) -> NoReturn:
        member, host = self.member, socket.gethostname()
        try:
            from . import elastic

            self._importing = False
            member.team.connect()
            elastic.run(member, self._job_file, self._temp_dir)
        except Ended as end:
            member.fail(end.cause)
        except MylaunchError as error:
            kind = "refusal" if isinstance(error, Refusal) else "launcher"
            member.fail(Cause(kind, error.exit_status, str(error), host))
        except Exception as error:
            summary = traceback.format_exception_only(error)[0].splitlines()[0]
            place = traceback.extract_tb(error.__traceback__)[-1]
            headline = f"the launcher on {host} failed: {summary}"
            where = f"{place.filename}:{place.lineno} in {place.name}"
            member.fail(Cause("launcher", 1, headline, host, location=where))
        member.team.leave(patience=10)
        self.exit(member.cause.status if member.cause else 0)

    def receive(self, number: int) -> None:
        signals = self.member.signals
        signals.receive(number)
        # The job's thread cannot react while it imports torch or compares settings.
        comparing = self.member.team.state.phase == "running" and not self.member.ranks
        if (signals.stop and self._importing) or (signals.kill and comparing):
            cause = explain_stop(signals.stop)
            say(cause.render())
            self.exit(cause.status)

    def abandon(self) -> NoReturn:
        """The front process was killed. Print nothing: the console may block."""
        member = self.member
        member.abandoned = True
        for rank in member.ranks.all if member.ranks else []:
            with contextlib.suppress(psutil.Error):
                if rank.alive:
                    psutil.Process(rank.process.pid).kill()
        if ranks := member.ranks:
            ranks.sweep()
        status = 128 + signal.SIGKILL
        if member.team.state.phase == "running":
            host = member.team.state.host
            member.record(Cause("launcher", status, f"the launcher on {host} was killed", host))
        member.team.leave(patience=2)
        self.exit(status)

    def exit(self, status: int) -> NoReturn:
        with self._exit_lock:
            cleanup.end_processes(cleanup.descendants)
            cleanup.remove_temp_dir(self._temp_dir)
            self._tell_front(status=status)
            # Python's own exit would wait for, or trip over, a thread inside a store call.
            os._exit(status)

    def _tell_front(self, **facts: Any) -> None:
        with contextlib.suppress(OSError):
            self._front.sendall(json.dumps(facts).encode() + b"\n")


def main() -> int:
    front = socket.socket(fileno=int(sys.argv[1]))
    front.set_inheritable(False)
    lines = front.makefile("rb")
    if not (request := lines.readline()):
        return 1
    cleanup.adopt_orphans()
    agent = AgentProcess(front, json.loads(request))

    def on_signal(number: int, _: object) -> None:
        # As a rule the front process got it too, and only its copy counts.
        if number in STOPPING and not agent.member.signals.stop:
            agent.member.signals.stop = number

    for number in signals_to_handle():
        signal.signal(number, on_signal)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, HANDLED)
    # Off the main thread, torch elastic also leaves our signal handlers alone.
    threading.excepthook = _crash
    threading.Thread(target=agent.run_job, daemon=True).start()
    with contextlib.suppress(OSError):
        for line in lines:
            agent.receive(int(line))
    agent.abandon()


def _crash(failure: threading.ExceptHookArgs) -> None:
    """A job without one of our threads would hang. The front process cleans up."""
    traceback.print_exception(failure.exc_value)
    os._exit(1)


def _take_screens() -> tuple[Screen, Screen]:
    """Keep the console for ourselves: torch's C++ prints a stack trace for each lost connection."""
    messages = Screen(os.dup(2), "stderr")
    same = os.path.sameopenfile(1, 2)
    output = messages if same else Screen(os.dup(1), "stdout")
    sys.stderr = Messages(messages)
    if "TORCH_CPP_LOG_LEVEL" not in os.environ:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 1)
            os.dup2(nowhere.fileno(), 2)
    return output, messages
