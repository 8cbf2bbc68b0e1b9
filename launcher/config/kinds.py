"""Telling our config, a DeepSpeed config and an accelerate config apart by their top-level keys."""

from collections.abc import Collection
from typing import Literal

from .findings import nearest
from .schema import Config

# Enough to recognise a file. Which keys are valid is for the installed DeepSpeed to say.
DEEPSPEED_MARKS = (
    "zero_optimization", "train_batch_size", "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps", "gradient_clipping", "optimizer", "scheduler", "fp16", "bf16",
    "bfloat16", "amp", "torch_autocast", "compile", "steps_per_print", "wall_clock_breakdown",
    "activation_checkpointing", "zero_allow_untested_optimizer", "tensor_parallel", "aio",
    "flops_profiler", "tensorboard", "wandb", "csv_monitor", "comms_logger", "data_types",
    "checkpoint", "prescale_gradients", "communication_data_type",
)  # fmt: skip
_ACCELERATE_MARKS = (
    "distributed_type", "compute_environment", "deepspeed_config", "dynamo_config",
    "num_processes", "num_machines", "machine_rank",
)  # fmt: skip
# accelerate has a mixed_precision too.
_OUR_MARKS = tuple(name for name in Config.model_fields if name != "mixed_precision")

Kind = Literal["mylaunch", "accelerate", "deepspeed"]
_MARKS: dict[Kind, tuple[str, ...]] = {
    "mylaunch": _OUR_MARKS,
    "accelerate": _ACCELERATE_MARKS,
    "deepspeed": DEEPSPEED_MARKS,
}


def kind_of(names: Collection[str]) -> Kind:
    """A file that is like none of the three is ours, so that its keys are refused by name."""
    if "distributed_type" in names or "compute_environment" in names:
        return "accelerate"
    for kind, marks in _MARKS.items():
        if any(name in marks for name in names):
            return kind
    for kind, marks in _MARKS.items():
        if any(nearest(name, marks, cutoff=0.8) for name in list(names)[:50]):
            return kind
    return "mylaunch"
