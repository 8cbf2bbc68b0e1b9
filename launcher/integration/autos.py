"""What becomes of the `auto` values outside the compile block."""

from collections.abc import Collection, Iterator
from typing import Any

from ..config.settings import AUTO
from ..errors import Refusal

BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
ABSENT_MEANS_AUTO = (*BATCH_KEYS, "gradient_clipping")
SIZE_KEYS = (
    "zero_optimization.reduce_bucket_size",
    "zero_optimization.stage3_prefetch_bucket_size",
    "zero_optimization.stage3_param_persistence_threshold",
)

# For an `auto` that the script left. One that is not listed gets DeepSpeed's own default.
DEFAULTS: dict[str, Any] = {
    "gradient_clipping": 1.0,
    "bf16.enabled": False,
    "fp16.enabled": False,
    "optimizer.params.lr": 1e-3,
    "optimizer.params.betas": [0.9, 0.999],
    "optimizer.params.eps": 1e-8,
    "optimizer.params.weight_decay": 0.0,
    "scheduler.params.warmup_min_lr": 0.0,
    "zero_optimization.stage3_gather_16bit_weights_on_model_save": True,
}
NO_DEFAULT = "scheduler.params.total_num_steps"


def filler(name: str) -> str:
    """Who fills the `auto` at this dotted DeepSpeed key."""
    if name in SIZE_KEYS:
        return "mylaunch, from the model, when the engine is built"
    if name == "train_batch_size":
        return "micro batch x accumulation x ranks"
    if name in BATCH_KEYS:
        return "the script (Trainer arguments, or its Accelerator and DataLoader), else 1"
    if name == "gradient_clipping":
        return "the script's own clipping or the Trainer's max_grad_norm, else 1.0 if typed as auto"
    if name == "optimizer.params.lr":
        return "the script (Trainer arguments or DummyOptim)"
    if name == NO_DEFAULT:
        return "the script (Trainer arguments or DummyScheduler)"
    return f"the script, else {DEFAULTS.get(name, 'the default of DeepSpeed')}"


def _find(section: dict[str, Any], prefix: str = "") -> Iterator[tuple[dict[str, Any], str, str]]:
    for name, value in list(section.items()):
        if isinstance(value, dict):
            yield from _find(value, f"{prefix}{name}.")
        elif isinstance(value, str) and value == AUTO:
            yield section, name, prefix + name


def fill(config: dict[str, Any], *, leave: Collection[str] = ()) -> dict[str, Any]:
    """Give each `auto` its default, in place, and return the defaults that were used."""
    used = {}
    for section, name, key in _find(config):
        if key in leave:
            continue
        if key == NO_DEFAULT:
            raise Refusal(
                f"deepspeed.{key} is auto, and nothing in this script knows it. Write the number "
                f"of steps in the config, or pass --set deepspeed.{key}=N."
            )
        if key in DEFAULTS:
            section[name] = used[key] = DEFAULTS[key]
        else:
            del section[name]
    if not any(name in config for name in BATCH_KEYS[:2]):
        config["train_micro_batch_size_per_gpu"] = 1
    return used
