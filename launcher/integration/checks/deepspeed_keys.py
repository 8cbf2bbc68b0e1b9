"""Each key of a DeepSpeed config against the installed DeepSpeed.

A key that is close to a known one, or known in another section, is a mistake. Any other unknown
key is a warning, and is taken out if DeepSpeed would reject it.
"""

import re
from dataclasses import replace

from ...config.findings import Findings, misspelt, nearest
from ...config.precedence import combine
from ...config.settings import Key, Setting, Settings, dotted, nest
from . import deepspeed_params
from .deepspeed_layout import (
    Layout,
    field_name,
    is_section,
    layout,
    mentioned,
)
from .deepspeed_parser import why_removed
from .deepspeed_values import WrongValue, clean_value

_ZERO = ("zero_optimization",)
_OURS = (("compile", "enabled"), ("compile", "backend"))
# Other libraries' names for what DeepSpeed also has.
_SYNONYMS = {
    "learning_rate": "lr", "epsilon": "eps", "beta1": "betas", "beta2": "betas",
    "max_grad_norm": "gradient_clipping", "zero": "zero_optimization", "zero_stage": "stage",
    "warmup_steps": "warmup_num_steps",
}  # fmt: skip


def check_keys(settings: Settings, findings: Findings) -> Settings:
    checked: Settings = {}
    # Unknown key -> whether what is under it stays.
    strangers: dict[Key, bool] = {}
    for key, setting in settings.items():
        if key[0] != "deepspeed" or key[1:] in _OURS or setting.value is None:
            checked[key] = setting
        elif not findings.full:
            checked |= _check(key[1:], setting, settings, strangers, findings)
    return _one_spelling(checked, findings)


def _check(
    path: Key, setting: Setting, settings: Settings, strangers: dict[Key, bool], findings: Findings
) -> Settings:
    key = ("deepspeed", *path)
    for depth, name in enumerate(path):
        here, section = path[: depth + 1], _section(path[:depth], settings)
        if not section.keys:
            return {key: setting}
        if name not in section.keys:
            if here not in strangers:
                found = setting if here == path else Setting({}, setting.source)
                strangers[here] = _stranger(here, found, section, findings)
            if _turns_on(path[depth:], setting) and why_removed(nest({here: Setting({}, "")})):
                advice = "DeepSpeed has removed this feature. Take it out of the config."
                findings.refuse(key, setting, advice)
            return {key: _as_typed(setting)} if strangers[here] else {}
        if here != path and not _holds_keys(here, section):
            findings.refuse(key, setting, f"{name} takes one value, not a section.")
            return {}
    if not isinstance(setting.value, dict) and not _is_param(path) and is_section(path):
        if setting.explicit:
            inner = next(iter(layout(path).keys), "name")
            findings.refuse(key, setting, f'expected a section, as in {{"{inner}": ...}}.')
        return {}
    if not setting.explicit or setting.value == {}:
        return {key: setting}
    if path in (("optimizer", "type"), ("scheduler", "type")):
        return {key: setting} if _check_type(path, setting, findings) else {}
    try:
        return {key: replace(setting, value=clean_value(section, path[-1], setting), text=None)}
    except WrongValue as error:
        findings.refuse(key, setting, str(error))
        return {}


def _turns_on(path: Key, setting: Setting) -> bool:
    return setting.value is True and (len(path) == 1 or path[-1] == "enabled")


def _as_typed(setting: Setting) -> Setting:
    """A key of the script's own has no type to go by, so a reading must lose nothing."""
    loses = isinstance(setting.value, int | float) and not isinstance(setting.value, bool)
    if loses and isinstance(setting.text, str) and re.fullmatch(r"0\d+|\d+\.\d+0", setting.text):
        return replace(setting, value=setting.text, text=None)
    return setting


def _is_param(path: Key) -> bool:
    return path[:2] in (("optimizer", "params"), ("scheduler", "params")) and len(path) > 2


def _holds_keys(path: Key, section: Layout) -> bool:
    if not section.model:
        return not isinstance(section.keys[path[-1]], bool | int | float | str)
    annotation = section.model.model_fields[field_name(section.model, path[-1])].annotation
    return is_section(path) or any(word in str(annotation).lower() for word in ("dict", "any"))


def _section(path: Key, settings: Settings) -> Layout:
    if not _is_param((*path, "")):
        return layout(path)
    kind = settings.get(("deepspeed", path[0], "type"))
    if len(path) > 2 or not kind or not deepspeed_params.is_type(path[0], kind.value):
        return Layout()
    return deepspeed_params.params_layout(path[0], kind.value)


def _check_type(path: Key, setting: Setting, findings: Findings) -> bool:
    if deepspeed_params.is_type(path[0], setting.value):
        return True
    known = deepspeed_params.types(path[0])
    match = nearest(str(setting.value), known)
    advice = f"Did you mean {match}?" if match else f"Some that it has: {', '.join(known[:5])}."
    findings.refuse(("deepspeed", *path), setting, f"DeepSpeed has no such {path[0]}. {advice}")
    return False


def _stranger(path: Key, setting: Setting, section: Layout, findings: Findings) -> bool:
    """Report an unknown key, and say whether it stays."""
    key, name = ("deepspeed", *path), path[-1]
    if reason := why_removed(nest({path: Setting({}, "")})):
        findings.warn(key, setting, f"taken out. {reason}")
        return False
    # The parser reads some keys only in setups other than the one that it was asked in.
    if len(path) > 1 and not section.model and not section.strict and mentioned(name):
        return True
    if meant := _meant(path, section):
        advice = f"Did you mean {meant[-1]}?"
        if meant[:-1] != path[:-1]:
            advice = f"In a DeepSpeed config its place is {dotted(meant)}."
            advice = advice if meant[:-1] else f"Put {meant[0]} at the top of the DeepSpeed config."
        findings.refuse(key, setting, f"unknown key. {advice}")
        return False
    if not name.startswith(("_", "//", "#")) and name not in ("comment", "comments"):
        match = nearest(name, section.keys)
        fate = "so it is taken out" if section.strict else "and ignores it"
        hint = f" The nearest one is {match}." if match else ""
        findings.warn(key, setting, f"DeepSpeed does not know this key, {fate}.{hint}")
    return not section.strict


def _meant(path: Key, section: Layout) -> Key | None:
    name = path[-1]
    # Scripts keep settings of their own at the top level, under just such names.
    if section.strict or name.startswith("zero"):
        name = _SYNONYMS.get(name, name)
    if match := misspelt(name, section.keys):
        return (*path[:-1], match)
    zero = layout(_ZERO).keys
    if name in zero and len(path) <= 3 and path[:-1] != _ZERO and path[0] in (path[-1], *_ZERO):
        return (*_ZERO, name)
    if name in layout(()).keys and (path[0] in ("optimizer", *_ZERO) or len(path) == 2):
        return (name,)
    return None


def _one_spelling(settings: Settings, findings: Findings) -> Settings:
    """DeepSpeed takes `stage3_x` or `x`, and rejects a config that has both."""
    model = layout(_ZERO).model
    for name, info in model.model_fields.items() if model else ():
        short, long = ("deepspeed", *_ZERO, name), ("deepspeed", *_ZERO, info.alias or name)
        if short != long and short in settings and long in settings:
            settings = combine(settings, {long: settings[short]}, findings)
            del settings[short]
    return settings
