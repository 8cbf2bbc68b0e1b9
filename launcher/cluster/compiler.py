"""A missing C++ compiler would otherwise surface minutes in, as a traceback on every rank."""

import shlex
import shutil
import socket
from collections.abc import Mapping

from ..config.schema import Config
from ..errors import Refusal


def require_compiler(config: Config, gpus: int, environ: Mapping[str, str]) -> None:
    if config.dynamo.backend == "inductor" and not config.dynamo.disable:
        user, default = "Inductor", "g++"
    elif config.deepspeed and not gpus:
        user, default = "DeepSpeed on CPU", "c++"
    else:
        return
    compiler = environ.get("CXX") or default
    path = environ.get("PATH")
    if shutil.which(compiler, path=path) or shutil.which(_program(compiler), path=path):
        return
    missing = f"CXX={compiler} is not a program" if environ.get("CXX") else f"there is no {default}"
    raise Refusal(
        f"{user} needs a C++ compiler, and {missing} on {socket.gethostname()}. "
        "Install one (apt install g++) or point CXX to it."
    )


def _program(command: str) -> str:
    """The first word of a command such as "ccache g++"."""
    try:
        return shlex.split(command)[0]
    except (ValueError, IndexError):
        return command
