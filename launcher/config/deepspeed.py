"""A DeepSpeed config as settings: the cleaning that needs no DeepSpeed."""

import base64
import binascii
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..errors import Refusal
from . import own_keys
from .findings import Findings, shorten
from .kinds import kind_of
from .precedence import combine
from .reading import read_document, read_file
from .reading.json_text import looks_like_json
from .reading.text import decode
from .reading.yaml_text import plain_scalar
from .settings import AUTO, Key, Setting, Settings, as_text, flatten

COMPILE = ("deepspeed", "compile")
BACKEND = ("dynamo", "backend")
# `compile.enabled: true` asks for compile and names no backend, so it has no place in `dynamo`.
COMPILE_REQUEST = (*COMPILE, "enabled")

# Keys whose last word says that they hold text. For all others, DeepSpeed's types decide later.
_NAMES_TEXT = re.compile(
    r"(.*_)?((path|name|dir|tag|team|project|workspace|key|file|comment)s?|group)"
)
_PLACEHOLDER = re.compile(r"\$\w+|\$\{.+\}|\{\{.+\}\}|<[\w -]+>")


def script_settings(config: Mapping[str, Any] | str | os.PathLike[str], source: str) -> Settings:
    """A script's own DeepSpeed config, in any form that DeepSpeed takes, as clean settings."""
    findings = Findings()
    if isinstance(config, Mapping):
        found = flatten(config, source) | _empty_sections(config, source)
    elif not isinstance(config, str | os.PathLike):
        raise Refusal(f"{source}: expected a dict or a path, not {type(config).__name__}.")
    elif text := _inline_text(os.fspath(config)):
        found = read_document(text, source, findings, lines=False).settings
    else:
        try:
            found = read_file(Path(config), findings).settings
        except Refusal as refusal:
            raise Refusal(*(f"{source}: {problem}" for problem in refusal.problems)) from None
        found = {k: replace(s, source=f"{s.source}, {source}") for k, s in found.items()}
    settings = clean(under_deepspeed(found), findings)
    findings.raise_problems()
    return {key: setting for key, setting in settings.items() if setting.value is not None}


def read_deepspeed_file(path: Path, findings: Findings) -> Settings:
    """The settings of a file that another file, or a flag, names as its DeepSpeed config."""
    with findings.collecting():
        found = read_file(path, findings).settings
        names = {key[0] for key in found}
        if kind_of(names) == "accelerate" or names & {"deepspeed", "dynamo", "launch"}:
            raise Refusal(f"{path}: this is not a DeepSpeed config. Pass it to --config itself.")
        return under_deepspeed(found)
    return {}


def under_deepspeed(settings: Settings) -> Settings:
    return {("deepspeed", *key): setting for key, setting in settings.items()}


def clean(settings: Settings, findings: Findings) -> Settings:
    """Clean the DeepSpeed values, and hand the old compile keys to the dynamo section."""
    cleaned: Settings = {}
    old: Settings = {}
    for key, setting in settings.items():
        if key[0] != "deepspeed":
            cleaned[key] = setting
        elif key[:2] == COMPILE and key[2:3] in (("backend",), ("disable",), ("kwargs",)):
            old[key] = setting
        elif place := _our_place(key):
            findings.refuse(key, setting, f"this is not DeepSpeed's key, but ours: {place}.")
        elif isinstance(setting.value, str) and _PLACEHOLDER.fullmatch(setting.value):
            findings.refuse(key, setting, "this is an unfilled template. Fill in the value.")
        # At the top an empty section is as good as none. Further in, DeepSpeed may need it.
        elif not isinstance(setting.value, dict) or len(key) > 2:
            current, value = _current_form(key, _value(key, setting))
            typed = as_text(setting)
            is_a_reading = (
                current == key and value not in (typed, AUTO, None) and not isinstance(typed, tuple)
            )
            one = {current: replace(setting, value=value, text=typed if is_a_reading else None)}
            cleaned = combine(cleaned, one, findings) if current in cleaned else cleaned | one
    return _with_old_compile_keys(cleaned, old, findings)


