"""Find out afterwards whether a whole weight was changed in place, at no cost to each operation.

It goes by torch's count of a tensor's writes, also of the aliases that a script has been given.
"""

import weakref
from dataclasses import dataclass, field

import torch

# An inference loop may never ask, and its aliases must not pile up.
MOST_ALIASES = 64


@dataclass
class Log:
    version: int
    written: bool = False
    aliases: list[tuple[torch.Tensor, int]] = field(default_factory=list)

    def read_aliases(self) -> None:
        """Only the aliases that the script still holds stay in the log."""
        self.written |= any(version_of(alias) != version for alias, version in self.aliases)
        references = [weakref.ref(alias) for alias, _ in self.aliases]
        self.aliases = []
        held = (reference() for reference in references)
        self.aliases = [(alias, version_of(alias)) for alias in held if alias is not None]


_logs: dict[int, Log] = {}


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def watch(weight: torch.Tensor) -> None:
    if id(weight) not in _logs:
        weakref.finalize(weight, _logs.pop, id(weight)).atexit = False
    _logs[id(weight)] = Log(version_of(weight))


def note_alias(weight: torch.Tensor, alias: torch.Tensor) -> None:
    if log := _logs.get(id(weight)):
        if len(log.aliases) >= MOST_ALIASES:
            log.read_aliases()
        log.aliases.append((alias, version_of(alias)))


def was_written(weight: torch.Tensor) -> bool:
    """Since the last time that this was asked."""
    log = _logs.get(id(weight))
    if log is None:
        return False
    if log.aliases:
        log.read_aliases()
    version = version_of(weight)
    written, log.written, log.version = log.written or version > log.version, False, version
    return written


def note_write(weight: torch.Tensor) -> None:
    if log := _logs.get(id(weight)):
        log.written = True


def checksum(tensor: torch.Tensor) -> torch.Tensor:
    """For writes that torch does not count. A sum of words alone would miss a factor of 2 or -1."""
    flat = tensor.detach().contiguous().view(-1)
    is_in_words = not (flat.nbytes % 4 or flat.storage_offset() * flat.itemsize % 4)
    words = flat.view(torch.int32 if is_in_words else torch.uint8)
    return torch.stack([words.sum(dtype=torch.int32), flat.sum().float().view(torch.int32)])


def merge_into(master: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """The optimizer's fp32 copy after a write. What was not changed keeps its precision."""
    new = new.to(master.device)
    return torch.where(new != master.to(new.dtype), new, master)
