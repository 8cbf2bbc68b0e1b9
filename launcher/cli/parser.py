"""An argument parser whose errors are one line that says what to write."""

import argparse
from typing import Any, NoReturn

from ..errors import Refusal
from .foreign_flags import ADVICE


class _Help(argparse.RawDescriptionHelpFormatter):
    def __init__(self, prog: str) -> None:
        super().__init__(prog, max_help_position=30, width=96)


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str, **options: Any) -> None:
        # No abbreviations: one that works today would break with the next flag.
        super().__init__(
            prog, description=description, allow_abbrev=False, formatter_class=_Help, **options
        )

    def error(self, message: str) -> NoReturn:
        raise Refusal(f"{message}. See `{self.prog} --help`.")

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        parsed, unknown = self.parse_known_args(args, namespace)
        flags = [word.partition("=")[0] for word in unknown if word.startswith("-")]
        if flags:
            raise Refusal(*(f"unknown flag {flag}. {self._advice(flag)}" for flag in flags))
        if unknown:
            self.error(f"unexpected argument {unknown[0]}")
        return parsed

    def _advice(self, flag: str) -> str:
        import difflib

        name = flag.lstrip("-").replace("_", "-")
        if name in ADVICE:
            return ADVICE[name]
        known = [option for action in self._actions for option in action.option_strings]
        longer = [option for option in known if len(name) > 3 and option.startswith(f"--{name}")]
        if matches := longer or difflib.get_close_matches(f"--{name}", known, n=1, cutoff=0.75):
            return f"Did you mean {matches[0]}?"
        if any(action.nargs == argparse.REMAINDER for action in self._actions):
            return f"The script's own flags go after the script. See `{self.prog} --help`."
        return f"See `{self.prog} --help`."
