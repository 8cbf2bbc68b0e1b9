"""glibc hands large blocks back to the kernel, so each step pays the page faults again."""

import ctypes
import os

from ..runs import recorder

# From glibc's malloc.h.
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
NEVER = -1
keeps_freed_memory = False


def keep_freed_memory() -> None:
    global keeps_freed_memory
    chosen_by_user = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt and not chosen_by_user and mallopt(M_MMAP_MAX, 0):
        mallopt(M_TRIM_THRESHOLD, NEVER)
        keeps_freed_memory = True
        recorder.tuned("freed memory kept", True)
