"""A clock that stands still while this process is suspended, as by `scontrol suspend`.

The monotonic clock runs on then, so every time-out would have passed when the job is continued.
No clock of the kernel's leaves that time out, so a long gap between two readings counts as short.
Use it in loops that read it at least once a second.
"""

import threading
import time

LONGEST_GAP = 1.5

_lock = threading.RLock()
_last_reading = _now = time.monotonic()


def now() -> float:
    global _last_reading, _now
    with _lock:
        reading = time.monotonic()
        _now, _last_reading = _now + min(reading - _last_reading, LONGEST_GAP), reading
        return _now
