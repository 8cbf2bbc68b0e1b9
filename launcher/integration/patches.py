"""All patches, and when each applies. No upstream name is in two of them.

A seam is applied when the script imports the module that holds it, so the script keeps its own
order of imports. The patches that only an engine needs wait for the first `zero.Init` or engine.
"""

import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType

import wrapt

from ..errors import Refusal
from ..runtime import ranks
from ..runtime.seams import GOES_ON, Seam, seams_of
from . import session

Condition = Callable[[], bool]


def tuning(key: str) -> Condition:
    return lambda: bool(getattr(session.tuning(), key))


def has_budget() -> bool:
    return session.current().plan.config.memory_budget is not None


def on_gpu() -> bool:
    return not ranks.on_cpu()


def supervised() -> bool:
    """Under another launcher nothing of ours would end a job that hangs."""
    return session.current().supervised


# A patch applies if all of its conditions hold.
FROM_THE_START: dict[str, list[Condition]] = {
    "supervision.in_rank.timeouts": [supervised],
    "supervision.in_rank.op_locks": [],
    "runs.compiles": [],
    "runs.coverage": [],
    "runs.phases": [],
    "compile.damaged_cache": [],
    "compile.alignment": [on_gpu],
    "compile.autograd": [],
    "compile.changed_inputs": [],
    "compile.checkpointing": [],
    "compile.collected_outputs": [],
    "compile.flash_attention": [],
    "compile.graph_breaks": [],
    "compile.loss": [tuning("loss")],
    "compile.random_ops": [],
    "compile.settings": [],
    "compile.zero_linear": [],
    "tuning.instruction_sets": [tuning("instruction_sets"), ranks.on_cpu],
    "tuning.shared_memory": [tuning("collectives"), ranks.on_cpu],
    "sharding.borrowed": [],
    "sharding.gathering": [],
    "sharding.nested": [],
    "sharding.reducing": [],
    "sharding.probing": [],
    "tensors.safe_accessors": [],
    "checkpoints.atomic": [],
    "checkpoints.state_folder": [],
    "checkpoints.schedules": [],
    "checkpoints.saving": [],
    "checkpoints.pretrained": [],
    "checkpoints.adapters": [],
    "checkpoints.preemption": [],
    "checkpoints.placeholders": [],
    "tensors.big_modeling": [],
    "tensors.shard_writes": [],
    "tensors.side_stream": [on_gpu],
    "checkpoints.loading": [],
    "checkpoints.own_part": [],
    "checkpoints.quantized": [],
    "checkpoints.progress": [],
    "checkpoints.model_only": [],
    "checkpoints.dataloader_rng": [],
    "integration.plugins": [],
    "integration.accelerator": [],
    "integration.dummies": [],
    "libraries.cpu_ranks": [ranks.on_cpu],
    "libraries.device": [],
    "integration.building": [],
    "libraries.diffusers_ema": [],
    "libraries.launchers": [],
    "integration.trainer": [],
    "integration.trainer_engine": [],
    "integration.typed_arguments": [],
    "libraries.ulysses": [],
    "integration.zero_init": [],
    "integration.nested_init": [],
    "integration.engine": [],
    "integration.compiling": [],
    "integration.script_compile": [],
    "step.optimizer_choice": [],
    "step.engine_hooks": [],
    "step.accelerate_hooks": [],
    "step.without_an_engine": [],
    "step.checkpoint_hooks": [],
}
# These change torch itself, which a job without an engine must find as it is.
WITH_AN_ENGINE: dict[str, list[Condition]] = {
    "step.autograd_hooks": [],
    "step.clipping": [],
    "tensors.gradient_access": [],
    "tensors.guard": [],
    "checkpoints.state_dicts": [],
    "checkpoints.pickling": [],
}
# Only speed depends on these. If a seam of one has moved, all of that one is left out.
OPTIONAL: dict[str, list[Condition]] = {
    "sharding.leaves": [tuning("blocks")],
    "sharding.shortcuts": [tuning("blocks")],
    "sharding.gloo": [tuning("collectives"), ranks.on_cpu],
    "sharding.direct_reduce": [tuning("collectives")],
    "sharding.keeping": [has_budget],
    "tuning.optimizer": [tuning("optimizer")],
}
PATCHES = FROM_THE_START | WITH_AN_ENGINE | OPTIONAL
# For maintainers: names of patches to leave out, to see whether their tests still need them.
LEAVE_OUT = "WITHOUT_MYLAUNCH_PATCHES"
PACKAGES = ("deepspeed", "accelerate", "transformers", "peft", "safetensors")


def applies(patch: str) -> bool:
    left_out = os.environ.get(LEAVE_OUT, "").split(",")
    return patch not in left_out and all(holds() for holds in PATCHES[patch])


def seams(patches: Iterable[str] = PATCHES) -> Iterator[Seam]:
    for patch in patches:
        yield from seams_of(importlib.import_module(f"..{patch}", __package__))


@functools.cache
def install() -> None:
    """The patches import torch, so they are loaded only once the script has imported it."""
    wrapt.register_post_import_hook(_watch_modules, "torch")
    for package in PACKAGES:
        wrapt.register_post_import_hook(_catch_up, package)


@functools.cache
def apply_the_rest() -> None:
    """Before the first `zero.Init` or engine."""
    for seam in seams(WITH_AN_ENGINE):
        wrapt.register_post_import_hook(functools.partial(_apply, seam), seam.module)
    for patch in filter(applies, OPTIONAL):
        try:
            modules = [_located(seam) for seam in seams([patch])]
        except Refusal as refusal:
            ranks.warn(f"{refusal} {GOES_ON}")
            continue
        for seam, module in zip(seams([patch]), modules, strict=True):
            seam.apply(module)


def _located(seam: Seam) -> ModuleType:
    seam.require_module(importlib.import_module(seam.package))
    seam.locate(module := importlib.import_module(seam.module))
    return module


def _apply(seam: Seam, module: ModuleType) -> None:
    if applies(seam.patch):
        seam.apply(module)


def _watch_modules(torch: ModuleType) -> None:
    for seam in seams(FROM_THE_START):
        module = sys.modules.get(seam.module)
        # The package that imports torch is still being imported. `_catch_up` sees to it afterwards.
        if module is torch or not _is_being_imported(module):
            wrapt.register_post_import_hook(functools.partial(_apply, seam), seam.module)


def _catch_up(package: ModuleType) -> None:
    importlib.import_module("torch")
    for seam in seams(FROM_THE_START):
        if seam.package == package.__name__ and applies(seam.patch):
            try:
                seam.require_module(package)
            except Refusal as refusal:
                seam.give_up(refusal)
            module = sys.modules.get(seam.module)
            if module is package or (module and not _is_being_imported(module)):
                seam.apply(module)


def _is_being_imported(module: ModuleType | None) -> bool:
    return module is not None and getattr(module.__spec__, "_initializing", False)


def check_seams() -> list[tuple[str, str | None]]:
    """Each patch, and what is wrong with its seams in the installed packages, if anything."""
    problems: dict[str, str | None] = dict.fromkeys(PATCHES)
    for seam in seams():
        if importlib.util.find_spec(seam.package) is not None:
            try:
                _located(seam)
            except Refusal as refusal:
                problems[seam.patch] = str(refusal)
    return list(problems.items())
