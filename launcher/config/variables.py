"""The variables through which accelerate takes compile and precision settings."""

from collections.abc import Mapping

from . import own_keys
from .findings import Findings
from .settings import Setting, Settings

VARIABLES = {
    "ACCELERATE_DYNAMO_BACKEND": ("dynamo", "backend"),
    "ACCELERATE_DYNAMO_MODE": ("dynamo", "mode"),
    "ACCELERATE_DYNAMO_USE_FULLGRAPH": ("dynamo", "fullgraph"),
    "ACCELERATE_DYNAMO_USE_DYNAMIC": ("dynamo", "dynamic"),
    "ACCELERATE_DYNAMO_USE_REGIONAL_COMPILATION": ("dynamo", "use_regional_compilation"),
    "ACCELERATE_MIXED_PRECISION": ("mixed_precision",),
}


def environment_settings(environ: Mapping[str, str]) -> Settings:
    findings = Findings()
    settings = read_environment(environ, {}, findings)
    findings.raise_problems()
    return settings


def read_environment(
    environ: Mapping[str, str], settings: Settings, findings: Findings
) -> Settings:
    """What the ranks would find in their environment: `launch.env` over the caller's own."""
    found: Settings = {}
    for name, key in VARIABLES.items():
        if own := settings.get(("launch", "env", name)):
            found[key] = Setting(own.value, f"{own.source}, launch.env.{name}", own.forced)
        elif environ.get(name, "").strip():
            found[key] = Setting(environ[name], f"environment {name}")
    return {key: s for key, s in own_keys.clean(found, findings).items() if s.explicit}
