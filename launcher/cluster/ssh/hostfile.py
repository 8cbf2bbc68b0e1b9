"""DeepSpeed's hostfile: `host slots=N` a line."""

import re
from dataclasses import dataclass
from pathlib import Path

from ...errors import Refusal

# No leading dash and nothing that a shell reads: the name reaches ssh, and its ProxyCommand.
# Open MPI's max_slots only limits oversubscription.
_LINE = re.compile(
    r"(?P<name>[\w:][\w.:@-]*)(\s+slots\s*=\s*(?P<slots>[0-9]+))?(\s+max[_-]slots\s*=\s*[0-9]+)?",
    re.ASCII,
)


@dataclass(frozen=True)
class Host:
    name: str
    slots: int | None
    # Its CUDA_VISIBLE_DEVICES, where a filter has chosen slots.
    devices: str | None = None


def read_hostfile(path: str) -> list[Host]:
    try:
        text = Path(path).expanduser().read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise Refusal(f"Cannot read the hostfile {path}: {error.strerror}.") from None
    hosts: dict[str, Host] = {}
    problems = []
    for number, line in enumerate(text.splitlines(), 1):
        if not (line := line.partition("#")[0].strip()):
            continue
        match = _LINE.fullmatch(line)
        if not match:
            problems.append(f"{path}:{number}: {line!r} is not of the form `host slots=N`.")
        elif match["name"] in hosts:
            problems.append(f"{path}:{number}: {match['name']} is listed twice. Remove one line.")
        elif match["slots"] and not int(match["slots"]):
            problems.append(f"{path}:{number}: {match['name']} has no slots. Comment the line out.")
        else:
            slots = int(match["slots"]) if match["slots"] else None
            hosts[match["name"]] = Host(match["name"], slots)
    if not hosts and not problems:
        problems.append(f"The hostfile {path} lists no host. Write `host slots=N`, one a line.")
    if problems:
        raise Refusal(*problems)
    return list(hosts.values())
