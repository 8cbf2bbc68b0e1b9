"""A Plan is everything that the user set, checked; a Job adds the script to run."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from .schema import Config
from .settings import Setting, Settings, nest


def config_of(settings: Settings) -> Config:
    """The settings with their defaults. In our own keys, `auto` and null mean the default."""
    kept = {
        key: setting
        for key, setting in settings.items()
        if setting.explicit or key[0] in ("deepspeed", "slurm") or len(key) > 2
    }
    return Config.model_validate(nest(kept))


@dataclass(frozen=True)
class Plan:
    # Only what the user typed, in clean form: defaults are in `config`.
    settings: Settings
    # Overrides and warnings, for the front process to print once.
    notes: tuple[str, ...] = ()

    @cached_property
    def config(self) -> Config:
        return config_of(self.settings)

    def to_json(self) -> list[dict[str, Any]]:
        return [{"key": list(key), **vars(setting)} for key, setting in self.settings.items()]

    @classmethod
    def from_json(cls, rows: list[dict[str, Any]]) -> "Plan":
        fields = ({name: value for name, value in row.items() if name != "key"} for row in rows)
        return cls({tuple(r["key"]): Setting(**f) for r, f in zip(rows, fields, strict=True)})


@dataclass(frozen=True)
class Job:
    plan: Plan
    script: str
    arguments: tuple[str, ...] = ()
    is_module: bool = False

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "plan": self.plan.to_json()}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Job":
        plan = Plan.from_json(data["plan"])
        return cls(plan, data["script"], tuple(data["arguments"]), data["is_module"])
