"""A file, the environment, --set and flags -> a Plan, or a refusal that lists every mistake."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from . import accelerate, deepspeed, machines, own_keys
from .contradictions import settle
from .findings import Findings, misspelt, shorten
from .kinds import DEEPSPEED_MARKS, kind_of
from .paths import locate
from .plan import Plan
from .precedence import combine, override
from .reading import read_file, read_value
from .settings import AUTO, Setting, Settings, as_text, below, explicit
from .variables import read_environment

_DEEPSPEED = ("deepspeed",)
_HOSTFILE = ("launch", "hostfile")
_USE_DEEPSPEED = ("launch", "use_deepspeed")
# Taken as typed: a role such as `node3:` would be a section in YAML.
_TEXT = [("launch", name) for name in ("role", "rdzv_id", "include", "exclude", "tee", "redirects")]
_FOLDERS = (("launch", "run_dir"), ("launch", "log_dir"), ("compile_cache",))


def load_plan(
    path: str | os.PathLike[str] | None,
    overrides: Iterable[str] = (),
    flags: Iterable[tuple[str, str, str]] = (),
    environ: Mapping[str, str] | None = None,
) -> Plan:
    """`overrides` are the KEY=VALUE of --set; `flags` are (flag, key, value)."""
    findings = Findings()
    settings = _load(path, overrides, flags, os.environ if environ is None else environ, findings)
    findings.raise_problems()
    return Plan(settings, tuple(dict.fromkeys(findings.notes)))


def _load(
    path: str | os.PathLike[str] | None,
    overrides: Iterable[str],
    flags: Iterable[tuple[str, str, str]],
    environ: Mapping[str, str],
    findings: Findings,
) -> Settings:
    """All that is valid. What is not goes into `findings`."""
    settings: Settings = {}
    with findings.collecting():
        settings = {} if path is None else _from_file(Path(os.path.expanduser(path)), findings)
    forced = [
        _from_command_line(source, key, text, findings)
        for source, key, text in (*_split(overrides, findings), *flags)
    ]
    variables = below(settings, "launch", "env")
    for values in forced:
        variables |= below(values, "launch", "env")
    settings = combine(settings, read_environment(environ, variables, findings), findings)
    for values in forced:
        settings = override(settings, values, findings)
    if path is None:
        settings = _without_a_file(settings) | settings
    return settle(machines.translate(settings, findings), findings)


def _without_a_file(settings: Settings) -> Settings:
    """What a command line means when it names no config."""
    if explicit(settings, _USE_DEEPSPEED):
        source = f"accelerate's default for {settings[_USE_DEEPSPEED].source}"
        has_file = any(not setting.forced for setting in below(settings, *_DEEPSPEED).values())
        return {} if has_file else {accelerate.STAGE: Setting(2, source, fallback=True)}
    compiles = explicit(settings, ("dynamo", "backend")) not in (None, "no")
    if compiles or below(settings, *_DEEPSPEED):
        return {}
    return {_USE_DEEPSPEED: Setting(False, "no config")}


def _from_file(path: Path, findings: Findings) -> Settings:
    document = read_file(path, findings)
    found = {key: setting for key, setting in document.settings.items() if key != ("$schema",)}
    kind = kind_of(dict.fromkeys(key[0] for key in found))
    if kind == "deepspeed":
        found = deepspeed.under_deepspeed(found)
    elif kind == "accelerate":
        found = accelerate.translate(found, path, findings)
    else:
        known = [*(key[0] for key in own_keys.FIELDS), *DEEPSPEED_MARKS]
        holders = {name for name in document.anchor_holders if not misspelt(name, known)}
        found = {key: setting for key, setting in found.items() if key[0] not in holders}
    return _given(_clean(found, path, findings, foreign=kind == "accelerate"))


def _from_command_line(source: str, name: str, text: str, findings: Findings) -> Settings:
    key = tuple(name.split("."))
    if key[:2] == ("dynamo", "options") and len(key) > 3:
        key = (*key[:2], ".".join(key[2:]))  # as in triton.cudagraphs
    found: Settings = {}
    with findings.collecting():
        if (key[:2] == ("launch", "env") and len(key) > 2) or (key in _TEXT and text != "null"):
            found = {key: Setting(text, source)}
        else:
            found = read_value(key, text, source, findings)
    found = {k: replace(setting, forced=True) for k, setting in found.items()}
    return _clean(found, None, findings, foreign=source != "--set")


def _clean(
    found: Settings, beside: Path | None, findings: Findings, *, foreign: bool = False
) -> Settings:
    theirs = below(found, "machines") if foreign else {}
    found = {key: setting for key, setting in found.items() if key not in theirs}
    settings = own_keys.clean(_with_deepspeed_file(found, beside, findings), findings)
    if (hostfile := settings.pop(_HOSTFILE, None)) is not None:
        place = locate(_HOSTFILE, hostfile, beside, findings) if hostfile.explicit else None
        settings[_HOSTFILE] = replace(hostfile, value=place and os.path.abspath(place))
    for key in _FOLDERS:
        if key in settings and settings[key].explicit:
            settings[key] = replace(settings[key], value=os.path.expanduser(settings[key].value))
    return deepspeed.clean(settings, findings) | machines.clean(theirs, findings)


def _with_deepspeed_file(found: Settings, beside: Path | None, findings: Findings) -> Settings:
    named = found.get(_DEEPSPEED)
    if named is None or named.value in (None, {}):
        return found
    rest = {key: setting for key, setting in found.items() if key != _DEEPSPEED}
    if as_text(named) == AUTO:
        return rest
    place = locate(_DEEPSPEED, named, beside, findings)
    inlined = deepspeed.read_deepspeed_file(place, findings) if place else {}
    # A path on the command line takes the place of the file's whole section.
    cleared = {_DEEPSPEED: Setting(None, named.source, forced=True)} if named.forced else {}
    return cleared | rest | inlined


def _given(settings: Settings) -> Settings:
    return {key: setting for key, setting in settings.items() if setting.value is not None}


def _split(overrides: Iterable[str], findings: Findings) -> list[tuple[str, str, str]]:
    parts = []
    for text in overrides:
        key, equals, value = text.partition("=")
        if equals and all(key.strip().split(".")):
            parts.append(("--set", key.strip(), value))
        else:
            findings.problems.append(
                f"--set {shorten(text, 80)}: expected KEY=VALUE, as in "
                "--set dynamo.backend=inductor."
            )
    return parts
