"""Find out afterwards whether a whole weight was changed in place, at no cost to each operation.

torch counts a tensor's writes, but `weight.data` has a count of its own. So the aliases that it
hands to a script are noted too:
https://github.com/pytorch/pytorch/blob/v2.13.0/torch/nn/parameter.py
"""

import sys
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch

from ..runtime.callers import KNOW_OF_SHARDS
from ..runtime.seams import never_compiled, replaces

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


@replaces("torch.nn.parameter", "Parameter.data")
def logged_data(original: Any) -> property:
    @never_compiled
    def get(weight: Any) -> torch.Tensor:
        alias = original.__get__(weight)
        if not sys._getframe(1).f_globals.get("__name__", "").startswith(KNOW_OF_SHARDS):
            note_alias(weight, alias)
        return alias

    @never_compiled
    def assign(weight: Any, value: Any) -> None:
        if not sys._getframe(1).f_globals.get("__name__", "").startswith(KNOW_OF_SHARDS):
            if getattr(value, "is_lazy", False):
                value = value.view(value.shape)  # gathers the weight that it stands for
            if log := _logs.get(id(weight)):
                log.written = True
        original.__set__(weight, value)

    return property(get, assign)


def merge_into(master: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """The optimizer's fp32 copy after a write. What was not changed keeps its precision."""
    new = new.to(master.device)
    return torch.where(new != master.to(new.dtype), new, master)
