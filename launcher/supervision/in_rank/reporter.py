"""The rank's end of the pipes to its agent."""

import atexit
import faulthandler
import fcntl
import multiprocessing
import os
import signal
import threading

from ...codec import decode, encode
from ..reports import DUMP_SIGNAL, VARIABLE, Channel, Ending, Sample
from .sampler import Sampler


class Reporter:
    @classmethod
    def connect(cls) -> "Reporter | None":
        # Taken out of the environment, so that no child of the script poses as this rank.
        described = os.environ.pop(VARIABLE, None)
        return cls(decode(Channel, described)) if described else None

    def __init__(self, channel: Channel) -> None:
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._exiting = threading.Event()
        self._reports, dumps = channel.reports, channel.dumps
        for descriptor in channel.reports, dumps, channel.lifeline:
            os.set_inheritable(descriptor, False)
        os.set_blocking(dumps, False)
        _die_with_writer(channel.lifeline)
        faulthandler.enable(dumps)
        faulthandler.register(DUMP_SIGNAL, dumps)
        os.register_at_fork(after_in_child=_dump_to_stderr)
        if channel.temp_dir:
            # A killed process leaves its pymp-* folder. Children inherit this setting.
            multiprocessing.current_process()._config["tempdir"] = channel.temp_dir  # type: ignore[attr-defined]

        self._thread = threading.Thread(
            target=self._watch, args=(channel,), name="mylaunch-watchdog", daemon=True
        )
        # The thread inherits the mask, so signals keep interrupting the script's own thread.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        self._thread.start()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        atexit.register(self._stop)

    def send(self, report: Sample | Ending) -> bool:
        if os.getpid() != self._pid:
            return False
        line = b"%s %s\n" % (type(report).__name__.encode(), encode(report))
        try:
            with self._lock:
                while line:
                    line = line[os.write(self._reports, line) :]
        except OSError:
            return False
        return True

    def _watch(self, channel: Channel) -> None:
        sampler = Sampler(channel.timeout)
        while self.send(sampler.sample()) and not self._exiting.wait(channel.interval):
            pass

    def _stop(self) -> None:
        # A daemon thread that is inside torch's C++ when Python shuts down aborts the process.
        if os.getpid() == self._pid:
            self._exiting.set()
            self._thread.join(2)


def _die_with_writer(pipe: int) -> None:
    """Have the kernel kill our process group when the agent's end of the pipe closes.

    Unlike a thread this needs no GIL, and unlike PR_SET_PDEATHSIG it takes our workers along.
    """
    fcntl.fcntl(pipe, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)


def _dump_to_stderr() -> None:
    """A forked worker's crash is not the rank's."""
    faulthandler.enable(2)
