"""Which TrainingArguments somebody typed, and which are only a parser's defaults.

A parser passes every field, typed or not:
https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/hf_argparser.py
"""

import dataclasses
import re
import sys
from typing import Any

from ..runtime.seams import replaces, wraps

# A parser or a copy passes every field. Nobody writes this many defaults by hand.
MANY_DEFAULTS = 20
# The names that an argparse parser of this process has given a value, typed or not.
_parsed_names: set[str] = set()
TYPED = "_mylaunch_typed"


@wraps("argparse", "ArgumentParser.parse_known_args")
def note_parsed_names(original: Any, *args: Any, **kwargs: Any) -> Any:
    namespace, rest = original(*args, **kwargs)
    _parsed_names.update(getattr(namespace, "__dict__", ()))
    return namespace, rest


@replaces("transformers.training_args", "TrainingArguments.__new__")
def remember_what_was_typed(_: Any) -> Any:
    """Each subclass has an `__init__` of its own, and some fill fields before they call ours."""

    def new(cls: Any, *args: Any, **kwargs: Any) -> Any:
        arguments = object.__new__(cls)
        if typed := _typed_in(cls, kwargs):
            vars(arguments)[TYPED] = typed
        return arguments

    return staticmethod(new)


def take_typed(arguments: Any) -> dict[str, Any]:
    """What was typed into these TrainingArguments. They are left without a trace of it."""
    return {name: v for name, v in vars(arguments).pop(TYPED, {}).items() if v is not None}


def _typed_in(cls: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """`arguments`, less the defaults that were merely passed on."""
    defaults = {field.name: field.default for field in dataclasses.fields(cls)}
    at_default = {name for name, value in arguments.items() if value == defaults.get(name)}
    passed_on = at_default if len(at_default) >= MANY_DEFAULTS else at_default & _parsed_names
    return {n: v for n, v in arguments.items() if n not in passed_on or _on_the_command_line(n)}


def _on_the_command_line(name: str) -> bool:
    """As `--name`, `--no-name`, `--section.name` or `section.name=value`."""
    flag = re.compile(rf"__(\w+\.)*(no_)?{name}(=|$)|\+*(\w+\.)*{name}=")
    return any(flag.match(word.replace("-", "_")) for word in sys.argv[1:])
