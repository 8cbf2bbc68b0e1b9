"""Nodes, and later ranks, compare what they are about to run.

Peer 0 publishes its facts, every other peer answers with what differs, and peer 0 publishes
one verdict. Each peer makes a fixed number of store calls, so the exchange grows linearly.
"""

import contextlib
import json
import os
import sys
from datetime import timedelta
from importlib import metadata
from typing import Any

from .. import __version__
from ..errors import MylaunchError, Refusal
from ..redaction import redact_data
from .plan import Job
from .settings import AUTO, Key, dotted, flatten

PACKAGES = ("torch", "deepspeed", "accelerate", "transformers", "triton")
COMPILE_SWITCHES = ("TORCH_COMPILE_DISABLE", "TORCHDYNAMO_DISABLE")
# A scheduler may have overridden these. The nodes compare their count when they meet.
LOCAL_LAUNCH_KEYS: tuple[str, ...] = (
    "nnodes",
    "node_rank",
    "rdzv_endpoint",
    "nproc_per_node",
    "hostfile",
    "env",
)
LOCAL_LAUNCH_KEYS += ("role", "tee", "redirects", "shown_ranks", "include", "exclude", "core_list")
PATH_ENDINGS = ("_path", "_dir", "_file", "compile_cache")
UNSET = "unset"
MOST_LISTED = 8
# How long peer 0, which may host the store, stays for the others to read a bad verdict.
FAREWELL_SECONDS = 10


def node_facts(job: Job) -> dict[str, Any]:
    """What has to be the same on all nodes of a job."""
    versions = {"mylaunch": __version__, "python": "{}.{}".format(*sys.version_info)}
    for package in PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    switches = {name: os.environ.get(name) for name in COMPILE_SWITCHES}
    config = job.plan.config.model_dump()
    if config["launch"]["rdzv_backend"] == "static":  # torchrun takes no notice of it then
        del config["launch"]["rdzv_id"]
    return comparable({**config, "version": versions, **switches})


def comparable(facts: dict[str, Any]) -> dict[str, Any]:
    """The facts by dotted key, less what is unset or may differ from node to node."""
    leaves = {
        dotted(key): setting.value
        for key, setting in flatten(facts, "").items()
        if setting.value not in (None, AUTO) and not _is_local(key)
    }
    return json.loads(json.dumps(leaves, default=str))


def _is_local(key: Key) -> bool:
    section, name, *_ = (*dotted(key).split("."), "")
    return key[-1].endswith(PATH_ENDINGS) or (section == "launch" and name in LOCAL_LAUNCH_KEYS)


def agree(
    store: Any,
    peer: int,
    peers: int,
    host: str,
    facts: dict[str, Any],
    timeout: float,
    *,
    noun: str = "node",
) -> None:
    """Return once all peers have the same facts; else refuse on every one of them.

    It may be called again on the same store, by all peers. Each attempt of a job needs a store
    (or a store prefix) of its own.
    """
    if peers == 1:
        return
    prefix = f"agreement/{store.add(f'agreement/rounds/{peer}', 1)}/"
    mine, who = comparable(facts), f"{host} ({noun} {peer})"
    if peer == 0:
        verdict = _judge(store, prefix, peers, who, mine, timeout, noun)
    else:
        reference = _read(store, prefix + "facts", timeout, noun)
        keys = [key for key in reference | mine if reference.get(key) != mine.get(key)]
        store.set(f"{prefix}{peer}", json.dumps([who, {key: _shown(mine, key) for key in keys}]))
        verdict = _read(store, prefix + "verdict", timeout + FAREWELL_SECONDS, noun)
    if not verdict["problems"]:
        return
    with contextlib.suppress(RuntimeError):
        if store.add(prefix + "told", 1) == peers - verdict["absent"]:
            store.set(prefix + "all told", "")
        if peer == 0:
            store.wait([prefix + "all told"], timedelta(seconds=FAREWELL_SECONDS))
    if verdict["absent"]:
        raise MylaunchError(*verdict["problems"])
    raise Refusal(*verdict["problems"])


def _judge(
    store: Any, prefix: str, peers: int, who: str, mine: dict[str, Any], timeout: float, noun: str
) -> dict[str, Any]:
    store.set(prefix + "facts", json.dumps(mine))
    keys = {peer: f"{prefix}{peer}" for peer in range(1, peers)}
    absent = []
    try:
        store.wait(list(keys.values()), timedelta(seconds=timeout))
    except RuntimeError:
        absent = [f"{noun} {peer}" for peer, key in keys.items() if not store.check([key])]
    if absent:
        problems = [f"{_listed(absent)} did not come to compare settings within {timeout:g} s."]
    else:
        answers = [json.loads(answer) for answer in store.multi_get(list(keys.values()))]
        problems = _differences(who, mine, answers, noun)
    verdict = {"problems": problems, "absent": len(absent)}
    store.set(prefix + "verdict", json.dumps(verdict))
    return verdict


def _differences(who: str, mine: dict[str, Any], answers: list[Any], noun: str) -> list[str]:
    holders: dict[str, dict[str, list[str]]] = {}
    for other, values in answers:
        for key, value in values.items():
            holders.setdefault(key, {}).setdefault(value, []).append(other)
    if not holders:
        return []
    lines = [f"The {noun}s of this job differ. Give all the same config, script and packages:"]
    for key, by_value in sorted(holders.items()):
        theirs = [f"{value} on {_listed(others)}" for value, others in by_value.items()]
        lines.append(f"  {key} is {_shown(mine, key)} on {who}, but {_listed(theirs, '; ')}")
    return lines


def _read(store: Any, key: str, timeout: float, noun: str) -> dict[str, Any]:
    try:
        store.wait([key], timedelta(seconds=timeout))
        return json.loads(store.get(key))
    except RuntimeError:
        raise MylaunchError(
            f"{noun} 0 is gone, or did not come to compare settings within {timeout:g} s."
        ) from None


def _shown(facts: dict[str, Any], key: str) -> str:
    return json.dumps(redact_data(facts[key], key)) if key in facts else UNSET


def _listed(names: list[str], separator: str = ", ") -> str:
    more = f" and {len(names) - MOST_LISTED} more" if len(names) > MOST_LISTED else ""
    return separator.join(names[:MOST_LISTED]) + more
