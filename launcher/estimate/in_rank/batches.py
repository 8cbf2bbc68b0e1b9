"""The script's DataLoaders: every second batch is the worst in the data, and loops end soon."""

import heapq
import random
import time
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ...runtime.seams import wraps
from ...step import job

LOOK_AHEAD_SECONDS = 5
# The second is the longest, and the third shows what each batch leaves behind.
EVALUATED_BATCHES = 3
TOKENS, LOADER = "input_ids", "torch.utils.data.dataloader"


@dataclass
class Worst:
    """Samples by their index."""

    longest: list[int]
    with_the_largest_token: int | None
    seen: int
    of: int


@dataclass
class Loop:
    """One pass over a DataLoader."""

    backwards: int
    calls: int
    fetched: int = 0
    # Before each batch that has followed an evaluated one: the bytes on the GPU, and on the host.
    held: list[tuple[int, int]] = field(default_factory=list)


class Batches:
    def __init__(self, observer: Any) -> None:
        self._observer = observer
        self._worst: dict[int, tuple[Any, Worst]] = {}
        self._loops: weakref.WeakKeyDictionary[Any, Loop] = weakref.WeakKeyDictionary()
        self.has_cut_a_loop = False
        # Inside the Trainer's evaluation: for how many batches outputs stay on the GPU.
        self.batches_on_the_gpu: float | None = None

    def next_data(self, original: Any, iterator: Any) -> Any:
        observer = self._observer
        loop = self._loops.setdefault(iterator, Loop(observer.backwards, observer.calls))
        trains = observer.backwards > loop.backwards
        if observer.calls > loop.calls and not trains:
            loop.calls = observer.calls
            loop.held.append(observer.held())
        may_cut = observer.is_done or self.batches_on_the_gpu is not None
        if may_cut and (trains or len(loop.held) >= EVALUATED_BATCHES):
            self.has_cut_a_loop = True
            if not trains:
                self._carry_on(loop, iterator)
            raise StopIteration
        loop.fetched += 1
        return original(iterator)

    def _carry_on(self, loop: Loop, iterator: Any) -> None:
        """Outputs that pile up, as the Trainer's logits do, are copied when they are joined."""
        growth = [max(new - old, 0) for old, new in zip(*loop.held[-2:], strict=True)]
        try:
            count = len(iterator)
        except TypeError:
            if max(growth) >> 20:
                self._observer.leave_out("outputs that pile up in an evaluation of unknown length")
            return
        kept = min(count, self.batches_on_the_gpu or count)
        before = [
            now - len(loop.held) * each for now, each in zip(loop.held[-1], growth, strict=True)
        ]
        on_the_host = growth[1] + growth[0] * (self.batches_on_the_gpu is not None)
        self._observer.foresee(
            before[0] + int(2 * kept * growth[0]), before[1] + 2 * count * on_the_host
        )

    def chosen(self, indices: Any, iterator: Any) -> Any:
        loop, dataset = self._loops.get(iterator), iterator._dataset
        is_by_index = not isinstance(dataset, torch.utils.data.IterableDataset)
        if not (loop and loop.fetched % 2 == 0 and is_by_index and isinstance(indices, list)):
            return indices
        if not (hasattr(dataset, "__len__") and all(type(index) is int for index in indices)):
            return indices
        if id(dataset) not in self._worst:
            self._worst[id(dataset)] = dataset, look_ahead(dataset, len(indices))
        worst = self._worst[id(dataset)][1]
        if self.batches_on_the_gpu is None and not self._observer.is_done:
            self._observer.seen.samples, self._observer.seen.samples_seen = worst.of, worst.seen
        chosen = (worst.longest + indices)[: len(indices)]
        suspect = worst.with_the_largest_token
        if suspect is not None and suspect not in chosen and self._is_outside(dataset[suspect]):
            chosen[-1] = suspect
        # A sampler that repeats a sample, as GRPO's does, means those rows to be one group.
        groups = dict(zip(dict.fromkeys(indices), chosen, strict=False))
        return [groups[index] for index in indices]

    def _is_outside(self, sample: Any) -> bool:
        return _largest_token(sample) >= self._observer.vocabulary > 0


