"""What the file, the environment and the script have asked for so far, in this process."""

import copy
import os
from dataclasses import dataclass, field
from typing import Any

from ..config.batches import SEQUENCE_GROUP, implied_accumulation
from ..config.deepspeed import script_settings
from ..config.environment import VARIABLES, environment_settings
from ..config.plan import Plan
from ..config.settings import Setting, Settings, flatten, merge
from ..config.tuning import Tuning
from ..errors import Refusal
from . import ranks
from .checks import check
from .origin import called_by_a_library, in_script
from .resolve import BACKEND, ENABLED, Resolved, resolve


def dynamo_settings(values: dict[str, Any], source: str) -> Settings:
    """Arguments of a TorchDynamoPlugin or of torch.compile, as settings."""
    values = {name: value for name, value in values.items() if value is not None}
    if "backend" in values:
        backend = getattr(values["backend"], "value", values["backend"])
        if not isinstance(backend, str):
            raise Refusal(
                f"{source} passes a function as the backend, which accelerate's "
                "TorchDynamoPlugin cannot hold. Name a backend, such as inductor."
            )
        values["backend"] = backend.lower()
    return flatten(values, source, ("dynamo",))


@dataclass
class ScriptPlugin:
    """A TorchDynamoPlugin of the script's. It stays live: a later change to a field counts."""

    plugin: Any
    typed: Settings
    seen: dict[str, Any]

    def settings(self) -> Settings:
        changed = {k: v for k, v in vars(self.plugin).items() if v != self.seen.get(k)}
        if changed:
            kept = {key: s for key, s in self.typed.items() if key[1] not in changed}
            self.typed = kept | dynamo_settings(changed, "set on the script's TorchDynamoPlugin")
            self.seen = copy.deepcopy(vars(self.plugin))
        return self.typed


@dataclass
class Session:
    plan: Plan
    # The plan's settings before the checks cleaned them.
    given: Settings
    requests: Settings = field(default_factory=dict)
    plugins: list[ScriptPlugin] = field(default_factory=list)
    # The block, and the call that fixed it.
    fixed: tuple[dict[str, Any], str] | None = None
    issued_blocks: list[dict[str, Any]] = field(default_factory=list)
    environment_at_start: dict[str, str] = field(default_factory=os.environ.copy)

    def watch(self, plugin: Any, typed: Settings) -> None:
        self.plugins.append(ScriptPlugin(plugin, typed, copy.deepcopy(vars(plugin))))
        if typed:
            self.resolve()

    def publish(self) -> None:
        """Write the resolved fields into the plugin that accelerate reads."""
        from accelerate.state import AcceleratorState

        live = AcceleratorState._shared_state.get("dynamo_plugin")
        for known in self.plugins:
            if known.plugin is live:
                known.seen = vars(self.resolve().plugin)
                vars(live).update(copy.deepcopy(known.seen))

    def request(self, settings: Settings) -> Resolved:
        """Take in something that the script set for the whole process."""
        resolved = self.resolve(settings)
        self.requests = merged(self.requests, settings)
        return resolved

    def read_parallelism(self, config: Any, call: str) -> None:
        """accelerate's ParallelismConfig says how many ranks share one batch."""
        if getattr(config, "sp_size", 1) > 1:
            size = Setting(str(config.sp_size), in_script(f"{call}(parallelism_config=)"), True)
            self.request({SEQUENCE_GROUP: size})

    def resolve(self, extra: Settings | None = None) -> Resolved:
        """Resolve all that is known, together with `extra`, which is not kept."""
        settings = self.plan.settings
        for layer in (
            self._environment_changes(),
            self.requests,
            *(p.settings() for p in self.plugins),
        ):
            settings = merged(settings, layer)
        settings = merged(settings, extra or {})
        if any(key[0] == "deepspeed" for key in extra or {}):
            settings = checked(settings)
        resolved = resolve(settings | implied_accumulation(settings, ranks.world_size()))
        for line in resolved.overrides:
            ranks.tell(line)
        self._hold_to_fixed(resolved)
        if resolved.block not in self.issued_blocks:
            self.issued_blocks.append(resolved.block)
        return resolved

    def read_config(self, config: Any, call: str) -> Settings:
        """A script's own DeepSpeed config. What it says of compile holds for the process."""
        if config is None:
            return {}
        if self.issued(config):
            if called_by_a_library():
                # TRL adds keys such as "zero_optimization.reduce_bucket_size", which do nothing.
                config = {name: value for name, value in config.items() if "." not in name}
            rest = {k: v for k, v in config["compile"].items() if k not in ("enabled", "backend")}
            config = {**config, "compile": rest}
        settings = script_settings(config, in_script(call))
        about_compile = {k: s for k, s in settings.items() if k[0] == "dynamo" or k == ENABLED}
        if about_compile:
            self.request(about_compile)
        return settings

    def issued(self, config: Any) -> bool:
        """Whether `config` is one of ours that a library hands back, with a block that we wrote."""
        block = config.get("compile") if isinstance(config, dict) else None
        return isinstance(block, dict) and any(
            known.items() <= block.items() for known in self.issued_blocks
        )

    def fix(self, resolved: Resolved, call: str) -> None:
        self.fixed = self.fixed or (resolved.block, in_script(call))

    def _environment_changes(self) -> Settings:
        """Variables that the script has set. The plan holds those that were set at the start."""
        start = self.environment_at_start
        return environment_settings(
            {
                name: os.getenv(name, "")
                for name in VARIABLES
                if os.getenv(name, "") != start.get(name, "")
            }
        )

    def _hold_to_fixed(self, resolved: Resolved) -> None:
        if self.fixed is None or resolved.block == self.fixed[0]:
            return
        block, call = self.fixed
        key = BACKEND if resolved.block["backend"] != block["backend"] else ("dynamo", "disable")
        wanted = resolved.settings[key]
        raise Refusal(
            f"dynamo.{key[1]} {wanted} comes too late: the compile block was fixed as {block} by "
            f"{call}. Start the job with --set dynamo.{key[1]}={str(wanted.value).lower()}."
        )


def checked(settings: Settings) -> Settings:
    settings, warnings = check(settings, world_size=ranks.world_size(), device=ranks.device_type())
    for warning in warnings:
        ranks.warn(warning)
    return settings


def merged(base: Settings, incoming: Settings) -> Settings:
    settings, overrides = merge(base, incoming)
    for line in overrides:
        ranks.tell(line)
    return settings


_current: Session | None = None


def start(plan: Plan) -> None:
    global _current
    _current = Session(plan, plan.settings)


def tuning() -> Tuning:
    return current().plan.config.tuning


def started() -> bool:
    return _current is not None


def current() -> Session:
    assert _current, "the patches are installed only after a session has started"
    return _current
