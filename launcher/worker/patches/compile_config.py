"""DeepSpeed's CompileConfig forbids `enabled` and `backend` (since 0.14.4). This adds them."""

from typing import Any

from .seam import replaces


@replaces("deepspeed.runtime.config", "CompileConfig")
def with_enabled_and_backend(upstream: Any) -> Any:
    class CompileConfig(upstream):
        enabled: bool = False
        backend: str = "no"

    # Checkpoints may pickle it, and must load without us.
    CompileConfig.__module__, CompileConfig.__qualname__ = upstream.__module__, upstream.__name__
    return CompileConfig
