"""The tree that both readers build, and the walk that turns it into settings."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ...redaction import HIDDEN, is_secret
from ..findings import Findings, shorten, show
from ..limits import MAX_CHARACTERS, MAX_DEPTH, MAX_VALUES
from ..settings import Key, Setting, Settings, dotted


class Malformed(Exception):
    def __init__(self, line: int, cause: str, *, syntax: bool = True) -> None:
        super().__init__(cause)
        self.line, self.cause, self.syntax = line, cause, syntax


def too_deep(line: int) -> Malformed:
    return Malformed(line, f"nested deeper than the limit of {MAX_DEPTH} levels", syntax=False)


def too_many(line: int) -> Malformed:
    limits = f"{MAX_VALUES:,} keys and values or {MAX_CHARACTERS:,} characters"
    return Malformed(line, f"past the limit of {limits}, with aliases expanded", syntax=False)


@dataclass
class Node:
    # A scalar, a list of nodes, or for a section a tuple of (key node, value node) pairs.
    value: Any
    line: int
    # An unquoted scalar as typed: `10:00`, `007` and `no` are text where text is expected.
    text: str | None = None
    # Whether an alias points to this node, or to one inside it.
    lends: bool = False
    parent: "Node | None" = field(default=None, repr=False, compare=False)

    @property
    def is_section(self) -> bool:
        return isinstance(self.value, tuple)


def to_settings(
    root: Node, prefix: Key, source: Callable[[int], str], findings: Findings
) -> Settings:
    walk = _Walk(source, findings)
    walk.leaves(root, prefix, root.line)
    return walk.settings


class _Walk:
    def __init__(self, source: Callable[[int], str], findings: Findings) -> None:
        self.source, self.findings = source, findings
        self.settings: Settings = {}
        self.values = self.characters = 0

    def leaves(self, node: Node, key: Key, line: int) -> None:
        self._count(node, len(key))
        if node.is_section:
            entries = self._entries(node, key, len(key))
            for name, (at, child) in entries.items():
                self.leaves(child, (*key, name), at)
            if key and not entries:
                self.settings[key] = Setting({}, self.source(line))
            return
        value = self._plain(node, key, len(key)) if isinstance(node.value, list) else node.value
        self.settings[key] = Setting(value, self.source(line), text=node.text)

    def _plain(self, node: Node, key: Key, depth: int) -> Any:
        self._count(node, depth)
        if node.is_section:
            entries = self._entries(node, key, depth).items()
            return {name: self._plain(child, key, depth + 1) for name, (_, child) in entries}
        if isinstance(node.value, list):
            return [self._plain(item, key, depth + 1) for item in node.value]
        return node.value

    def _entries(self, section: Node, key: Key, depth: int) -> dict[str, tuple[int, Node]]:
        """Name -> (line, node). Own keys beat merged ones, and earlier merges beat later ones."""
        own: dict[str, tuple[int, Node]] = {}
        merged: dict[str, tuple[int, Node]] = {}
        for name_node, child in section.value:
            self._count(name_node, depth)
            name = name_node.value if name_node.text is None else name_node.text
            if not isinstance(name, str):
                raise Malformed(name_node.line, "a key must be a name, not a list or a section")
            if name_node.text == "<<":
                for base in child.value if isinstance(child.value, list) else [child]:
                    if not base.is_section:
                        raise Malformed(name_node.line, "`<<` takes a section, as in `<<: *base`")
                    self._count(base, depth + 1)
                    merged = self._entries(base, key, depth + 1) | merged
            elif name in own:
                line, first = own[name]
                self.findings.problems.append(
                    f"{self.source(name_node.line)}: {shorten(dotted((*key, name)), 120)} is "
                    f"given twice: {_summary(name, child)} here, {_summary(name, first)} on line "
                    f"{line}. Keep one."
                )
            else:
                own[name] = (name_node.line, child)
        return merged | own

    def _count(self, node: Node, depth: int) -> None:
        self.values += 1
        self.characters += len(node.value) if isinstance(node.value, str) else 0
        if depth > MAX_DEPTH:
            raise too_deep(node.line)
        if self.values > MAX_VALUES or self.characters > MAX_CHARACTERS:
            raise too_many(node.line)


def _summary(name: str, node: Node) -> str:
    if is_secret(name):
        return HIDDEN
    if isinstance(node.value, tuple | list):
        return "a section" if node.is_section else "a list"
    return show(node.value)