def _observer() -> Any:
    return job.current().watcher


@wraps(LOADER, "DataLoader._get_iterator")
def without_workers(original: Any, loader: Any) -> Any:
    if loader.num_workers:
        _observer().assume("The DataLoader's workers add nothing to the host's memory.")
    vars(loader).update(num_workers=0, timeout=0, persistent_workers=False)
    return original(loader)


@wraps(LOADER, "_SingleProcessDataLoaderIter._next_data")
def until_cut_short(original: Any, iterator: Any) -> Any:
    return _observer().batches.next_data(original, iterator)


@wraps(LOADER, "_BaseDataLoaderIter._next_index")
def with_the_worst(original: Any, iterator: Any) -> Any:
    return _observer().batches.chosen(original(iterator), iterator)


def look_ahead(dataset: Any, count: int) -> Worst:
    rows = list(_of_a_table(dataset) or _one_by_one(dataset))
    longest = heapq.nlargest(count, rows, key=lambda row: row[1])
    largest = max(rows, key=lambda row: row[2], default=None)
    seen = len(dataset) if _is_a_table(dataset) else len(rows)
    return Worst([row[0] for row in longest], largest and largest[0], seen, len(dataset))


def _is_a_table(dataset: Any) -> bool:
    is_datasets = type(dataset).__module__.startswith("datasets.")
    return is_datasets and TOKENS in dataset.column_names and dataset.format["type"] != "custom"


def _of_a_table(dataset: Any) -> Iterator[tuple[int, int, int]] | None:
    """Of each thousand rows of a tokenized `datasets.Dataset`, the few that may matter."""
    if not _is_a_table(dataset):
        return None
    from pyarrow import compute

    def rows() -> Iterator[tuple[int, int, int]]:
        tables = dataset.select_columns([TOKENS]).with_format("arrow").iter(1000)
        for number, table in enumerate(tables):
            column = table[TOKENS].combine_chunks()
            lengths, tokens = compute.list_value_length(column).to_pylist(), column.flatten()
            for row in heapq.nlargest(64, range(len(lengths)), key=lengths.__getitem__):
                yield 1000 * number + row, lengths[row], -1
            if len(tokens) and str(tokens.type).startswith("int"):
                largest = compute.max(tokens)
                row = compute.list_parent_indices(column)[compute.index(tokens, largest).as_py()]
                yield 1000 * number + row.as_py(), 0, largest.as_py()

    return rows()


def _one_by_one(dataset: Any) -> Iterator[tuple[int, int, int]]:
    """The index, size and largest token of as many samples as there is time for, spread evenly."""
    deadline, size = time.monotonic() + LOOK_AHEAD_SECONDS, len(dataset)
    for index in random.Random(0).sample(range(size), min(size, 10**6)):
        sample = dataset[index]
        yield index, _size(sample), _largest_token(sample)
        if time.monotonic() > deadline:
            return


def _size(sample: Any) -> int:
    if isinstance(sample, Mapping):
        return sum(map(_size, sample.values()))
    if isinstance(sample, list | tuple) and sample and not isinstance(sample[0], int | float):
        return sum(map(_size, sample))
    if isinstance(sample, str | list | tuple):
        return len(sample)
    return torch.Size(getattr(sample, "shape", ())).numel()


def _largest_token(sample: Any) -> int:
    tokens = sample.get(TOKENS) if isinstance(sample, Mapping) else sample
    if isinstance(tokens, list) and tokens and type(tokens[0]) is int:
        return max(tokens)
    is_tensor = isinstance(tokens, torch.Tensor) and tokens.dtype == torch.long and tokens.numel()
    return int(tokens.max()) if is_tensor else -1  # type: ignore[union-attr]
