"""Watching a rank changes nothing in it."""

import sys
import threading

from launcher.supervision.in_rank.sampler import Sampler


def test_a_calls_variables_are_freed_by_its_own_thread_as_it_returns():
    freed, samples, stop = [], [], threading.Event()

    class Guard:
        def __del__(self):
            freed.append(threading.get_ident())

    def guarded():
        guard = Guard()  # noqa: F841
        sum(number for number in range(200))

    def watch():
        sampler = Sampler(timeout=1000)
        while not stop.is_set():
            samples.append(sampler.sample())

    interval, watcher = sys.getswitchinterval(), threading.Thread(target=watch)
    sys.setswitchinterval(1e-5)
    watcher.start()
    try:
        while len(samples) < 500:
            count = len(freed)
            guarded()
            assert freed[count:] == [threading.get_ident()]
    finally:
        stop.set()
        watcher.join()
        sys.setswitchinterval(interval)
    assert any(frame.function == "guarded" for sample in samples for frame in sample.stack)
