"""Bytes -> settings with their lines, for YAML and JSON as people type and save them.

Nothing here knows our keys. Both readers stay within `config.limits`, and build only plain values.
"""

import re
from dataclasses import dataclass
from pathlib import Path

from ...errors import Refusal
from ..findings import Findings
from ..settings import Key, Settings
from .json_text import looks_like_json, parse_json
from .text import read_text
from .tree import Malformed, Node, to_settings
from .yaml_text import parse_yaml, plain_scalar

_TEMPLATE = re.compile(r"\{%.{0,200}?%\}|\{\{[^{}\n]{1,200}\}\}|\$\{[^{}\n]{1,200}\}")


@dataclass(frozen=True)
class Document:
    # One for each leaf, with "name:line" as its source. An empty section is a leaf.
    settings: Settings
    # The top-level keys that hold an anchor in use.
    anchor_holders: frozenset[str]


def read_file(path: Path, findings: Findings) -> Document:
    return read_document(read_text(path, findings), str(path), findings)


def read_document(text: str, name: str, findings: Findings, *, lines: bool = True) -> Document:
    try:
        root = parse_json(text) if looks_like_json(text) else parse_yaml(text)
        if root is None or root.value is None:
            raise Refusal(
                f"{name}: the config is empty. The smallest one is "
                "`deepspeed: {zero_optimization: {stage: 3}}`."
            )
        if not root.is_section:
            kind = "a list" if isinstance(root.value, list) else "plain text"
            raise Malformed(root.line, f"expected `key: value` lines or a JSON object, not {kind}")
        found = to_settings(root, (), lambda line: f"{name}:{line}" if lines else name, findings)
        return Document(found, frozenset(str(key.value) for key, node in root.value if node.lends))
    except Malformed as error:
        raise Refusal(_explain(error, text, name)) from None


def read_value(key: Key, text: str, source: str, findings: Findings) -> Settings:
    """The value of a --set: a list, a section or a quoted string as in YAML, else one word."""
    try:
        structured = text.lstrip().startswith(("[", "{", '"', "'"))
        root = (parse_yaml(text) if structured else None) or Node(plain_scalar(text), 1, text)
        return to_settings(root, key, lambda line: source, findings)
    except Malformed as error:
        raise Refusal(f"{source} {'.'.join(key)}: {error.cause}.") from None


def _explain(error: Malformed, text: str, name: str) -> str:
    placeholder = _TEMPLATE.search(text) if error.syntax else None
    if placeholder:
        line = text.count("\n", 0, placeholder.start()) + 1
        if abs(line - error.line) <= 1:
            return (
                f"{name}:{line}: this is an unfilled template: {placeholder[0]} stands where a "
                "value should. Fill it in, and pass the result."
            )
    return f"{name}:{error.line}: {error.cause}."
