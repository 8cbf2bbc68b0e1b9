"""A seam is one upstream name that a patch replaces, with what the patch needs of it.

A patch is a module whose functions carry seams. Importing it changes nothing: the list in
integration/patches.py says when each applies.
"""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import wrapt

from ..errors import Refusal
from . import ranks

Function = TypeVar("Function", bound=Callable[..., Any])
GOES_ON = "The job goes on without that patch, and may be slower."


@dataclass
class Seam:
    patch: str
    module: str
    name: str
    parameters: tuple[str, ...]
    replacement: Callable[[Any], Any]
    # True if only speed depends on it. Where it has moved, the job then goes on with a warning.
    optional: bool = False
    applied: bool = False

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    def require_module(self, package: Any) -> None:
        path = Path(package.__file__).parent.joinpath(*self.module.split(".")[1:])
        if not (path.is_dir() or path.with_suffix(".py").exists()):
            raise self._moved(f"it has no module {self.module}")

    def locate(self, module: ModuleType) -> tuple[Any, str]:
        *path, last = self.name.split(".")
        try:
            owner = functools.reduce(getattr, path, module)
            target = inspect.unwrap(getattr(owner, last))
        except AttributeError:
            raise self._moved(f"{self.module}.{self.name} is gone") from None
        if getattr(target, "__name__", None) == "wrapped_fn":  # DeepSpeed's nvtx decorator
            target = inspect.getclosurevars(target).nonlocals["func"]
        for parameter in self.parameters:
            if parameter not in inspect.signature(target).parameters:
                raise self._moved(f"{self.module}.{self.name} takes no `{parameter}`")
        return owner, last

    def apply(self, module: ModuleType) -> None:
        if self.applied:
            return
        try:
            owner, name = self.locate(module)
        except Refusal as refusal:
            self.give_up(refusal)
            return
        original = getattr(owner, name)
        patched = self.replacement(original)
        setattr(owner, name, patched)
        self.applied = True
        if owner is module:
            _rebind(name, original, patched)

    def give_up(self, refusal: Refusal) -> None:
        if not self.optional:
            raise refusal
        ranks.warn(f"{refusal} {GOES_ON}")

    def _moved(self, what: str) -> Refusal:
        return Refusal(
            f"{self.package} {metadata.version(self.package)} does not fit mylaunch's patch "
            f"`{self.patch}`: {what}. Install a {self.package} release that this mylaunch was "
            "tested with (see its README), or a newer mylaunch."
        )


def _rebind(name: str, original: Any, patched: Any) -> None:
    """Follow `from module import name`, also in the script. torch's own layers keep theirs."""
    for module_name, module in list(sys.modules.items()):
        is_torchs = f"{module_name}.".startswith("torch.") and ".distributed" not in module_name
        if not is_torchs and getattr(module, "__dict__", {}).get(name) is original:
            setattr(module, name, patched)


_declared: dict[str, list[Seam]] = {}


def seams_of(patch: ModuleType) -> list[Seam]:
    """In the order in which the module declares them."""
    return _declared.get(patch.__name__, [])


def is_applied(patch: str) -> bool:
    """For a feature that rests on an optional patch, which is named by its `__name__`."""
    return all(seam.applied for seam in _declared[patch])


def replaces(
    module: str, name: str, *parameters: str, optional: bool = False
) -> Callable[[Function], Function]:
    """Declare `function(original)` as what makes the replacement of `module.name`."""

    def declare(function: Function) -> Function:
        seam = Seam(
            function.__module__.partition(".")[2], module, name, parameters, function, optional
        )
        _declared.setdefault(function.__module__, []).append(seam)
        return function

    return declare


def wraps(
    module: str, name: str, *parameters: str, optional: bool = False
) -> Callable[[Function], Function]:
    """Declare `function(original, *args, **kwargs)` as the wrapper of `module.name`."""

    def declare(function: Function) -> Function:
        def wrap(original: Any) -> Any:
            @functools.wraps(original)
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                return function(original, *args, **kwargs)

            return wrapper

        wrap.__module__ = function.__module__
        replaces(module, name, *parameters, optional=optional)(wrap)
        return function

    return declare


def answers(patch: str, module: str, name: str, value: Any) -> None:
    """Declare that `module.name` only returns `value`. `patch` is the caller's `__name__`."""

    def answer(*_: Any, **__: Any) -> Any:
        return value

    answer.__module__ = patch
    wraps(module, name)(answer)


def apply_on_import(patch: ModuleType) -> None:
    for seam in seams_of(patch):
        wrapt.register_post_import_hook(seam.apply, seam.module)


def never_compiled(function: Function) -> Function:
    """Between two graphs, dynamo leaves this wrapper and all that it calls alone, at no cost."""
    import torch

    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(function.__code__, skip)
    return function


def bind(original: Any, *args: Any, **kwargs: Any) -> inspect.BoundArguments:
    """The arguments that the caller typed, by name, before the library fills in its defaults."""
    return inspect.signature(original).bind(*args, **kwargs)


@contextlib.contextmanager
def changed(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Give one object's attribute another value for a while."""
    is_its_own, before = name in vars(owner), getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if is_its_own or name not in vars(owner):
            setattr(owner, name, before)
        else:
            delattr(owner, name)
