"""What the `deepspeed` command gives the ranks of a job that has a hostfile."""

import os
import re
from pathlib import Path

from ...errors import Refusal


def for_ranks() -> dict[str, str]:
    """`.deepspeed_env`, from the home folder and then from here, and this folder on PYTHONPATH."""
    variables: dict[str, str] = {}
    for folder in Path.home(), Path():
        if (file := folder / os.environ.get("DS_ENV_FILE", ".deepspeed_env")).is_file():
            variables |= _read(file)
    path = variables.get("PYTHONPATH") or os.environ.get("PYTHONPATH")
    return variables | {"PYTHONPATH": os.pathsep.join(filter(None, [os.getcwd(), path]))}


def _read(file: Path) -> dict[str, str]:
    variables = {}
    for number, line in enumerate(file.read_text("utf-8-sig", "surrogateescape").splitlines(), 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        match = re.fullmatch(r"\s*(?:export\s+)?([A-Za-z_]\w*)\s*=\s*(.*?)\s*", line, re.ASCII)
        if not match:
            raise Refusal(f"{file}:{number}: expected NAME=VALUE.")  # the line may be a secret
        name, value = match.groups()
        # DeepSpeed has a shell read these lines. Quotes and $NAME work here too, and nothing runs.
        is_quoted = re.fullmatch(r"""'[^']*'|"[^"]*\"""", value)
        text = value[1:-1] if is_quoted else value
        variables[name] = text if value.startswith("'") else os.path.expandvars(text)
    return variables
