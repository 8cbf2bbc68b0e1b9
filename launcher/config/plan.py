"""A Plan is all that the user set, checked. A Job adds the script, and a Placement this node."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from ..redaction import holds_secret, secret_arguments
from .schema import Config
from .settings import Key, Setting, Settings, as_text, dotted, nest

NOT_STORED = "(not stored)"


def config_of(settings: Settings) -> Config:
    """The settings with their defaults. In most own keys, `auto` and null mean the default."""
    kept = {
        key: setting
        for key, setting in settings.items()
        if setting.explicit or key[0] in ("deepspeed", "slurm", "memory_budget") or len(key) > 2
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
        rows = [{"key": list(key), **vars(setting)} for key, setting in self.settings.items()]
        return [{n: v for n, v in row.items() if (n, v) != ("text", None)} for row in rows]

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
    # `script` is the path of an installed command, which may train in a child process.
    is_command: bool = False

    def __post_init__(self) -> None:
        self._secrets()  # so that this process knows them before it says anything

    def _secrets(self) -> tuple[list[int], list[Key]]:
        """The positions of the secret arguments, and the secret keys. Any variable may be one."""
        keys = [
            key
            for key, setting in self.plan.settings.items()
            if holds_secret(key[-1], as_text(setting)) or key[:2] == ("launch", "env")
        ]
        return secret_arguments(self.arguments), keys

    def without_secrets(self) -> tuple["Job", dict[str, Any]]:
        """The job as it may be stored, and the values that were taken out, by label."""
        positions, keys = self._secrets()
        values = {_label(n): self.arguments[n] for n in positions}
        values |= {_label(key): as_text(self.plan.settings[key]) for key in keys}
        return self.with_values(dict.fromkeys(values, NOT_STORED)), values

    def with_values(self, values: dict[str, Any]) -> "Job":
        """With other values at the labels that `without_secrets` gives."""
        settings = {
            key: replace(setting, value=values[_label(key)], text=None)
            if _label(key) in values
            else setting
            for key, setting in self.plan.settings.items()
        }
        arguments = tuple(values.get(_label(n), word) for n, word in enumerate(self.arguments))
        return replace(self, plan=Plan(settings), arguments=arguments)

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "plan": self.plan.to_json()}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Job":
        plan = Plan.from_json(data["plan"])
        return cls(
            plan,
            data["script"],
            tuple(data["arguments"]),
            data["is_module"],
            data.get("is_command", False),
        )


def _label(place: int | Key) -> str:
    return f"argument {place + 1}" if isinstance(place, int) else dotted(place)


@dataclass(frozen=True)
class Placement:
    """Where this node stands in its job. Every way of starting a job ends in one of these."""

    nproc_per_node: int
    nnodes: int = 1
    node_rank: int = 0
    # Where node 0 listens. None on a single node, which takes a free port on loopback.
    endpoint: tuple[str, int] | None = None
    # Host names by node rank, where the scheduler or a hostfile gives them.
    hosts: tuple[str, ...] = ()
    # With c10d: the node that has the endpoint's address is node 0, and numbers the others.
    is_unnumbered: bool = False
    # For the job's first line: the GPUs that this node can use, and where the counts came from.
    gpus: int = field(default=0, compare=False)
    source: str = field(default="", compare=False)

    @property
    def launchers_on_host(self) -> int:
        """More than one where each of a node's tasks has GPUs of its own."""
        return self.hosts.count(self.hosts[self.node_rank]) if self.hosts else 1
