"""An accelerate config, of any release, in our keys."""

from dataclasses import replace
from pathlib import Path

from ..errors import Refusal
from . import deepspeed, machines
from .findings import Findings, about, nearest
from .paths import locate
from .precedence import combine
from .settings import Key, Setting, Settings, as_text, below, dotted

_ZERO = ("deepspeed", "zero_optimization")
STAGE = (*_ZERO, "stage")
# These are also the names of `accelerate launch`'s flags.
DEEPSPEED_KEYS = {
    "zero_stage": STAGE,
    "gradient_accumulation_steps": ("deepspeed", "gradient_accumulation_steps"),
    "gradient_clipping": ("deepspeed", "gradient_clipping"),
    "offload_optimizer_device": (*_ZERO, "offload_optimizer", "device"),
    "offload_optimizer_nvme_path": (*_ZERO, "offload_optimizer", "nvme_path"),
    "offload_param_device": (*_ZERO, "offload_param", "device"),
    "offload_param_nvme_path": (*_ZERO, "offload_param", "nvme_path"),
    "zero3_save_16bit_model": (*_ZERO, "stage3_gather_16bit_weights_on_model_save"),
    "zero3_init_flag": ("launch", "env", "ACCELERATE_DEEPSPEED_ZERO3_INIT"),
    "deepspeed_hostfile": ("launch", "hostfile"),
    "deepspeed_inclusion_filter": ("launch", "include"),
    "deepspeed_exclusion_filter": ("launch", "exclude"),
    "deepspeed_moe_layer_cls_names": ("launch", "env", "ACCELERATE_DEEPSPEED_MOE_LAYER_CLS_NAMES"),
}
_DYNAMO_KEYS = {
    "backend": "backend",
    "mode": "mode",
    "use_fullgraph": "fullgraph",
    "use_dynamic": "dynamic",
    "use_regional_compilation": "use_regional_compilation",
}
_KEYS: dict[Key, Key] = {
    ("mixed_precision",): ("mixed_precision",),
    ("dynamo_backend",): ("dynamo", "backend"),
    ("num_processes",): machines.TOTAL,
    ("num_machines",): machines.MACHINES,
    ("main_process_ip",): machines.ADDRESS,
    ("main_process_port",): machines.PORT,
    ("machine_rank",): ("launch", "node_rank"),
    ("rdzv_backend",): ("launch", "rdzv_backend"),
    ("gpu_ids",): ("launch", "env", "CUDA_VISIBLE_DEVICES"),
    ("debug",): ("launch", "env", "ACCELERATE_DEBUG_MODE"),
    ("enable_cpu_affinity",): ("launch", "env", "ACCELERATE_CPU_AFFINITY"),
    **{("deepspeed_config", name): key for name, key in DEEPSPEED_KEYS.items()},
    **{
        ("dynamo_config", prefix + name): ("dynamo", ours)
        for name, ours in _DYNAMO_KEYS.items()
        for prefix in ("", "dynamo_")
    },
}
_FILE = ("deepspeed_config", "deepspeed_config_file")
_READ_APART = {("distributed_type",), ("compute_environment",), ("fp16",), _FILE}
_UNUSED = (
    "main_training_function", "same_network", "use_cpu", "downcast_bf16",
    "tpu_name", "tpu_zone", "tpu_use_cluster", "tpu_use_sudo", "tpu_vm", "tpu_env", "commands",
    "command_file", "fsdp_config", "megatron_lm_config", "mpirun_config", "ipex_config",
    "fp8_config", "deepspeed_multinode_launcher",
)  # fmt: skip
_OTHER_JOBS = {"FSDP": "an FSDP job", "NO": "one process without DeepSpeed", "XLA": "a TPU job"}