def _our_place(key: Key) -> str | None:
    """The right place for a key of ours that was typed inside the DeepSpeed config."""
    if key[1:] in own_keys.FIELDS and key[1:] != ("mixed_precision",) and key[1] != "deepspeed":
        return f"take {key[1]} out of the deepspeed section"
    if key[:2] == COMPILE and len(key) > 2 and ("dynamo", key[2]) in own_keys.FIELDS:
        return f"write it as dynamo.{key[2]}"
    return None


def _current_form(key: Key, value: Any) -> tuple[Key, Any]:
    """Two old forms that DeepSpeed still reads, and that accelerate overlooks."""
    if key[1:2] == ("bfloat16",):
        return ("deepspeed", "bf16", *key[2:]), value
    if key[1:] == ("zero_optimization",) and isinstance(value, bool):
        return (*key, "stage"), int(value)
    return key, value


def _value(key: Key, setting: Setting) -> Any:
    if _NAMES_TEXT.fullmatch(key[-1]) and setting.value is not None:
        return as_text(setting)
    return _unquoted(setting.value)


def _unquoted(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_unquoted(item) if not isinstance(item, str) else _item(item) for item in value]
    if not isinstance(value, str):
        return value
    word = value.strip().lower()
    if word == AUTO:
        return AUTO
    meant = plain_scalar(value)
    return value if meant is None else meant


def _item(text: str) -> Any:
    # Lists also hold module names, and "0" is one.
    meant = plain_scalar(text)
    return meant if isinstance(meant, float) else text


def _with_old_compile_keys(settings: Settings, old: Settings, findings: Findings) -> Settings:
    moved: Settings = {}
    for key, setting in old.items():
        if key[2] != "kwargs":
            moved["dynamo", *key[2:]] = setting
        elif len(key) > 3:
            moved["dynamo", *key[3:]] = setting
        elif setting.explicit and setting.value != {}:
            findings.refuse(key, setting, "expected a section of torch.compile's arguments.")
    moved = own_keys.clean(moved, findings)
    request = settings.get(COMPILE_REQUEST)
    if request and request.value is not True:
        del settings[COMPILE_REQUEST]
        if request.value == 0:
            moved |= _turned_off(request, settings | moved, moved.get(BACKEND), findings)
        elif request.value == 1:
            settings[COMPILE_REQUEST] = replace(request, value=True)
        elif request.explicit:
            findings.refuse(COMPILE_REQUEST, request, "expected true, false or auto.")
    return combine(settings, {k: s for k, s in moved.items() if s.value is not None}, findings)


def _turned_off(
    request: Setting, known: Settings, named: Setting | None, findings: Findings
) -> Settings:
    """What `compile.enabled: false` says about the backend."""
    disable = known.get(("dynamo", "disable"))
    if disable and disable.value is True:  # off already, whatever the backend
        return {}
    if named and named.value not in (None, "no"):
        findings.warn((*COMPILE, "backend"), named, "not used, as compile.enabled is false.")
    return {BACKEND: replace(request, value="no", source=f"{request.source}, compile.enabled")}


def _empty_sections(section: Mapping[str, Any], source: str, prefix: Key = ()) -> Settings:
    found: Settings = {}
    for name, value in section.items():
        if isinstance(value, Mapping):
            key = (*prefix, str(name))
            found |= _empty_sections(value, source, key) if value else {key: Setting({}, source)}
    return found


def _inline_text(config: str) -> str | None:
    if os.path.exists(config):
        return None
    if looks_like_json(config):
        return config
    try:
        text = decode(base64.urlsafe_b64decode(config), shorten(config, 40), Findings())
    except (binascii.Error, ValueError, Refusal):
        return None
    return text if looks_like_json(text) else None
