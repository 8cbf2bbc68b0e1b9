"""Keep the trial runs of `estimate` and `compare` harmless. A real job never imports it.

kernel    has the operating system keep real files as they are
redirect  lets Python's writes succeed where the kernel would make them fail
offline   keeps uploads and trackers from getting out
"""


def in_rank(folder: str) -> None:
    """`folder` is gone at the end."""
    from . import offline, redirect

    offline.install(folder)
    redirect.install(folder)
