"""train_batch_size = micro batch x accumulation steps x data-parallel ranks."""

import math

from .findings import Findings
from .settings import Key, Settings, dotted

TOTAL = ("deepspeed", "train_batch_size")
MICRO = ("deepspeed", "train_micro_batch_size_per_gpu")
ACCUMULATION = ("deepspeed", "gradient_accumulation_steps")
# The ranks of one such group share a batch.
_GROUPS = (
    ("deepspeed", "sequence_parallel_size"),
    ("deepspeed", "tensor_parallel", "autotp_size"),
    ("launch", "env", "PARALLELISM_CONFIG_SP_SIZE"),
)


def check_batches(settings: Settings, world_size: int | None, findings: Findings) -> None:
    sizes: dict[Key, int] = {}
    for key in (TOTAL, MICRO, ACCUMULATION):
        setting = settings.get(key)
        if setting and type(setting.value) is int and setting.value > 0:
            sizes[key] = setting.value
        elif setting and setting.explicit:
            findings.refuse(key, setting, "expected a whole number from 1, or auto.")
    ranks = _data_parallel_ranks(settings, world_size, findings)
    total = sizes.pop(TOTAL, None)
    product = math.prod(sizes.values()) * (ranks or 1)
    complete = len(sizes) == 2 and ranks is not None
    if total is None or (total == product if complete else total % product == 0):
        return
    factors = [f"{key[-1]} {settings[key]}" for key in sizes]
    if ranks:
        factors.append(f"{ranks} {'' if ranks == world_size else 'data-parallel '}ranks")
    findings.refuse(
        TOTAL,
        settings[TOTAL],
        f"{'is not' if complete else 'is not a multiple of'} {' x '.join(factors)}. "
        f"Set it to {product if complete else -(-total // product) * product}, or to auto.",
    )


def _data_parallel_ranks(
    settings: Settings, world_size: int | None, findings: Findings
) -> int | None:
    groups = {
        key: int(settings[key].value)
        for key in _GROUPS
        if key in settings and str(settings[key].value).isdecimal()
    }
    if world_size is None or not any(size > 1 for size in groups.values()):
        return world_size
    # Sequence parallelism may be given to both accelerate and DeepSpeed.
    sequence = max(groups.get(_GROUPS[0], 1), groups.get(_GROUPS[2], 1), 1)
    group = sequence * max(groups.get(_GROUPS[1], 1), 1)
    if world_size % group == 0:
        return world_size // group
    key = max(groups, key=groups.__getitem__)
    findings.problems.append(
        f"{settings[key].source}: {dotted(key)} = {groups[key]}: the job's {world_size} ranks do "
        f"not divide into groups of {group}. Change it, or --nproc-per-node."
    )
    return None
