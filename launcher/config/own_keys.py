"""Checking our own keys one by one against the schema, and putting their values in clean form."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Annotated, Any

from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from .findings import Findings, nearest
from .kinds import DEEPSPEED_MARKS
from .reading.yaml_text import plain_scalar
from .schema import Config, size_in_bytes
from .settings import AUTO, Key, Setting, Settings, as_text, dotted
from .wording import expectation

# Sections whose keys are not ours to know.
OPEN_SECTIONS = (("deepspeed",), ("slurm",), ("dynamo", "options"), ("launch", "env"))
_ENDPOINT = re.compile(r"(\[[0-9A-Fa-f:.%\w]+\]|[\w.-]+)(?::([0-9]{1,5}))?")


def section_of(field: FieldInfo) -> type[BaseModel] | None:
    model = field.annotation
    return model if isinstance(model, type) and issubclass(model, BaseModel) else None


def _walk(model: type[BaseModel], prefix: Key) -> Iterator[tuple[Key, FieldInfo]]:
    for name, field in model.model_fields.items():
        yield (*prefix, name), field
        if section := section_of(field):
            yield from _walk(section, (*prefix, name))


FIELDS = dict(_walk(Config, ()))


def clean(settings: Settings, findings: Findings) -> Settings:
    """Valid settings in their one spelling; the rest become problems. Unset ones are None."""
    cleaned: Settings = {}
    unknown: set[Key] = set()
    for key, setting in settings.items():
        if findings.full:
            break
        if key[0] == "deepspeed":
            cleaned[key] = setting
        elif any(key[: len(section)] == section != key for section in OPEN_SECTIONS):
            cleaned |= _in_open_section(key, setting, findings)
        elif key in FIELDS:
            cleaned |= _known(key, setting, findings)
        else:
            wrong = next(key[:n] for n in range(1, len(key) + 1) if key[:n] not in FIELDS)
            if wrong not in unknown:
                unknown.add(wrong)
                findings.refuse(key, setting, _unknown(wrong, key))
    return cleaned


@cache
def adapter(key: Key) -> TypeAdapter[Any]:
    field = FIELDS[key]
    kind: Any = Annotated[field.annotation, *field.metadata] if field.metadata else field.annotation
    return TypeAdapter(kind)


def _known(key: Key, setting: Setting, findings: Findings) -> Settings:
    value = setting.value
    if key == ("memory_budget",) and value not in (None, {}):
        return _memory_budget(key, setting, findings)
    if value in (None, {}) or (isinstance(value, str) and value.strip().lower() == AUTO):
        return {} if value == {} else {key: Setting(None, setting.source, setting.forced)}
    if key == ("tuning",) and str(value).lower() in ("true", "false"):
        off = Setting(False, setting.source, setting.forced)
        switches = [k for k, field in FIELDS.items() if k[0] == "tuning" and _is_switch(field)]
        on = str(value).lower() == "true"
        return {key: replace(off, value=None)} if on else dict.fromkeys(switches, off)
    if section_of(FIELDS[key]) or key in OPEN_SECTIONS:
        example = next((k[-1] for k in FIELDS if k[:-1] == key), "name")
        findings.refuse(key, setting, f"expected a section, as in `{key[-1]}: {{{example}: ...}}`.")
        return {}
    # A line of shell may hold commas, and is never a list.
    one_line = [[value]] if key == ("setup",) and isinstance(value, str) else []
    for spelling in one_line or _spellings(setting):
        try:
            value = adapter(key).validate_python(spelling)
        except ValidationError:
            continue
        # pydantic would take `true` for the number 1.
        if isinstance(spelling, bool) and not isinstance(value, bool):
            continue
        if advice := _unusable(key, value):
            findings.refuse(key, setting, advice)
            return {}
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        return {key: Setting(value, setting.source, setting.forced)}
    schema = adapter(key).json_schema() | {"examples": FIELDS[key].examples}
    advice = expectation(schema, as_text(setting))
    if key == ("dynamo", "backend") and "Did you mean" not in advice:
        advice += " accelerate cannot hold a backend that a script registers."
    findings.refuse(key, setting, advice)
    return {}


def _memory_budget(key: Key, setting: Setting, findings: Findings) -> Settings:
    """Here `auto` is a value of its own, and not the same as unset."""
    text = str(as_text(setting)).strip()
    if text.lower() in (AUTO, "no", "none", "off", "false", "null"):
        return {key: replace(setting, value=AUTO if text.lower() == AUTO else None)}
    # pydantic would take a bare number as bytes, and read only the start of "1,5GB" or "80%".
    if size := re.fullmatch(r"(\d{1,15}(?:\.\d{1,9})?) *([KMGT]i?)B?", text, re.I | re.A):
        clean = f"{size[1]}{size[2].capitalize()}B"
        if size_in_bytes(clean):
            return {key: replace(setting, value=clean)}
    findings.refuse(key, setting, "expected auto, or a size with its unit, such as 60GiB.")
    return {}


def _is_switch(field: FieldInfo) -> bool:
    return field.annotation in (bool, bool | None)


def _spellings(setting: Setting) -> Iterator[Any]:
    yield setting.value
    text = as_text(setting)
    if isinstance(text, str):
        yield text
        word = text.strip().lower()
        yield from (word, word.replace("_", "-"), word.replace("-", "_"))
        if word not in ("", "~", "null"):
            yield plain_scalar(word)
            yield [name.strip() for name in text.split(",")]
    if setting.value is False or str(text).lower() in ("none", "off", "false"):
        yield "no"


def _unusable(key: Key, value: Any) -> str | None:
    if isinstance(value, str) and "\0" in value:
        return "holds a NUL character. Remove it."
    if key == ("launch", "rdzv_endpoint"):
        match = _ENDPOINT.fullmatch(value)
        if not match or int(match[2] or 0) > 65535:
            return "expected HOST:PORT, such as node0:29500."
    return None


def _in_open_section(key: Key, setting: Setting, findings: Findings) -> Settings:
    value, text = setting.value, as_text(setting)
    if key[0] == "launch":
        # The value may be a secret, so no message shows it.
        hidden = Setting({}, setting.source)
        if len(key) > 3 or isinstance(value, list | dict) or "\0" in str(text):
            findings.refuse(key[:3], hidden, "a variable's value must be text. Put it in quotes.")
            return {}
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", key[2]):
            findings.refuse(key, hidden, "a variable's name takes only letters, digits and _.")
            return {}
        value = str(text)
    elif key[0] == "slurm":
        if len(key) > 2 or isinstance(value, dict):
            findings.refuse(key, setting, "an sbatch option takes one value, not a section.")
            return {}
        if type(value) in (int, float) and str(value) != text:
            value = text
    elif isinstance(value, str) and value.lower() in ("true", "false"):
        value = value.lower() == "true"
    return {key: Setting(value, setting.source, setting.forced)}


def _unknown(wrong: Key, key: Key) -> str:
    parent, name = wrong[:-1], wrong[-1]
    if parent and not section_of(FIELDS[parent]):
        return f"{dotted(parent)} takes one value, not a section. Check the indentation."
    opening = "unknown key." if wrong == key else f"{name[:60]} is an unknown key."
    siblings = [k[-1] for k in FIELDS if k[:-1] == parent]
    if name in DEEPSPEED_MARKS:
        return f"{opening} It belongs in the deepspeed section: deepspeed.{name}."
    if "." in name and name.split(".")[0] in siblings:
        return f"{opening} In a file, write each part of the name as a section of its own."
    elsewhere = {k[-1]: k for k in FIELDS if k[:-1] != parent}
    if match := nearest(name, siblings, cutoff=0.8):
        return f"{opening} Did you mean {dotted((*parent, match))}?"
    if match := nearest(name, elsewhere, cutoff=0.85):
        return f"{opening} Did you mean {dotted(elsewhere[match])}?"
    if match := nearest(name, siblings):
        return f"{opening} Did you mean {dotted((*parent, match))}?"
    if not parent and (match := nearest(name, DEEPSPEED_MARKS, cutoff=0.8)):
        return f"{opening} Did you mean deepspeed.{match}?"
    return f"{opening} The keys here are {', '.join(siblings)}."
