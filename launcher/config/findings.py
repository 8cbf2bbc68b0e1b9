"""Collecting the mistakes and notes of one pass, so that the user sees them all at once."""

import contextlib
import difflib
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ..errors import Refusal
from .limits import MAX_PROBLEMS
from .settings import Key, Setting, dotted, shown


@dataclass
class Findings:
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # Second values of a key, each with its message. They are problems unless --set settles them.
    conflicts: dict[Key, list[tuple[Setting, str]]] = field(default_factory=dict)

    @property
    def failed(self) -> bool:
        return bool(self.problems or self.conflicts)

    @property
    def full(self) -> bool:
        return len(self.problems) > MAX_PROBLEMS

    def refuse(self, key: Key, setting: Setting, advice: str) -> None:
        self.problems.append(about(key, setting, advice))

    def warn(self, key: Key, setting: Setting, advice: str) -> None:
        self.notes.append(about(key, setting, advice))

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """Turn a refusal inside the block into problems, and go on after it."""
        try:
            yield
        except Refusal as refusal:
            self.problems += refusal.problems

    def raise_problems(self, refusal: type[Refusal] = Refusal) -> None:
        conflicts = [message for rivals in self.conflicts.values() for _, message in rivals]
        problems = sorted(dict.fromkeys([*self.problems, *conflicts]), key=_place)
        if len(problems) > MAX_PROBLEMS:
            problems[MAX_PROBLEMS:] = [f"Stopped after {MAX_PROBLEMS} mistakes."]
        if problems:
            raise refusal(*problems)


def about(key: Key, setting: Setting, advice: str) -> str:
    """The form of every message about one value: place, key, value found, cause and fix."""
    name = shorten(dotted(key), 120)
    found = (
        name if isinstance(setting.value, dict) else f"{name} = {show(shown(key, setting).value)}"
    )
    return f"{setting.source}: {found}: {advice}"


def show(value: Any) -> str:
    return shorten(json.dumps(value, default=repr, ensure_ascii=False), 80)


def shorten(text: str, width: int) -> str:
    """One printable line of at most about `width` characters."""
    text = text if len(text) <= width else text[: width - 3] + "..."
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def nearest(name: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The known name that `name` most likely stands for. Case and dashes don't count."""
    plain = {_plain(candidate): candidate for candidate in known}
    matches = difflib.get_close_matches(_plain(name[:100]), plain, n=1, cutoff=cutoff)
    return plain[matches[0]] if matches else None


def misspelt(name: str, known: Iterable[str]) -> str | None:
    """The known name, if `name` is so close to one that it can only be a slip."""
    known = list(known)
    # One wrong or two swapped letters weigh too much in a short name, such as bf16.
    slips = (
        other
        for other in known
        if len(other) == len(name) > 3
        and (sorted(other) == sorted(name) or sum(map(str.__ne__, other, name)) == 1)
    )
    return nearest(name, known, cutoff=0.8) or next(slips, None)


def _plain(name: str) -> str:
    return name.lower().replace("-", "_")


def _place(problem: str) -> tuple[str, int]:
    match = re.match(r"(.*?):(\d{1,9})\b", problem)
    return (match[1], int(match[2])) if match else ("\uffff", 0)
