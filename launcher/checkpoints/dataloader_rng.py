"""The random numbers of a Trainer's data, so that a resumed run gets an unbroken one's batches.

The Trainer saves the generators as they are after a step. By then the sampler has drawn its order,
and accelerate has fetched the next batch:
https://github.com/huggingface/accelerate/blob/v1.16.0/src/accelerate/data_loader.py
"""

import contextlib
import copy
import ctypes
import functools
import multiprocessing
import pickle
import random
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from ..runtime import ranks
from ..runtime.seams import wraps

FETCH = "torch.utils.data._utils.fetch"
# A worker's generator can be restored only by fetching the epoch's batches again.
MOST_REPLAY_SECONDS = 600
GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
State = dict[Any, Any]
_feeds: dict[int, "Feed"] = {}


class Feed:
    def __init__(self, holders: list[Any]) -> None:
        """`holders` may have generators of their own as attributes, as a collator with a seed."""
        self._holders = holders
        self._at_start: State = {}
        # By a fetch's number in its epoch, the state before it: in this step, and in the last.
        self._fetches: dict[int, State] = {}
        self._of_last_step: dict[int, State] = {}
        self._count = 0
        # The same from the checkpoint, and the state that follows the last of them.
        self._replay: dict[int, State] = {}
        self._after_replay: State | None = None
        self.fetches_again = False
        # Forked workers add to it: whether one has drawn, and their seconds.
        self._workers = multiprocessing.RawArray(ctypes.c_double, 2)

    def state(self) -> dict[str, Any]:
        return {
            "now": self._capture(),
            "at_start": self._at_start,
            "fetches": self._of_last_step,
            "workers": list(self._workers),
        }

    def restore(self, saved: dict[str, Any] | None) -> None:
        if saved:
            self._set(saved["now"])

    def step_ended(self) -> None:
        self._of_last_step, self._fetches = self._fetches or self._of_last_step, {}

    @contextlib.contextmanager
    def epoch(
        self, loader: Any, saved: dict[str, Any] | None = None, skipped: int = 0
    ) -> Iterator[Callable[[], None]]:
        """Yields what to call after the first step's batches, in place of the Trainer's restore."""
        self._count, self._fetches, self._of_last_step, self._workers[1] = 0, {}, {}, 0
        base = getattr(loader, "base_dataloader", None)
        if skipped:
            self._after_replay = self._capture()
        if saved and skipped and base is not None:
            self._rewind(base, saved, skipped)
        self._at_start = self._capture()
        if base is not None:
            # An evaluation may have the same dataset and collator, so this one gets an identity.
            base.collate_fn = functools.partial(collate := base.collate_fn)
            _feeds[id(base.collate_fn)] = self
        try:
            yield self._end_replay
        finally:
            if base is not None:
                del _feeds[id(base.collate_fn)]
                base.collate_fn = collate

    def _rewind(self, base: Any, saved: dict[str, Any], skipped: int) -> None:
        self._set(saved["at_start"])
        self._replay = dict(saved["fetches"])
        has_drawn, seconds = saved["workers"]
        if isinstance(base.dataset, torch.utils.data.IterableDataset):
            return  # the Trainer fetches all earlier batches again
        self._count = skipped
        if not (base.num_workers and has_drawn):
            return
        if base.persistent_workers or seconds / base.num_workers > MOST_REPLAY_SECONDS:
            why = "they persist" if base.persistent_workers else "that would take too long"
            ranks.warn(
                f"The DataLoader's workers draw random numbers, which are not restored: {why}. "
                "The resumed run has the same samples, with other draws."
            )
        else:
            ranks.tell(f"fetching {skipped} batches again, for the workers' random numbers")
            self.fetches_again = True

    def fetch(self, by_torch: Callable[[], Any]) -> Any:
        if torch.utils.data.get_worker_info():
            before, began = self._comparable(), time.monotonic()
            batch = by_torch()
            self._workers[0] += before != self._comparable()
            self._workers[1] += time.monotonic() - began
            return batch
        if state := self._replay.pop(self._count, None):
            self._set(state)
        if state or not self._after_replay:
            self._fetches[self._count] = self._capture()
        self._count += 1
        try:
            return by_torch()
        finally:
            if state and not any(number >= self._count for number in self._replay):
                self._end_replay()

    def _end_replay(self) -> None:
        if self._after_replay:
            self._set(self._after_replay)
        self._replay, self._after_replay = {}, None

    def _capture(self) -> State:
        own = {
            (number, name): value
            for number, holder in enumerate(self._holders)
            for name, value in getattr(holder, "__dict__", {}).items()
            if isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom)
        }
        shared = random.getstate(), np.random.get_state(), torch.get_rng_state()
        return copy.deepcopy(own) | {"all": shared}

    def _comparable(self) -> bytes:
        own = self._capture()
        python, numpy, tensor = own.pop("all")
        states = [
            g.get_state().numpy() if isinstance(g, torch.Generator) else g for g in own.values()
        ]
        return pickle.dumps([python, numpy, tensor.numpy(), states])

    def _set(self, state: State) -> None:
        for key, value in copy.deepcopy(state).items():
            if key == "all":
                random.setstate(value[0])
                np.random.set_state(value[1])
                torch.set_rng_state(value[2])
            else:
                setattr(self._holders[key[0]], key[1], value)


@wraps(FETCH, "_MapDatasetFetcher.fetch")
@wraps(FETCH, "_IterableDatasetFetcher.fetch")
def fetch(original: Any, fetcher: Any, *args: Any) -> Any:
    feed = _feeds.get(id(fetcher.collate_fn))
    return (
        feed.fetch(functools.partial(original, fetcher, *args))
        if feed
        else original(fetcher, *args)
    )


@wraps("accelerate.data_loader", "skip_first_batches", "dataloader", "num_batches")
def skip(original: Any, dataloader: Any, num_batches: int = 0) -> Any:
    feed = _feeds.get(id(getattr(dataloader, "collate_fn", None)))
    if not (feed and feed.fetches_again):
        return original(dataloader, num_batches)
    loader = original(dataloader, 0)
    loader.skip_batches = num_batches
    return loader
