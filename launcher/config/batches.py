"""train_batch_size = micro batch x accumulation steps x data-parallel ranks."""

import math

from .findings import Findings, about
from .settings import Key, Setting, Settings, dotted, explicit

TOTAL = ("deepspeed", "train_batch_size")
MICRO = ("deepspeed", "train_micro_batch_size_per_gpu")
ACCUMULATION = ("deepspeed", "gradient_accumulation_steps")
# The ranks of one such group share a batch. It may be given to both accelerate and DeepSpeed.
SEQUENCE_GROUP = ("launch", "env", "PARALLELISM_CONFIG_SP_SIZE")
_SEQUENCE_GROUPS = (("deepspeed", "sequence_parallel_size"), SEQUENCE_GROUP)
# These ranks share a batch too, but DeepSpeed counts each, unless the script passes it an `mpu`.
TENSOR_GROUP = ("deepspeed", "tensor_parallel", "autotp_size")


def implied_accumulation(settings: Settings, world_size: int) -> Settings:
    """DeepSpeed derives accumulation from the two batch sizes; accelerate would put in 1."""
    total, micro = explicit(settings, TOTAL), explicit(settings, MICRO)
    if explicit(settings, ACCUMULATION) or not (total and micro):
        return {}
    ranks = max(world_size // _group_size(settings, *_SEQUENCE_GROUPS), 1)
    count, rest = divmod(total, micro * ranks)
    source = f"implied by {settings[TOTAL].source}"
    return {} if rest else {ACCUMULATION: Setting(count, source)}


def check_batches(settings: Settings, world_size: int | None, findings: Findings) -> None:
    """Refuse the sizes that fit no job: a script may make a pipeline, or pass an `mpu`."""
    for key in (TOTAL, MICRO, ACCUMULATION):
        setting = settings.get(key)
        if setting and setting.explicit and not _size(setting):
            findings.refuse(key, setting, "expected a whole number from 1, or auto.")
    ranks = _data_parallel_ranks(settings, world_size, findings)
    if _size(settings.get(TOTAL)) and ranks and (tensor := _group_size(settings, TENSOR_GROUP)) > 1:
        findings.warn(
            TOTAL,
            settings[TOTAL],
            f"the {tensor} ranks of a tensor-parallel group share their samples, but DeepSpeed "
            "counts each of them here, unless the script passes it an mpu.",
        )
    fewer = [count for count in range(1, ranks or 0) if ranks and ranks % count == 0]
    if all(_misfit(settings, count, world_size) for count in fewer):
        findings.problems += filter(None, [_misfit(settings, ranks, world_size)])


def why_not_data_parallel(settings: Settings, world_size: int | None) -> str | None:
    """What is wrong with the sizes where only the config says which ranks share a batch."""
    ranks = _data_parallel_ranks(settings, world_size, Findings())
    tensor = _group_size(settings, TENSOR_GROUP)
    if ranks and tensor > 1 and not _misfit(settings, ranks // tensor, world_size):
        return None
    return _misfit(settings, ranks, world_size)


def _size(setting: Setting | None) -> int | None:
    return setting.value if setting and type(setting.value) is int and setting.value > 0 else None


def _misfit(settings: Settings, ranks: int | None, world_size: int | None) -> str | None:
    sizes = {key: size for key in (MICRO, ACCUMULATION) if (size := _size(settings.get(key)))}
    total, product = _size(settings.get(TOTAL)), math.prod(sizes.values()) * (ranks or 1)
    complete = len(sizes) == 2 and ranks is not None
    if total is None or (total == product if complete else total % product == 0):
        return None
    factors = [f"{key[-1]} {settings[key]}" for key in sizes]
    if ranks:
        factors.append(f"{ranks} {'' if ranks == world_size else 'data-parallel '}ranks")
    return about(
        TOTAL,
        settings[TOTAL],
        f"{'is not' if complete else 'is not a multiple of'} {' x '.join(factors)}. "
        f"Set it to {product if complete else -(-total // product) * product}, or to auto.",
    )


def _data_parallel_ranks(
    settings: Settings, world_size: int | None, findings: Findings
) -> int | None:
    if world_size is None:
        return None
    sequence = _group_size(settings, *_SEQUENCE_GROUPS)
    group = sequence * _group_size(settings, TENSOR_GROUP)
    if world_size % group == 0:
        return world_size // sequence
    key = max((*_SEQUENCE_GROUPS, TENSOR_GROUP), key=lambda key: _group_size(settings, key))
    findings.problems.append(
        f"{settings[key].source}: {dotted(key)} = {settings[key].value}: the job's {world_size} "
        f"ranks do not divide into groups of {group}. Change it, or --nproc-per-node."
    )
    return None


def _group_size(settings: Settings, *keys: Key) -> int:
    values = (str(explicit(settings, key)) for key in keys)
    return max([1, *(int(value) for value in values if value.isdecimal())])
