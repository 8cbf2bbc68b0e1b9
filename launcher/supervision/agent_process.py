"""The agent's process. A thread runs the job; the main thread listens to the front process."""

import contextlib
import importlib
import os
import signal
import socket
import sys
import tempfile
import threading
import traceback
from typing import Any, NoReturn

import psutil

from ..codec import from_data
from ..config.plan import Job, Placement
from ..console import say
from ..errors import MylaunchError, Refusal
from ..runs.cause import Cause
from . import cleanup
from .agent import Agent
from .control import as_line, read_messages
from .diagnosis import explain_stop
from .output import Messages, Screen
from .rendezvous import Ended
from .signals import HANDLED, STOPPING, signals_to_handle


class AgentProcess:
    def __init__(self, front: socket.socket, request: dict[str, Any]) -> None:
        self._front = front
        self._importing = True
        self._exit_lock = threading.Lock()
        job, placement = Job.from_json(request["job"]), from_data(Placement, request["placement"])
        self.agent = Agent(job, placement, request["token"], _take_screens(), self._tell_front)
        self.agent.notes = request["notes"]
        self._temp_dir: str | None = None
        with contextlib.suppress(OSError):
            self._temp_dir = tempfile.mkdtemp(prefix="myl-")
        self._tell_front(temp_dir=self._temp_dir)

    def run_job(self) -> NoReturn:
        agent, host = self.agent, socket.gethostname()
        try:
            importlib.import_module("torch.distributed")  # for its TCPStore

            self._importing = False
            agent.run(self._temp_dir)
        except Ended as end:
            agent.fail(end.cause)
        except MylaunchError as error:
            kind = "refusal" if isinstance(error, Refusal) else "launcher"
            agent.fail(Cause(kind, error.exit_status, str(error), host))
        except Exception as error:
            summary = traceback.format_exception_only(error)[0].splitlines()[0]
            place = traceback.extract_tb(error.__traceback__)[-1]
            headline = f"the launcher on {host} failed: {summary}"
            where = f"{place.filename}:{place.lineno} in {place.name}"
            agent.fail(Cause("launcher", 1, headline, host, location=where))
        agent.rendezvous.leave(patience=10)
        self.exit(agent.cause.status if agent.cause else 0)

    def receive(self, number: int) -> None:
        signals = self.agent.signals
        signals.receive(number)
        # The job's thread cannot react while it imports torch or compares settings.
        comparing = self.agent.rendezvous.state.phase == "running" and not self.agent.ranks
        if (signals.stop and self._importing) or (signals.kill and comparing):
            cause = explain_stop(signals.stop)
            say(cause.render())
            self.exit(cause.status)

    def abandon(self) -> NoReturn:
        """The front process was killed. Print nothing: the console may block."""
        agent = self.agent
        agent.abandoned = True
        for rank in agent.ranks.all if agent.ranks else []:
            with contextlib.suppress(psutil.Error):
                if rank.alive:
                    psutil.Process(rank.process.pid).kill()
        if ranks := agent.ranks:
            ranks.sweep()
        status = 128 + signal.SIGKILL
        if agent.rendezvous.state.phase == "running":
            host = agent.rendezvous.state.host
            agent.record(Cause("launcher", status, f"the launcher on {host} was killed", host))
        agent.rendezvous.leave(patience=2)
        self.exit(status)

    def exit(self, status: int) -> NoReturn:
        with self._exit_lock:
            cleanup.end_processes(cleanup.descendants)
            cleanup.remove_temp_dir(self._temp_dir)
            self._tell_front(status=status)
            # A normal exit would hang or crash on a thread that is inside a store call.
            os._exit(status)

    def _tell_front(self, **facts: Any) -> None:
        with contextlib.suppress(OSError):
            self._front.sendall(as_line(facts))


def main() -> int:
    front = socket.socket(fileno=int(sys.argv[1]))
    front.set_inheritable(False)
    messages = read_messages(front.fileno())
    if not (request := next(messages, None)):
        return 1
    cleanup.adopt_orphans()
    process = AgentProcess(front, request)

    def on_signal(number: int, _: object) -> None:
        # The front process usually gets the same signal and passes it on; don't count both.
        if number in STOPPING and not process.agent.signals.stop:
            process.agent.signals.stop = number

    for number in signals_to_handle():
        signal.signal(number, on_signal)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, HANDLED)
    threading.excepthook = _crash
    threading.Thread(target=process.run_job, daemon=True).start()
    for message in messages:
        process.receive(message["signal"])
    process.abandon()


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
