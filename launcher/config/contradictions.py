"""Pairs of keys that contradict each other. One from --set wins; otherwise it is refused."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from .findings import Findings, show
from .settings import Key, Settings, below, dotted, explicit

_PRECISION = ("mixed_precision",)
_SWITCHES = {
    ("deepspeed", "bf16", "enabled"): "bf16",
    ("deepspeed", "fp16", "enabled"): "fp16",
}


def settle(settings: Settings, findings: Findings) -> Settings:
    settled = dict(settings)
    for first, second, why in list(_contradictions(settings)):
        if first not in settled or second not in settled:
            continue
        if settled[first].forced == settled[second].forced:
            other = settled[second]
            findings.refuse(
                first,
                settled[first],
                f"contradicts {dotted(second)} = {show(other.value)} ({other.source}). {why}",
            )
            continue
        winner, loser = (first, second) if settled[first].forced else (second, first)
        findings.notes.append(
            f"{dotted(winner)} = {settled[winner]} overrides {dotted(loser)} = {settled[loser]}"
        )
        old = settled.pop(loser)
        if loser in _SWITCHES:
            # Forced too, so that a script which reads the same DeepSpeed file is also overridden.
            settled[loser] = replace(settled[winner], value=not old.value)
    return settled


def _contradictions(settings: Settings) -> Iterator[tuple[Key, Key, str]]:
    def value(*key: str) -> Any:
        return explicit(settings, key)

    fp16 = ("deepspeed", "fp16", "enabled")
    for key, precision in _SWITCHES.items():
        if precision == "bf16" and value(*key) is True and value(*fp16) is True:
            yield fp16, key, "A job has one precision: turn one of them off."
        asked, enabled = value(*_PRECISION), value(*key)
        if asked and isinstance(enabled, bool) and enabled != (asked == precision):
            yield _PRECISION, key, "Set one of them to auto."

    if value("dynamo", "mode") not in (None, "default"):
        for option in (key for key in below(settings, "dynamo", "options") if len(key) > 2):
            yield ("dynamo", "mode"), option, "torch.compile takes a mode or options: remove one."

    for request in ("enabled", "deepcompile"):
        key = ("deepspeed", "compile", request)
        if value(*key) is True and value("dynamo", "backend") == "no":
            yield key, ("dynamo", "backend"), "Name a backend, or remove one of them."
        if value(*key) is True and value("dynamo", "disable") is True:
            yield key, ("dynamo", "disable"), "Remove one of them."
