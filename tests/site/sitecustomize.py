"""For the processes that tests start. Garbage collection takes a third of a tiny job's time."""

import atexit
import gc

gc.set_threshold(300_000, 50, 50)
atexit.register(gc.freeze)
