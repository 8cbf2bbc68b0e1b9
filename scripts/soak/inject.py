"""Runs a script unchanged, and makes its rank misbehave when a real-time signal says so."""

import os
import runpy
import signal
import sys
import tempfile
import time

RAISE, EXIT_7, EXIT_0, HANG, WORK, SLOW_SAVE, LATE_SAVE = FAULTS = [
    signal.SIGRTMIN + offset for offset in (4, 5, 6, 7, 10, 11, 12)
]
# Longer than the time-out of the rounds that are slow.
LONG = 11


def write_slowly():
    with tempfile.TemporaryFile() as file:
        end = time.monotonic() + LONG
        while time.monotonic() < end:
            os.write(file.fileno(), b"x")
            time.sleep(0.1)
    os.write(1, b"slow work done\n")


def slow_once(owner, name):
    original = getattr(owner, name)

    def slow(*args, **kwargs):
        setattr(owner, name, original)
        write_slowly()
        return original(*args, **kwargs)

    setattr(owner, name, slow)


def misbehave(number, _):
    if number == WORK:
        return write_slowly()
    if number == SLOW_SAVE:
        return slow_once(sys.modules["torch"], "save")
    if number == LATE_SAVE:
        return slow_once(sys.modules["transformers"].Trainer, "_save_checkpoint")
    if number == RAISE:
        raise ValueError("injected fault")
    while number == HANG:
        time.sleep(1)
    os._exit(7 if number == EXIT_7 else 0)


if __name__ == "__main__":
    for fault in FAULTS:
        signal.signal(fault, misbehave)
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
