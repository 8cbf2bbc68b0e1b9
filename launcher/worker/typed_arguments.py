"""Which keyword arguments of a dataclass somebody typed, and which are only a parser's defaults."""

import dataclasses
import re
import sys
from typing import Any

# A parser or a copy passes every field. Nobody writes this many defaults by hand.
MANY_DEFAULTS = 20
# The names that an argparse parser of this process has given a value, typed or not.
parsed_names: set[str] = set()


def typed_in(cls: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """`arguments`, less the defaults that were merely passed on."""
    defaults = {field.name: field.default for field in dataclasses.fields(cls)}
    at_default = {name for name, value in arguments.items() if value == defaults.get(name)}
    passed_on = at_default if len(at_default) >= MANY_DEFAULTS else at_default & parsed_names
    return {n: v for n, v in arguments.items() if n not in passed_on or _on_the_command_line(n)}


def _on_the_command_line(name: str) -> bool:
    """As `--name`, `--no-name`, `--section.name` or `section.name=value`."""
    flag = re.compile(rf"__(\w+\.)*(no_)?{name}(=|$)|\+*(\w+\.)*{name}=")
    return any(flag.match(word.replace("-", "_")) for word in sys.argv[1:])
