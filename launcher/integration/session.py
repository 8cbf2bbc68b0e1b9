"""The inputs that this process has had so far, and the live TorchDynamoPlugin that they set."""

import copy
import functools
import os
from dataclasses import dataclass, field, replace
from typing import Any

from ..config.batches import SEQUENCE_GROUP, TOTAL, implied_accumulation, why_not_data_parallel
from ..config.deepspeed import script_settings
from ..config.plan import Plan
from ..config.schema import Tuning
from ..config.settings import AUTO, Setting, Settings, flatten, merge
from ..config.variables import VARIABLES, environment_settings
from ..errors import Refusal
from ..runtime import ranks
from ..runtime.callers import Scope, called_by_a_library, frames_outside_mylaunch, in_script
from ..step import job
from .checks import check
from .resolve import (
    BACKEND,
    DEEPCOMPILE,
    ENABLED,
    Resolved,
    blank_plugin,
    is_issued,
    resolve,
)

# Inside it a library repeats what we have read already, so arguments there are no new inputs.
library_repeats = Scope()
CLIPPING = ("deepspeed", "gradient_clipping")


@dataclass
class Session:
    plan: Plan
    # The plan's settings before the checks cleaned them.
    given: Settings
    # Whether our own agent watches this rank.
    supervised: bool = False
    # What the script has set for the whole process, and what it has set on the plugin.
    requests: Settings = field(default_factory=dict)
    plugin_inputs: Settings = field(default_factory=dict)
    # The compile block, and the call that fixed it.
    fixed: tuple[dict[str, Any], str] | None = None
    has_asked: bool = False
    has_an_engine_that_trains: bool = False
    # Whether a script's own config has `gradient_clipping: auto`.
    _types_auto_clipping: bool = False
    # By section of DeepSpeed's config: what the Trainer would have used without that section.
    trainers_choices: dict[str, list[str]] = field(default_factory=dict)
    environment_at_start: dict[str, str] = field(default_factory=os.environ.copy)
    # The plugin's fields as we last left them. A difference is an assignment of the script's.
    _plugin_fields: dict[str, Any] = field(default_factory=dict)

    @functools.cached_property
    def plugin(self) -> Any:
        return blank_plugin()

    @property
    def has_auto_clipping(self) -> bool:
        """A typed `auto` is 1.0 where the script does not clip, and an absent key is no limit."""
        return self._types_auto_clipping or _is_auto(self.plan.settings.get(CLIPPING))

    def make_live(self, plugin: Any) -> None:
        """Have `plugin` share the live one's fields, so that all plugins of a process are one."""
        self.resolve()
        plugin.__dict__ = vars(self.plugin)

    def request(self, settings: Settings) -> Resolved:
        """Take in something that the script has set for the whole process."""
        resolved = self.resolve(settings)
        self.requests = merged(self.requests, settings)
        return resolved

    def read_plugin_arguments(self, settings: Settings) -> None:
        if settings:
            self.resolve(settings)
            self.plugin_inputs = merged(self.plugin_inputs, settings)

    def read_parallelism(self, config: Any, call: str) -> None:
        """accelerate's ParallelismConfig says how many ranks share one batch."""
        if getattr(config, "sp_size", 1) > 1:
            source = in_script(f"{call}(parallelism_config=)")
            self.request({SEQUENCE_GROUP: Setting(str(config.sp_size), source, forced=True)})

    def read_config(self, config: Any, call: str) -> Settings:
        """A script's own DeepSpeed config. What it says of compile holds for the process."""
        if config is None:
            return {}
        if is_ours := is_issued(config):
            config = {**config, "compile": config["compile"].users_keys}
            if SEQUENCE_GROUP in self.requests | self.plan.settings:
                # transformers has counted each rank, though those of a group share a batch.
                config[TOTAL[1]] = AUTO
            if called_by_a_library():
                # TRL adds keys such as "zero_optimization.reduce_bucket_size", which do nothing.
                config = {name: value for name, value in config.items() if "." not in name}
        settings = script_settings(config, in_script(call))
        self._types_auto_clipping |= not is_ours and _is_auto(settings.get(CLIPPING))
        about_compile = {
            key: setting
            for key, setting in settings.items()
            if key[0] == "dynamo" or (key in (ENABLED, DEEPCOMPILE) and setting.value is True)
        }
        if about_compile:
            self.request(about_compile)
        return settings

    def for_a_further_model(self, own: Settings) -> Settings:
        """The job's config is for the first model that trains. Only --set beats another's own."""
        forced = {
            k: replace(s, forced=True) for k, s in own.items() if k[0] == "deepspeed" and s.explicit
        }
        by_set = {key: s for key, s in self.plan.settings.items() if s.forced and key in own}
        return own | forced | by_set

    def resolve(self, extra: Settings | None = None) -> Resolved:
        """Resolve all inputs, together with `extra`, which is not kept."""
        self._read_assignments()
        settings = self.plan.settings
        for layer in self._environment_changes(), self.requests, self.plugin_inputs, extra or {}:
            settings = merged(settings, layer)
        if any(key[0] == "deepspeed" for key in extra or {}):
            settings = checked(settings)
        try:
            implied = implied_accumulation(settings, ranks.world_size())
            resolved = resolve(settings | implied, self.plugin)
        finally:
            self._plugin_fields = copy.deepcopy(vars(self.plugin))
        for line in resolved.overrides:
            ranks.tell(line)
        self._refuse_another_block(resolved)
        return resolved

    def fix(self, resolved: Resolved, call: str) -> None:
        """The first `zero.Init` or engine fixes the compile block."""
        self.fixed = self.fixed or (resolved.block, in_script(call))

    def _read_assignments(self) -> None:
        fields = vars(self.plugin).items()
        changed = {name: value for name, value in fields if value != self._plugin_fields.get(name)}
        if changed:
            kept = {key: s for key, s in self.plugin_inputs.items() if key[1] not in changed}
            source = "set on the script's TorchDynamoPlugin"
            self.plugin_inputs = kept | dynamo_settings(changed, source)

    def _environment_changes(self) -> Settings:
        """Variables that the script has set. The plan holds those that were set at the start."""
        now = {name: os.getenv(name, "") for name in VARIABLES}
        start = self.environment_at_start
        return environment_settings(
            {n: text for n, text in now.items() if text != start.get(n, "")}
        )

    def _refuse_another_block(self, resolved: Resolved) -> None:
        if self.fixed is None or resolved.block == self.fixed[0]:
            return
        block, call = self.fixed
        key = BACKEND if resolved.block["backend"] != block["backend"] else ("dynamo", "disable")
        wanted = resolved.settings[key]
        raise Refusal(
            f"dynamo.{key[1]} {wanted} comes too late: the compile block was fixed as {block} by "
            f"{call}. Start the job with --set dynamo.{key[1]}={str(wanted.value).lower()}."
        )


