"""accelerate and torchrun count processes and name node 0 in their own ways. This gives ours.

Their values wait under ("machines", ...) until the file and the flags have been combined, since
either may hold one half of a pair.
"""

from dataclasses import replace

from . import own_keys
from .endpoint import DEFAULT_PORT
from .findings import Findings
from .precedence import override
from .settings import Setting, Settings, as_text

TOTAL = ("machines", "num_processes")
MACHINES = ("machines", "num_machines")
ADDRESS = ("machines", "main_process_ip")
PORT = ("machines", "main_process_port")

_PER_NODE = ("launch", "nproc_per_node")
_NODES = ("launch", "nnodes")
_ENDPOINT = ("launch", "rdzv_endpoint")


def clean(settings: Settings, findings: Findings) -> Settings:
    cleaned: Settings = {}
    for key, setting in settings.items():
        text = str(as_text(setting)).strip()
        lowest, highest = (0, 65535) if key == PORT else (1, 1_000_000)
        if not setting.explicit or (key == TOTAL and text == "-1"):
            continue
        if key == ADDRESS:
            cleaned[key] = Setting(text, setting.source, setting.forced)
        elif text.isdecimal() and len(text) < 10 and lowest <= int(text) <= highest:
            cleaned[key] = Setting(int(text), setting.source, setting.forced)
        else:
            advice = f"expected a whole number from {lowest} to {highest:,}."
            findings.refuse(key[1:], setting, advice)
    return cleaned


def translate(settings: Settings, findings: Findings) -> Settings:
    ours = {key: setting for key, setting in settings.items() if key[0] != "machines"}
    for key, setting in (_counts(settings, findings) | _endpoint(settings, findings)).items():
        if key in ours and ours[key].forced and not setting.forced:
            override({key: setting}, {key: ours[key]}, findings)  # for its note
        else:
            ours = override(ours, {key: setting}, findings)
    return ours


def _counts(settings: Settings, findings: Findings) -> Settings:
    total, machines = settings.get(TOTAL), settings.get(MACHINES)
    counts: Settings = {_NODES: machines} if machines else {}
    if not total:
        return counts
    # The total is shared among the machines that were named with it, so that --nnodes on top of
    # a file keeps the file's ranks per node.
    nodes = settings.get(_NODES)
    if not machines or (nodes and total.forced and nodes.forced):
        machines = nodes
    # A flag's total holds on whatever number of nodes a scheduler or a hostfile then gives.
    is_open = total.forced and not (machines and machines.forced)
    if is_open:
        counts["launch", "num_processes"] = total
    if not machines:
        machines = counts[_NODES] = Setting(1, total.source)
    per_node, rest = divmod(total.value, machines.value)
    replaced = _PER_NODE in settings and settings[_PER_NODE].forced and not total.forced
    if not rest:
        counts[_PER_NODE] = replace(total, value=per_node, forced=total.forced)
    elif not (replaced or is_open):
        findings.refuse(
            TOTAL[1:],
            total,
            f"counts the processes of all machines, and does not divide among {machines}. "
            f"Use a multiple of {machines.value}.",
        )
    return counts


def _endpoint(settings: Settings, findings: Findings) -> Settings:
    address, port, whole = settings.get(ADDRESS), settings.get(PORT), settings.get(_ENDPOINT)
    host, number = _split(whole.value) if whole else (None, None)
    if address:
        host = f"[{address.value.strip('[]')}]" if ":" in address.value else address.value
    named = address or port
    if port and not host:
        advice = "not used, as a port is chosen for you. Across nodes: --rdzv-endpoint HOST:PORT."
        findings.warn(PORT[1:], port, advice)
    if not named or not host:
        return {}
    number = port.value if port and port.value else number or DEFAULT_PORT
    forced = next((part for part in (address, port) if part and part.forced), named)
    return own_keys.clean({_ENDPOINT: replace(forced, value=f"{host}:{number}")}, findings)


def _split(endpoint: str) -> tuple[str, int | None]:
    host, _, port = endpoint.rpartition(":")
    return (host, int(port)) if host and port.isdecimal() else (endpoint, None)
