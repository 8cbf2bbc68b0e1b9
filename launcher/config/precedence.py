"""Combine the file, the environment, --set and the flags, in that order of precedence."""

from ..errors import Refusal
from .findings import Findings
from .settings import Key, Setting, Settings, below, dotted, merge, shown


def combine(base: Settings, incoming: Settings, findings: Findings) -> Settings:
    """`merge`, going on after a conflict so that one pass lists every mistake."""
    merged = dict(base)
    for key, new in incoming.items():
        try:
            one, overrides = merge({key: merged[key]} if key in merged else {}, {key: new})
        except Refusal as conflict:
            findings.conflicts.setdefault(key, []).append((new, str(conflict)))
        else:
            merged |= one
            findings.notes += overrides
    return merged


def override(base: Settings, forced: Settings, findings: Findings) -> Settings:
    """Put in the values of --set or a flag. A null takes out the key, or the whole section."""
    merged = dict(base)
    for key, new in forced.items():
        covered = below(merged, *key) if new.value != {} else {}
        covered |= {key[:n]: merged[key[:n]] for n in range(1, len(key)) if key[:n] in merged}
        for old_key, old in covered.items():
            del merged[old_key]
            rivals = [rival for rival, _ in findings.conflicts.pop(old_key, ())]
            for loser in (old, *rivals):
                if loser.explicit and not loser.fallback and loser.value not in (new.value, {}):
                    findings.notes.append(overridden(old_key, new, loser))
        if new.value is not None:
            merged[key] = new
    return merged


def overridden(key: Key, new: Setting, old: Setting) -> str:
    if key[:2] == ("launch", "env"):  # may be secret
        return f"{dotted(key)}: {new.source} overrides {old.source}"
    new, old = shown(key, new), shown(key, old)
    if new.value is None:
        return f"{dotted(key)}: {new.source} unsets {old}"
    return f"{dotted(key)}: {new} overrides {old}"
