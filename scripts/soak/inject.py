"""Runs a script unchanged, and makes its rank misbehave when a real-time signal says so."""

import os
import runpy
import signal
import sys
import time

RAISE, EXIT_7, EXIT_0, HANG = (signal.SIGRTMIN + offset for offset in range(4, 8))


def misbehave(number, _):
    if number == RAISE:
        raise ValueError("injected fault")
    while number == HANG:
        time.sleep(1)
    os._exit(7 if number == EXIT_7 else 0)


if __name__ == "__main__":
    for fault in (RAISE, EXIT_7, EXIT_0, HANG):
        signal.signal(fault, misbehave)
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
