"""The JSON Schema for editors and the table of keys in the docs, both made from the models.

`make reference` writes them, and a test fails when they are out of date.
"""

import json
import re
import sys
from pathlib import Path
from typing import Any

from .own_keys import FIELDS, OPEN_SECTIONS, adapter, section_of
from .settings import AUTO, Key, dotted
from .wording import allowed

_TABLE = re.compile(r"(?s)(<!-- keys:.*?-->\n).*?(<!-- end of keys -->)")


def json_schema() -> str:
    root = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "mylaunch config"}
    schema: dict[str, Any] = root | _section(())
    schema["properties"]["$schema"] = {"type": "string"}
    return json.dumps(schema, indent=2) + "\n"


def _section(parent: Key) -> dict[str, Any]:
    properties = {key[-1]: _property(key) for key in FIELDS if key[:-1] == parent}
    return {"type": "object", "additionalProperties": False, "properties": properties}


def _property(key: Key) -> dict[str, Any]:
    field = FIELDS[key]
    if section_of(field):
        forms = [_section(key), *([{"type": "boolean"}] if key == ("tuning",) else [])]
    elif key in OPEN_SECTIONS:
        forms = [{"type": "object"}, *([{"type": "string"}] if key == ("deepspeed",) else [])]
    else:
        own = adapter(key).json_schema()
        forms = [form for form in own.get("anyOf", [own]) if form.get("const") != AUTO]
        forms = [form for form in forms if form.get("type") != "null"]
    # An editor that follows YAML 1.1 reads a bare `no` as false.
    unset = [None, AUTO, *([False] if any("no" in form.get("enum", ()) for form in forms) else [])]
    default = {} if section_of(field) else {"default": field.default}
    return {"description": field.description, **default, "anyOf": [*forms, {"enum": unset}]}


def key_table() -> str:
    rows = ["| Key | Takes | Default | Meaning |", "|---|---|---|---|"]
    for key, field in FIELDS.items():
        if section_of(field):
            takes, default = "a section", ""
        else:
            takes = allowed(adapter(key).json_schema()).removeprefix("one of ")
            unset = field.default in (None, {}, [])
            default = "" if unset else f"`{json.dumps(field.default).strip(chr(34))}`"
        rows.append(f"| `{dotted(key)}` | {takes} | {default} | {field.description} |")
    return "\n".join(rows) + "\n"


def generated(root: Path) -> dict[Path, str]:
    """What each generated file of the repository at `root` should hold."""
    page = root / "docs" / "config.md"
    text = _TABLE.sub(lambda found: found[1] + key_table() + found[2], page.read_text("utf-8"))
    return {root / "configs" / "mylaunch.schema.json": json_schema(), page: text}


if __name__ == "__main__":
    for path, content in generated(Path(sys.argv[1])).items():
        path.write_text(content, encoding="utf-8")
