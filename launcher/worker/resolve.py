"""Settings -> a TorchDynamoPlugin -> a DeepSpeed config. The ranks and `explain` both run this."""

import inspect
from dataclasses import dataclass, fields
from typing import Any

from ..config.batches import ACCUMULATION
from ..config.contradictions import settle
from ..config.findings import Findings
from ..config.settings import AUTO, Key, Setting, Settings, below, dotted, explicit, merge, nest
from ..errors import Refusal
from . import autos

BACKEND: Key = ("dynamo", "backend")
REGIONAL: Key = ("dynamo", "use_regional_compilation")
PRECISION: Key = ("mixed_precision",)
STAGE: Key = ("deepspeed", "zero_optimization", "stage")
DEEPCOMPILE: Key = ("deepspeed", "compile", "deepcompile")
# As an input, True asks for compile and names no backend.
ENABLED: Key = ("deepspeed", "compile", "enabled")


@dataclass(frozen=True)
class Resolved:
    plugin: Any
    settings: Settings
    overrides: list[str]

    @property
    def dynamo(self) -> dict[str, Any]:
        return self.plugin.to_dict()

    @property
    def deepspeed(self) -> dict[str, Any]:
        return nest(self.settings, ("deepspeed",))

    @property
    def block(self) -> dict[str, Any]:
        return compile_block(self.plugin)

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


def resolve(settings: Settings) -> Resolved:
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

    plugin = _build_plugin(settings)
    for name, value in plugin.to_dict().items():
        key = ("dynamo", name)
        if not any(k[:2] == key and setting.explicit for k, setting in settings.items()):
            settings[key] = Setting(value, "default")
    for name, value in compile_block(plugin).items():
        settings["deepspeed", "compile", name] = Setting(value, "TorchDynamoPlugin")
    return Resolved(plugin, settings, findings.notes + overrides)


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


def _build_plugin(settings: Settings) -> Any:
    from accelerate.utils import TorchDynamoPlugin

    typed = nest({key: s for key, s in settings.items() if s.explicit}, ("dynamo",))
    known = {field.name for field in fields(TorchDynamoPlugin)}
    values = {"backend": "no"} | {name: value for name, value in typed.items() if name in known}
    plugin = object.__new__(TorchDynamoPlugin)
    try:
        # Unwrapped, or our own plugin would be taken for one that the script built.
        inspect.unwrap(TorchDynamoPlugin.__init__)(plugin, **values)
    except ValueError:
        raise Refusal(
            f"dynamo.backend {settings[BACKEND]} is not a backend that accelerate's "
            "TorchDynamoPlugin knows. Use inductor, aot_eager or no."
        ) from None
    return plugin
