"""JSON text -> tree, as leniently as DeepSpeed reads it: comments, trailing or missing commas."""

import json
import re
from typing import Any

from ...redaction import redact_line
from ..findings import shorten
from ..limits import MAX_DEPTH, MAX_VALUES
from .tree import Malformed, Node, too_deep, too_many
from .yaml_text import parse_yaml

_STRING = r""""(?:[^"\\\n]|\\.)*+"?|'[^'\n]*+'?"""
_COMMENT = r"(?<!:)//[^\n]*|#[^\n]*|/\*(?s:.*?)(?:\*/|\Z)"
_NOISE = re.compile(rf"({_STRING})|{_COMMENT}|[\t\xa0]")
_OPENING = re.compile(rf"(?:\s|{_COMMENT})*+\{{")
_NO_VALUE = re.compile(rf"{_STRING}|(:\s*+[,}}])")
_LINE_END = re.compile(r"\S *+\n")
_TRAILING_COMMA = re.compile(rf"({_STRING})|,(?=\s*+[}}\]])")


def looks_like_json(text: str) -> bool:
    return bool(_OPENING.match(text))


def parse_json(text: str) -> Node | None:
    # Blanking keeps every position, so that the lines in messages are the file's.
    text = _NOISE.sub(lambda found: found[1] or re.sub(r"[^\n]", " ", found[0]), text)
    if any(found[1] for found in _NO_VALUE.finditer(text)):
        raise _malformed(text)
    try:
        return parse_yaml(text)  # JSON is YAML, and that parser knows lines
    except Malformed as error:
        if not error.syntax:
            raise
    # hjson is slow, and counts nothing as it goes. A value ends at a comma or with its line.
    if max(text.count(","), len(_LINE_END.findall(text))) > MAX_VALUES:
        raise too_many(1)
    import hjson

    try:
        return _Locator(text).node(hjson.loads(text, object_pairs_hook=tuple), 0)
    except RecursionError:
        raise too_deep(1) from None
    except (ValueError, IndexError, OverflowError):
        raise _malformed(text) from None


class _Locator:
    """Gives lines to what hjson read, by finding its keys in the text in their order."""

    def __init__(self, text: str) -> None:
        self.text, self.position, self.line, self.count = text, 0, 1, 0

    def node(self, value: Any, depth: int) -> Node:
        line = self.line
        self.count += 1
        if depth > MAX_DEPTH:
            raise too_deep(line)
        if self.count > MAX_VALUES:
            raise too_many(line)
        if isinstance(value, tuple):
            value = tuple((self._key(name), self.node(child, depth + 1)) for name, child in value)
        elif isinstance(value, list):
            value = [self.node(item, depth + 1) for item in value]
        elif isinstance(value, str) and self._swallowed(value):
            raise _malformed(self.text)
        return Node(value, line)

    def _swallowed(self, value: str) -> bool:
        """hjson takes the rest of a line that it cannot read for a string without quotes."""
        suspect = value.endswith(",") or '":' in value
        return suspect and json.dumps(value, ensure_ascii=False) not in self.text

    def _key(self, name: str) -> Node:
        found = self.text.find(name, self.position, self.position + 4096)
        if found >= 0:
            self.line += self.text.count("\n", self.position, found + len(name))
            self.position = found + len(name)
        return Node(name, self.line)


def _malformed(text: str) -> Malformed:
    """The strict parser stops at the mistake itself, where a lenient one stumbles lines later."""
    try:
        json.loads(_TRAILING_COMMA.sub(lambda found: found[1] or " ", text.rstrip()))
    except json.JSONDecodeError as error:
        found = shorten(redact_line(text.split("\n")[error.lineno - 1].strip()), 60)
        if error.pos >= len(text.rstrip()):
            return Malformed(error.lineno, "the JSON ends too early. Close every { and [")
        return Malformed(
            error.lineno,
            f"not valid JSON at `{found}`: {error.msg.removesuffix(' at')} at column "
            f"{error.colno}. Check the quotes, commas and brackets here and a line above",
        )
    except (RecursionError, ValueError):
        pass
    return Malformed(1, "not valid JSON. Check the quotes, commas and brackets")
