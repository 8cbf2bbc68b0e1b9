"""Each rank sends its log to the next one through the job's store, and a thread compares the two.

A log is a list of numbers. One from 0 up stands for a collective, and all ranks must have it.
A negative one stands for a module that was used, and only serves to say where two ranks parted.

A collective's number also holds how many the default group had begun before it. That shows a rank
which has left its loop early: it waits in one more of those, and its log has nothing further.
"""

import atexit
import contextlib
import json
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable

import torch

from ..runtime import ranks

# It ends a step, or a forward without gradients.
BOUNDARY = 0
INTERVAL_SECONDS = 1.0
# A rank that has waited this long looks whether the others have gone on without it.
WAIT_SECONDS = 2
KINDS = 2**49


def entry_for(collective: int) -> int:
    return ranks.collectives() * KINDS + collective % (KINDS - 1) + 1


class Log:
    def __init__(self, rank: int) -> None:
        self.rank, self.boundaries = rank, 0
        # The collectives that have not been compared yet, and the uses between two boundaries.
        self.collectives: deque[int] = deque()
        self.uses: defaultdict[int, list[int]] = defaultdict(list)
        # The default group's count at the last collective that was compared.
        self.count = 0

    def pop(self) -> int:
        entry = self.collectives.popleft()
        self.count = entry // KINDS if entry != BOUNDARY else self.count
        return entry

    def extend(self, entries: list[int]) -> None:
        for entry in entries:
            if entry < 0:
                self.uses[self.boundaries].append(entry)
            else:
                self.collectives.append(entry)
                self.boundaries += entry == BOUNDARY


class Comparison:
    def __init__(
        self,
        on_mismatch: Callable[["Comparison"], None],
        on_leaving: Callable[["Comparison"], None],
    ) -> None:
        dist = torch.distributed
        rank = dist.get_rank()
        self.own, self.peer = Log(rank), Log((rank - 1) % dist.get_world_size())
        # The training thread only appends here.
        self.entries: list[int] = []
        self.agreed_boundaries = 0
        self.has_ended = False
        self._on_mismatch, self._on_leaving = on_mismatch, on_leaving
        self._sent = self._received = 0
        self._store = ranks.side_store("paths")
        self._lock, self._stop = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._watch, name="mylaunch-paths", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def compare(self, patience: float = 0) -> None:
        """Compare as far as both logs go. Wait this long for the peer's to catch up with ours."""
        deadline = time.monotonic() + patience
        # The store is gone if the job is ending, and another rank then tells why.
        with self._lock, contextlib.suppress(torch.distributed.DistError):
            self._exchange()
            while self._agree():
                if not self.own.collectives or time.monotonic() >= deadline:
                    return
                time.sleep(0.01)
                self._exchange()
            time.sleep(INTERVAL_SECONDS)  # for the rest of the peer's log, which names the modules
            with contextlib.suppress(torch.distributed.DistError):
                self._exchange()
            self._on_mismatch(self)

    def close(self) -> None:
        # A daemon thread that is inside torch's C++ when Python shuts down aborts the process.
        self._stop.set()
        self._thread.join(2)

    def _watch(self) -> None:
        while not self._stop.wait(INTERVAL_SECONDS):
            self.compare()
            if (self.has_ended or ranks.waited > WAIT_SECONDS) and self._has_left():
                self._on_leaving(self)

    def _has_left(self) -> bool:
        """Whether this rank has ended, or begun a collective, before the peer's next entry."""
        count = ranks.collectives()  # first, so that the log has all that came before those
        with self._lock, contextlib.suppress(torch.distributed.DistError):
            self._exchange(whole=True)
            if self._agree() and (entry := next(filter(None, self.peer.collectives), None)):
                return self.has_ended or count - self.own.count > entry // KINDS - self.peer.count
        return False

    def _exchange(self, *, whole: bool = False) -> None:
        if entries := self.entries[:]:
            del self.entries[: len(entries)]
            self.own.extend(entries)
            self._store.set(f"{self.own.rank}/{self._sent}", json.dumps(entries))
            self._sent += 1
        # With nothing to compare there is no call, so a rank may outlive the one with the store.
        while (whole or self.own.collectives) and self._store.check([key := self._next_key()]):
            self.peer.extend(json.loads(self._store.get(key)))
            self._store.delete_key(key)
            self._received += 1

    def _next_key(self) -> str:
        return f"{self.peer.rank}/{self._received}"

    def _agree(self) -> bool:
        own, peer = self.own.collectives, self.peer.collectives
        while own and peer and own[0] % KINDS == peer[0] % KINDS:
            self.peer.pop()
            if self.own.pop() == BOUNDARY:
                # DeepSpeed compares one step's order of modules at the start of the next.
                for log in self.own, self.peer:
                    log.uses.pop(self.agreed_boundaries - 1, None)
                self.agreed_boundaries += 1
        return not (own and peer)
