"""Run-time patches: one gap in torch, DeepSpeed, accelerate or transformers a file.

Importing a patch only declares its seams. `install` applies each seam when the script imports
the module that holds it, so the script keeps its own order of imports.
"""

import functools
import importlib
import importlib.util
import pkgutil
import sys
from types import ModuleType

import wrapt

from ...errors import Refusal
from .seam import SEAMS, Seam

PACKAGES = ("deepspeed", "accelerate", "transformers", "peft", "safetensors")


def declared() -> list[Seam]:
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    return SEAMS


@functools.cache
def install() -> None:
    wrapt.register_post_import_hook(_watch_modules, "torch")
    for package in PACKAGES:
        wrapt.register_post_import_hook(_catch_up, package)


def _watch_modules(torch: ModuleType) -> None:
    for seam in declared():
        module = sys.modules.get(seam.module)
        # The package that is importing torch is only half there. It catches up when it is done.
        if module is torch or not _half_there(module):
            wrapt.register_post_import_hook(seam.apply, seam.module)


def _catch_up(package: ModuleType) -> None:
    importlib.import_module("torch")
    for seam in declared():
        if seam.package == package.__name__ and seam.wanted:
            try:
                seam.require_module(package)
            except Refusal as refusal:
                seam.give_up(refusal)
            module = sys.modules.get(seam.module)
            if module is package or (module and not _half_there(module)):
                seam.apply(module)


def _half_there(module: ModuleType | None) -> bool:
    return module is not None and getattr(module.__spec__, "_initializing", False)


def check_seams() -> list[tuple[str, str | None]]:
    """Each patch, and what is wrong with its seams in the installed packages, if anything."""
    problems: dict[str, str | None] = {}
    for seam in declared():
        problems.setdefault(seam.patch, None)
        if importlib.util.find_spec(seam.package) is not None:
            try:
                seam.require_module(importlib.import_module(seam.package))
                seam.locate(importlib.import_module(seam.module))
            except Refusal as refusal:
                problems[seam.patch] = str(refusal)
    return sorted(problems.items())
