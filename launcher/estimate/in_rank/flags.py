"""The flags that the script declares, so that a suggestion can be given in its own words."""

from typing import Any

from ...runtime.seams import wraps
from ..observation import Flag

declared: dict[str, Flag] = {}


@wraps("argparse", "ArgumentParser.parse_known_args")
def note(original: Any, parser: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(parser, *args, **kwargs)
    for action in parser._actions:
        value = getattr(result[0], action.dest, None)
        flag = Flag(
            takes_a_value=action.nargs is None, number=value if type(value) is int else None
        )
        declared.update(dict.fromkeys(action.option_strings[:1], flag))
    return result
