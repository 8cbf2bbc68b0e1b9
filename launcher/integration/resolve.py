"""Settings -> a TorchDynamoPlugin -> a DeepSpeed config. The ranks and `explain` both run this."""

import copy
import inspect
from dataclasses import dataclass, fields
from typing import Any

import yaml

from ..config.batches import ACCUMULATION
from ..config.contradictions import settle
from ..config.findings import Findings
from ..config.settings import (
    AUTO,
    Key,
    Setting,
    Settings,
    below,
    dotted,
    explicit,
    merge,
    nest,
)
from ..errors import Refusal
from . import autos

BACKEND: Key = ("dynamo", "backend")
REGIONAL: Key = ("dynamo", "use_regional_compilation")
PRECISION: Key = ("mixed_precision",)
STAGE: Key = ("deepspeed", "zero_optimization", "stage")
DEEPCOMPILE: Key = ("deepspeed", "compile", "deepcompile")
# As an input, True asks for compile and names no backend.
ENABLED: Key = ("deepspeed", "compile", "enabled")


class IssuedBlock(dict[str, Any]):
    """The compile block of a config that we hand out. The class is its mark.

    Libraries copy that config, fill in their values and hand it back. `enabled` and `backend` are
    then the plugin's own answer, and no input.
    """

    def __init__(self, content: Any) -> None:
        super().__init__(content)
        self.as_issued = {name: self[name] for name in ("enabled", "backend")}

    @property
    def users_keys(self) -> dict[str, Any]:
        """The other keys, and either of ours if the script has changed it."""
        ours = self.as_issued.items()
        return {name: value for name, value in self.items() if (name, value) not in ours}

    def __deepcopy__(self, memo: Any) -> "IssuedBlock":
        twin = IssuedBlock(self.users_keys | self.as_issued)
        twin.update(copy.deepcopy(dict(self), memo))
        return twin

    def __reduce__(self) -> Any:
        return dict, (dict(self),)  # checkpoints hold the config, and must load without us


# Scripts write their config to a file, and this dumper takes no subclass by itself.
yaml.SafeDumper.add_representer(IssuedBlock, yaml.SafeDumper.represent_dict)


def is_issued(config: Any) -> bool:
    return isinstance(config, dict) and isinstance(config.get("compile"), IssuedBlock)


@dataclass(frozen=True)
class Resolved:
    # The plugin's fields, and the compile block that follows from them.
    dynamo: dict[str, Any]
    block: dict[str, Any]
    settings: Settings
    overrides: list[str]

    @property
    def deepspeed(self) -> dict[str, Any]:
        """A new copy each time."""
        config = nest(self.settings, ("deepspeed",))
        return config | {"compile": IssuedBlock(config["compile"])}

    @property
    def accumulation_is_implied(self) -> bool:
        """Then it holds only until the script says how many ranks share a batch."""
        return self.settings[ACCUMULATION].source.startswith("implied")

    @property
    def waiting(self) -> dict[str, str]:
        """Each `auto` that is left, and who fills it."""
        return {
            dotted(key): autos.filler(dotted(key[1:]))
            for key, setting in self.settings.items()
            if key[0] == "deepspeed" and setting.value == AUTO
        }


def compile_block(plugin: Any) -> dict[str, Any]:
    backend = plugin.to_dict()["backend"]
    return {"enabled": backend != "no" and not plugin.disable, "backend": backend}


def resolve(settings: Settings, plugin: Any = None) -> Resolved:
    """Set `plugin`, or a new one, from the settings, and derive the compile block from it."""
    plugin = blank_plugin() if plugin is None else plugin
    findings = Findings()
    settings = settle(settings, findings)
    findings.raise_problems()
    settings, overrides = merge(settings, _precision_switches(settings))
    for request in (ENABLED, DEEPCOMPILE):
        if explicit(settings, request) is True and not explicit(settings, BACKEND):
            source = f"default, as {settings[request].source} asks for compile"
            settings[BACKEND] = Setting("inductor", source)
    defaults: dict[Key, Any] = {
        REGIONAL: not explicit(settings, DEEPCOMPILE),
        STAGE: 0,
        **{("deepspeed", name): AUTO for name in autos.ABSENT_MEANS_AUTO},
    }
    for key, value in defaults.items():
        if key not in settings or (not settings[key].explicit and value != AUTO):
            settings[key] = Setting(value, "default")

    _set_plugin(plugin, settings)
    for name, value in plugin.to_dict().items():
        key = ("dynamo", name)
        if not any(k[:2] == key and setting.explicit for k, setting in settings.items()):
            settings[key] = Setting(value, "default")
    for name, value in compile_block(plugin).items():
        settings["deepspeed", "compile", name] = Setting(value, "TorchDynamoPlugin")
    return Resolved(plugin.to_dict(), compile_block(plugin), settings, findings.notes + overrides)


def _precision_switches(settings: Settings) -> Settings:
    """`mixed_precision` in DeepSpeed's spelling."""
    precision = explicit(settings, PRECISION)
    if precision not in ("no", "bf16", "fp16"):
        return {}
    given = settings[PRECISION]
    source = f"mixed_precision {precision}, {given.source}"
    switches: Settings = {
        ("deepspeed", dtype, "enabled"): Setting(precision == dtype, source, given.forced)
        for dtype in ("bf16", "fp16")
    }
    return switches | (auto_cast(settings, source) if precision == "fp16" else {})


def auto_cast(settings: Settings, source: str) -> Settings:
    """accelerate has DeepSpeed cast the inputs to fp16, unless the config has an fp16 section."""
    key = ("deepspeed", "fp16", "auto_cast")
    return {} if below(settings, *key[:2]) else {key: Setting(True, source, fallback=True)}


def blank_plugin() -> Any:
    from accelerate.utils import TorchDynamoPlugin

    return object.__new__(TorchDynamoPlugin)


def _set_plugin(plugin: Any, settings: Settings) -> None:
    typed = nest({key: s for key, s in settings.items() if s.explicit}, ("dynamo",))
    known = {field.name for field in fields(plugin)}
    values = {"backend": "no"} | {name: value for name, value in typed.items() if name in known}
    try:
        # Unwrapped, since our patch would take these values for inputs of the script.
        inspect.unwrap(type(plugin).__init__)(plugin, **values)
    except ValueError:
        raise Refusal(
            f"dynamo.backend {settings[BACKEND]} is not a backend that accelerate's "
            "TorchDynamoPlugin knows. Use inductor, aot_eager or no."
        ) from None