def translate(found: Settings, path: Path, findings: Findings) -> Settings:
    _require_deepspeed(found, path)
    settings: Settings = {}
    unused: dict[str, None] = {}
    for key, setting in found.items():
        if setting.value in (None, {}, []) or key in _READ_APART or findings.full:
            continue
        if key in _KEYS:
            if not _is_off(key, setting):
                settings[_KEYS[key]] = setting
        elif key[0] == "parallelism_config":
            name = "PARALLELISM_CONFIG_" + key[-1].removeprefix("parallelism_config_").upper()
            settings["launch", "env", name] = Setting(str(as_text(setting)), setting.source)
            switch = ("launch", "env", "ACCELERATE_USE_PARALLELISM_CONFIG")
            settings.setdefault(switch, Setting("true", setting.source))
        elif advice := _mistake(key):
            findings.refuse(key, setting, advice)
        else:
            unused[
                dotted(key[:2]) if key[0] in ("deepspeed_config", "dynamo_config") else key[0]
            ] = None
    if unused:
        findings.notes.append(f"{path}: accelerate keys that are not used: {', '.join(unused)}")
    if ("fp16",) in found and found["fp16",].value is True:  # before mixed_precision existed
        settings.setdefault(("mixed_precision",), Setting("fp16", found["fp16",].source))
    return _with_deepspeed_file(settings, found, path, findings)


def _with_deepspeed_file(
    settings: Settings, found: Settings, path: Path, findings: Findings
) -> Settings:
    named = found.get(_FILE)
    if not named or str(named.value).lower() == "none":
        source = f"{path}, accelerate's default"
        return {STAGE: Setting(2, source, fallback=True), **settings}
    place = locate(_FILE, named, path, findings)
    from_file = deepspeed.read_deepspeed_file(place, findings) if place else {}
    own = deepspeed.clean(below(settings, "deepspeed"), findings)
    return settings | combine(from_file, own, findings)


def _is_off(key: Key, setting: Setting) -> bool:
    """Values that accelerate writes into every file, to say that nothing is asked for."""
    word = str(setting.value).lower()
    if key in (("debug",), ("enable_cpu_affinity",)):
        return word == "false"
    if key[-1] in ("zero3_init_flag", "rdzv_backend"):
        return word in ("true", "static")
    if key == ("dynamo_backend",):
        return word in ("no", "false")
    return word == ("all" if key == ("gpu_ids",) else "none") and key != ("mixed_precision",)


def _mistake(key: Key) -> str | None:
    nested = key[0] in ("deepspeed_config", "dynamo_config")
    if nested and len(key) == 1:
        return "expected a section of keys."
    parent, name = (key[:1], key[1]) if nested else ((), key[0])
    if name in _UNUSED:
        return None
    if (*parent, name) in _KEYS:
        return "expected one value, not a section."
    known = {k[len(parent)] for k in (*_KEYS, *_READ_APART) if k[: len(parent)] == parent}
    if match := nearest(name, [*sorted(known), *_UNUSED], cutoff=0.8):
        return f"unknown key. Did you mean {match}?"
    if not parent and name in ("dynamo", "deepspeed", "launch", "slurm", "tuning"):
        return f"an accelerate config has no {name} section. Give it with --set {name}.KEY=VALUE."
    return None


def _require_deepspeed(found: Settings, path: Path) -> None:
    place = found.get(("compute_environment",))
    if place and place.explicit and str(place.value).upper() != "LOCAL_MACHINE":
        advice = "only LOCAL_MACHINE jobs run here. Start this one with `accelerate launch`."
        raise Refusal(about(("compute_environment",), place, advice))
    kind = found.get(("distributed_type",))
    if not kind:
        if below(found, "deepspeed_config"):
            return
        raise Refusal(
            f"{path}: has accelerate's keys, but no distributed_type. Add "
            "`distributed_type: DEEPSPEED`, or use launch.nproc_per_node and launch.nnodes."
        )
    name = str(as_text(kind)).strip().upper()
    if name == "DEEPSPEED":
        return
    job = "a plain DDP job" if name.startswith("MULTI_") else _OTHER_JOBS.get(name, "another job")
    advice = (
        f"this file describes {job}, and mylaunch runs DeepSpeed. Start it with `accelerate "
        "launch`, or write `distributed_type: DEEPSPEED` and `deepspeed_config: {zero_stage: 3}`."
    )
    if nearest(name, ["DEEPSPEED"]):
        advice = "unknown kind of job. Did you mean DEEPSPEED?"
    raise Refusal(about(("distributed_type",), replace(kind, value=as_text(kind)), advice))
