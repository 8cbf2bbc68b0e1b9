"""YAML text -> tree.

The tree is built from PyYAML's events and not by its loader. That gives lines, sees duplicate keys,
stops at the limits before the work is done, and has no way to build an object from a tag.
"""

import math
import re
from collections.abc import Iterator
from typing import Any

import yaml

from ...redaction import redact_line
from ..findings import shorten
from ..limits import MAX_DEPTH, MAX_VALUES
from .tree import Malformed, Node, too_deep, too_many

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_CORE = "tag:yaml.org,2002:"
_PLAIN_TAGS = {None, "!", *(_CORE + name for name in ("str", "map", "seq"))}
_SCALAR_TAGS = {_CORE + name for name in ("int", "float", "bool", "null")}
_SPACING = re.compile(r"(?m)(?:^|(?<=[:,-]))[ \xa0]++")
_INTEGER = re.compile(r"[-+]?[0-9]+(_[0-9]+)*")
_NUMBER = re.compile(r"[-+]?([0-9][0-9_]*(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_WORDS = {
    **dict.fromkeys(("", "~", "null")),
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
    **dict.fromkeys((".inf", "+.inf", "infinity"), math.inf),
}


def plain_scalar(text: str) -> Any:
    """What an unquoted word means. Unlike in YAML 1.1, `5e8` is a number and `10:00` is text."""
    word = text.strip().lower()
    if word in _WORDS:
        return _WORDS[word]
    if len(word) > 64:
        return text
    if _INTEGER.fullmatch(word):
        return int(word)
    if _NUMBER.fullmatch(word):
        number = float(word.replace("_", ""))
        return int(number) if "e" in word and number.is_integer() else number
    return text


def parse_yaml(text: str) -> Node | None:
    # Text that was copied from a web page has no-break spaces for its spaces.
    text = _SPACING.sub(lambda found: found[0].replace("\xa0", " "), text)
    events = yaml.parse(text, Loader=_LOADER)
    builder = _Builder(events)
    root = None
    try:
        for event in events:
            if isinstance(event, yaml.NodeEvent):
                node = builder.build(event, 0)
                if root and node.value is not None:
                    raise Malformed(node.line, "a second document starts here. Remove the `---`")
                root = root or (node if node.value is not None else None)
    except yaml.MarkedYAMLError as error:
        raise _malformed(error, text) from None
    except (yaml.YAMLError, ValueError) as error:
        raise Malformed(1, f"not valid YAML: {str(error).splitlines()[0]}") from None
    return root


class _Builder:
    def __init__(self, events: Iterator[Any]) -> None:
        self.events = events
        self.anchors: dict[str, Node] = {}
        self.count = 0

    def build(self, event: Any, depth: int) -> Node:
        line = event.start_mark.line + 1
        self.count += 1
        if depth > MAX_DEPTH:
            raise too_deep(line)
        if self.count > MAX_VALUES:
            raise too_many(line)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise Malformed(line, f"*{event.anchor} needs a complete &{event.anchor} above it")
            lender: Node | None = self.anchors[str(event.anchor)]
            while lender:
                lender.lends, lender = True, lender.parent
            return self.anchors[str(event.anchor)]
        if event.tag not in _PLAIN_TAGS | _SCALAR_TAGS:
            tag = shorten(event.tag.replace(_CORE, "!!"), 60)
            raise Malformed(line, f"the tag {tag} is not read: write a plain value", syntax=False)
        if not isinstance(event, yaml.ScalarEvent):
            node = self._collection(event, line, depth)
        elif event.tag in _SCALAR_TAGS or (event.tag is None and not event.style):
            node = Node(plain_scalar(event.value), line, event.value)
        else:
            node = Node(event.value, line)
        if event.anchor:
            self.anchors[event.anchor] = node
        return node

    def _collection(self, start: Any, line: int, depth: int) -> Node:
        items = []
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            items.append(self.build(event, depth + 1))
        is_list = isinstance(start, yaml.SequenceStartEvent)
        node = Node(items if is_list else tuple(zip(items[::2], items[1::2], strict=True)), line)
        for item in items:
            item.parent = item.parent or node
        return node


def _malformed(error: yaml.MarkedYAMLError, text: str) -> Malformed:
    lines = text.split("\n")
    marks = [mark for mark in (error.problem_mark, error.context_mark) if mark]
    numbers = [min(mark.line + 1, len(text.rstrip().split("\n"))) for mark in marks] or [1]
    if "nesting depth" in str(error.problem):  # the scanner reads ahead of our own limit
        return too_deep(numbers[0])
    for number in numbers:
        if re.match(r" *\t", lines[number - 1]):
            return Malformed(number, "this line is indented with a tab. YAML needs spaces")
    context = error.context or ""
    if "simple key" in context:
        number, advice = numbers[-1], "Write `key: value`, with a space after the colon"
    elif "flow" in context or "quoted" in context:
        number, advice = numbers[-1], "Close the bracket or quote that opens here"
    else:
        number, advice = numbers[0], "Check the indentation, and the colon here and a line above"
    found = shorten(redact_line(lines[number - 1].strip()), 60)
    return Malformed(number, f"not valid YAML at `{found}`: {error.problem}. {advice}")
