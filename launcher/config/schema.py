"""Our own keys, with their types and defaults."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from .tuning import Tuning


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Dynamo(Section):
    backend: str | None = None
    mode: str | None = None
    fullgraph: bool | None = None
    dynamic: bool | None = None
    options: dict[str, Any] | None = None
    disable: bool | None = None
    use_regional_compilation: bool | None = None


class Launch(Section):
    nproc_per_node: int | Literal["auto"] = "auto"
    nnodes: int | Literal["auto"] = "auto"
    node_rank: int | Literal["auto"] = "auto"
    rdzv_endpoint: str | None = None
    hostfile: str | None = None
    run_dir: str | None = None
    local_rank_argument: bool = False
    max_restarts: int = 0
    max_requeues: int = 0
    timeout: float = 1800
    join_timeout: float = 600
    grace: float = 120
    env: dict[str, str] = {}


class Config(Section):
    dynamo: Dynamo = Dynamo()
    compiled_autograd: bool = False
    compile_cache: str | None = None
    mixed_precision: Literal["auto", "no", "bf16", "fp16"] = "auto"
    deepspeed: dict[str, Any] = {}
    tuning: Tuning = Tuning()
    launch: Launch = Launch()
    slurm: dict[str, Any] = {}
