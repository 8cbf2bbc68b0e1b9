"""What the signals that a launcher has received ask of its job."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
# These are passed on to the script, which usually takes them as a warning of pre-emption.
PASSED_ON = (signal.SIGUSR1, signal.SIGUSR2)
HANDLED = (*STOPPING, *PASSED_ON)
# A scheduler signals all nodes at about the same time, and the ranks should hear that once.
SAME_SIGNAL_WITHIN = 3
# One key press can arrive twice: from the terminal, and from a parent such as `timeout`.
SAME_KEY_PRESS_WITHIN = 0.04


def signals_to_handle() -> list[signal.Signals]:
    # Under nohup, a hang-up must stay ignored.
    nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [number for number in HANDLED if not (nohup and number == signal.SIGHUP)]


@dataclass
class Signals:
    stop: int = 0
    kill: bool = False
    # How often each signal is to be passed on, by its name.
    counts: dict[str, int] = field(default_factory=dict)
    _interrupted: float | None = None
    _adopted: dict[str, float] = field(default_factory=dict)

    def receive(self, number: int) -> None:
        now = time.monotonic()
        if number in PASSED_ON:
            name = signal.Signals(number).name
            if now > self._adopted.pop(name, float("-inf")) + SAME_SIGNAL_WITHIN:
                self.counts = {**self.counts, name: self.counts.get(name, 0) + 1}
            return
        if number == signal.SIGINT:
            if self._interrupted is None:
                self._interrupted = now
            self.kill |= now > self._interrupted + SAME_KEY_PRESS_WITHIN
        self.kill |= number == signal.SIGKILL
        self.stop = self.stop or number

    def adopt(self, stop: int, kill: bool, counts: dict[str, int]) -> None:
        """Take on what another node has received."""
        self.stop = self.stop or stop
        self.kill |= kill
        for name, count in counts.items():
            if count > self.counts.get(name, 0):
                self.counts = {**self.counts, name: count}
                self._adopted[name] = time.monotonic()


@contextlib.contextmanager
def on_signals(handle: Callable[[int], None]) -> Iterator[None]:
    """Python allows handlers only in the main thread, so in another this does nothing."""
    numbers = signals_to_handle() if threading.current_thread() is threading.main_thread() else []
    before = {number: signal.signal(number, lambda n, _: handle(n)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