def _is_auto(setting: Setting | None) -> bool:
    return setting is not None and setting.value == AUTO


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


def checked(settings: Settings) -> Settings:
    settings, warnings = check(settings, world_size=ranks.world_size(), device=ranks.device_type())
    # Lightning's own config has an `aio` section that its user cannot take out.
    callers = (str(frame.f_globals.get("__name__")) for frame in frames_outside_mylaunch())
    is_lightnings = any("lightning" in name.partition(".")[0] for name in callers)
    for warning in warnings:
        if not (is_lightnings and ".aio." in warning):
            ranks.warn(warning)
    return settings


def require_data_parallel(resolved: Resolved) -> None:
    """Once it is known that the script has no groups of its own that share a batch."""
    if problem := why_not_data_parallel(resolved.settings, ranks.world_size()):
        raise Refusal(problem)


def merged(base: Settings, incoming: Settings) -> Settings:
    settings, overrides = merge(base, incoming)
    for line in overrides:
        ranks.tell(line)
    return settings


_current: Session | None = None


def start(plan: Plan, *, supervised: bool = False) -> None:
    global _current
    _current = Session(plan, plan.settings, supervised)
    job.start(plan.config, lambda: current().resolve().dynamo)


def started() -> bool:
    return _current is not None


def current() -> Session:
    assert _current, "the patches are installed only after a session has started"
    return _current


def tuning() -> Tuning:
    return current().plan.config.tuning


def uses_deepspeed() -> bool:
    """Without a config, an Accelerator or Trainer has DeepSpeed only if the script asks for it."""
    session = current()
    session.has_asked |= os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true"
    return session.has_asked or session.plan.config.launch.use_deepspeed
