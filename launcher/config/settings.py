"""Values that remember where they came from, and the one rule by which two sources combine."""

import copy
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..errors import Refusal
from ..redaction import HIDDEN, holds_secret

AUTO = "auto"

# A tuple, since some keys hold dots themselves (`dynamo.options`: "triton.cudagraphs").
Key = tuple[str, ...]


@dataclass(frozen=True)
class Setting:
    value: Any
    source: str
    forced: bool = False  # from --set or a flag
    fallback: bool = False  # what a file means by leaving the key out; yields to any typed value
    # As it was typed, where `value` is a reading of it: 1.1 for "1.10". The key's type decides.
    text: Any = field(default=None, compare=False)

    @property
    def explicit(self) -> bool:
        return self.value is not None and self.value != AUTO

    def __str__(self) -> str:
        return f"{json.dumps(self.value, default=repr)} ({self.source})"


Settings = dict[Key, Setting]


def as_text(setting: Setting) -> Any:
    return setting.value if setting.text is None else setting.text


def shown(key: Key, setting: Setting) -> Setting:
    """For a message: `setting`, or a stand-in if it holds a secret."""
    return Setting(HIDDEN, setting.source) if holds_secret(key[-1], as_text(setting)) else setting


def dotted(key: Key) -> str:
    return ".".join(key)


def explicit(settings: Settings, key: Key) -> Any:
    """The value that somebody typed for `key`, or None."""
    setting = settings.get(key)
    return setting.value if setting and setting.explicit else None


def below(settings: Settings, *prefix: str) -> Settings:
    """The settings at and under `prefix`, with their whole keys."""
    return {key: setting for key, setting in settings.items() if key[: len(prefix)] == prefix}


def flatten(tree: Mapping[str, Any], source: str, prefix: Key = ()) -> Settings:
    """One setting for each leaf of `tree`. A list is a leaf; an empty section has none."""
    settings: Settings = {}
    for name, value in tree.items():
        key = (*prefix, str(name))
        if isinstance(value, Mapping):
            settings |= flatten(value, source, key)
        else:
            settings[key] = Setting(value, source)
    return settings


def nest(settings: Settings, prefix: Key = ()) -> dict[str, Any]:
    """The plain tree of the values below `prefix`. A section wins over a leaf of its name."""
    tree: dict[str, Any] = {}
    for key, setting in settings.items():
        if key[: len(prefix)] != prefix or key == prefix:
            continue
        branch = tree
        for name in key[len(prefix) : -1]:
            if not isinstance(branch.get(name), dict):
                branch[name] = {}
            branch = branch[name]
        if not isinstance(branch.get(key[-1]), dict):
            branch[key[-1]] = copy.deepcopy(setting.value)
    return tree


def merge(base: Settings, incoming: Settings) -> tuple[Settings, list[str]]:
    """Combine two sources, and return a line for each value that was overridden.

    A forced value beats everything, what is unset or `auto` yields, and two explicit values that
    differ are refused.
    """
    merged, overrides, conflicts = dict(base), [], []
    for key, new in incoming.items():
        old = merged.get(key)
        if old is None or (old.value is None and not old.forced):
            merged[key] = new
        elif new.forced or (new.explicit and (old.fallback or not old.explicit)):
            merged[key] = new
            if old.explicit and not old.fallback and old.value != new.value:
                overrides.append(f"{dotted(key)}: {shown(key, new)} overrides {shown(key, old)}")
        elif new.explicit and old.value != new.value:
            if old.forced:
                overrides.append(f"{dotted(key)}: {shown(key, old)} overrides {shown(key, new)}")
            else:
                conflicts.append(
                    f"{dotted(key)} has two values: {shown(key, old)} and {shown(key, new)}. "
                    f"Remove one, set it to auto, or choose with --set {dotted(key)}=VALUE."
                )
    if conflicts:
        raise Refusal(*conflicts)
    return merged, overrides
