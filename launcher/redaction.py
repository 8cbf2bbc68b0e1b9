"""Keeps secrets out of records and messages.

A secret is known by its name (`api_key`, `--hub_token`) or by its form (a password in a URL). Its
value is then remembered, so that it is also hidden where it turns up without that name.
"""

from __future__ import annotations

import functools
import os
import re

TYPE_CHECKING = False  # `mylaunch --help` comes through here, and has no use for `typing`
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

HIDDEN = "(not shown)"
# Hiding a shorter value everywhere would garble ordinary words and numbers.
SHORTEST = 6
_LAST_WORDS = {"token", "secret", "password", "passwd", "credential", "credentials", "apikey"}
_KEYS = {"api", "access", "secret", "private", "license", "wandb", "auth", "account"}
# These are a tokenizer's.
_TOKENS = {"pad", "eos", "bos", "unk", "sep", "cls", "mask", "stop", "image", "special", "per"}
_FORMS = r"(?<=://)[^\s/@:]*:[^\s/@]+(?=@)|\bhf_[A-Za-z0-9]{30,}"
_ASSIGNMENT = r"""\b([\w.-]{3,80})(["']?\s*[:=]\s*(?=["'])|=)("[^"\n]*"|'[^'\n]*'|[^\s,"'`)]+)"""

_known: set[str] = set()


def is_secret(name: str) -> bool:
    before, last = ["", "", *re.findall(r"[a-z0-9]+", name.lower())][-2:]
    if last == "key":
        return before in _KEYS
    return last in _LAST_WORDS and before not in _TOKENS


def holds_secret(name: str, value: Any) -> bool:
    """Whether the value of this key must be hidden. If so, it is remembered."""
    if isinstance(value, list | tuple):
        return any([holds_secret(name, item) for item in value])  # noqa: C419 (remember them all)
    if isinstance(value, bool) or not isinstance(value, str | int):
        return False
    text = str(value)
    if is_secret(name) and text.lower() not in ("", "auto", "none", "true", "false"):
        if len(text) >= SHORTEST:
            _known.add(text)
        return True
    return redact(text) != text


def secret_arguments(arguments: Sequence[str]) -> list[int]:
    """The positions of a command line that hold a secret."""
    positions = []
    for position, word in enumerate(arguments):
        flag = arguments[position - 1] if position else ""
        name, equals, value = word.partition("=")
        is_its_value = flag.startswith("-") and "=" not in flag and not word.startswith("--")
        if holds_secret(flag if is_its_value else "", word) | (
            bool(equals) and holds_secret(name, value)
        ):
            positions.append(position)
    return positions


def redact(text: str) -> str:
    for value in sorted(_known | _in_the_environment(), key=len, reverse=True):
        text = text.replace(value, HIDDEN)

    def assignment(found: re.Match[str]) -> str:
        is_hidden = text.startswith(HIDDEN, found.start(3))
        return (
            f"{found[1]}{found[2]}{HIDDEN}" if is_secret(found[1]) and not is_hidden else found[0]
        )

    return re.sub(_FORMS, HIDDEN, re.sub(_ASSIGNMENT, assignment, text))


def redact_line(line: str) -> str:
    """For a line that could not be parsed: nothing after a secret's name is shown."""
    for name in re.finditer(r"[\w-]+", line[:200]):
        if is_secret(name[0]):
            return f"{line[: name.end()]} {HIDDEN}"
    return line


def redact_data(data: Any, name: str = "") -> Any:
    """A copy of plain data, with its secrets hidden."""
    if isinstance(data, dict):
        return {key: redact_data(value, str(key)) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [redact_data(item, name) for item in data]
    if is_secret(name) and holds_secret(name, data):
        return HIDDEN
    return redact(data) if isinstance(data, str) else data


@functools.cache
def _in_the_environment() -> frozenset[str]:
    named = (value for name, value in os.environ.items() if is_secret(name))
    return frozenset(value for value in named if len(value) >= 2 * SHORTEST)
