"""Which keys the installed DeepSpeed knows, found by asking it.

DeepSpeed has no one schema. Some sections are pydantic models, which name themselves in the error
for a key that they don't have. The others are read with `dict.get`, so the parser is given a dict
that notes each key it is asked for, with the default.
"""

import inspect
import re
import typing
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import deepspeed
from deepspeed.runtime.config_utils import DeepSpeedConfigModel
from pydantic import BaseModel, ValidationError

from ...config.settings import Key
from .deepspeed_parser import parse

_STRANGER = "no such key"
_READ_BY_NAME = re.compile(
    r"""(?:\bconfig|param_dict)\.get\(["'](\w+)|["'](\w+)["'] in (?:config|param_dict)\b"""
)


@dataclass(frozen=True)
class Layout:
    """One section. Without keys, it is one whose content DeepSpeed passes on unread."""

    # Name -> default, which is {} for a section and None where the parser shows none.
    keys: dict[str, Any] = field(default_factory=dict)
    model: type[BaseModel] | None = None
    # Whether an unknown key would end the job.
    strict: bool = False


class _Listener(dict[str, Any]):
    def __init__(self, content: dict[str, Any]) -> None:
        super().__init__(content)
        self.asked: dict[str, Any] = {}

    def get(self, name: str, default: Any = None) -> Any:
        if self.asked.get(name) is None:
            self.asked[name] = default
        return super().get(name, default)

    def __contains__(self, name: Any) -> bool:
        self.asked.setdefault(name, None)
        return super().__contains__(name)

    def keys(self) -> Any:
        return self  # for `name in section.keys()`


@cache
def layout(path: Key) -> Layout:
    """The section at `path`, which is counted from the top of a DeepSpeed config."""
    parent = layout(path[:-1]) if path else None
    if parent and parent.model:
        return _of_model(_submodel(parent.model, path[-1]))
    asked: dict[str, Any] = {}
    # Some keys are read only once their section is enabled, or has a type.
    for extra in ({}, {"enabled": True, "type": "Adam"}) if path else ({},):
        listener = tree = _Listener({_STRANGER: 1, **extra})
        for name in reversed(path):
            tree = {name: tree}  # type: ignore[assignment]
        error = parse(tree, as_a_whole=not path)
        if model := _model_behind(error):
            return _of_model(model)
        asked = listener.asked | asked
    asked.pop(_STRANGER, None)
    return Layout(asked if path else _read_outside_the_parser() | asked)


def is_section(path: Key) -> bool:
    parent = layout(path[:-1])
    if parent.model:
        return _submodel(parent.model, path[-1]) is not None
    default = parent.keys.get(path[-1])
    return isinstance(default, dict) or (default is None and bool(layout(path).keys))


def field_name(model: type[BaseModel], name: str) -> str:
    return next((own for own, info in model.model_fields.items() if info.alias == name), name)


@cache
def mentioned(name: str) -> bool:
    """Whether DeepSpeed's config code has `name` as a string: a key read only in some setups."""
    return any(f'"{name}"' in text or f"'{name}'" in text for text in _config_sources())


@cache
def _config_sources() -> list[str]:
    root = Path(deepspeed.__file__).parent
    files = [*root.rglob("*config*.py"), *root.rglob("constants.py")]
    return [file.read_text(encoding="utf-8") for file in files]


def _read_outside_the_parser() -> dict[str, Any]:
    root = Path(deepspeed.__file__).parent
    files = [root / "__init__.py", *(root / "runtime").glob("*.py")]
    found = (_READ_BY_NAME.findall(file.read_text(encoding="utf-8")) for file in files)
    return {first or second: None for pairs in found for first, second in pairs}


def _of_model(model: type[BaseModel] | None) -> Layout:
    if model is None:
        return Layout()
    fields = model.model_fields.items()
    keys = {name: info.default for own, info in fields for name in (info.alias, own) if name}
    return Layout(keys, model, strict=model.model_config.get("extra") == "forbid")


def _submodel(model: type[BaseModel], name: str) -> type[BaseModel] | None:
    info = model.model_fields.get(field_name(model, name))
    union = info and typing.get_origin(info.annotation) not in (list, dict)
    kinds = (info.annotation, *typing.get_args(info.annotation)) if info and union else ()
    return next((k for k in kinds if inspect.isclass(k) and issubclass(k, BaseModel)), None)


def _model_behind(error: Exception | None) -> type[BaseModel] | None:
    if not isinstance(error, ValidationError):
        return None
    places = [problem["loc"] for problem in error.errors() if problem["loc"][-1:] == (_STRANGER,)]
    # Inference has models of the same names.
    named = sorted(
        (model for model in _models(DeepSpeedConfigModel) if model.__name__ == error.title),
        key=lambda model: ".inference." in model.__module__,
    )
    model = named[0] if places and named else None
    for name in places[0][:-1] if places else ():
        model = model and _submodel(model, str(name))
    return model


def _models(base: type[BaseModel]) -> Iterator[type[BaseModel]]:
    for model in base.__subclasses__():
        yield model
        yield from _models(model)
