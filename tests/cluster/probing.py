"""The probe script, and how to read what it printed."""

import json
import re
from pathlib import Path

PROBE = Path(__file__).parent / "scripts" / "probe.py"
AWKWARD = [
    "a b",
    "it's",
    '"q"',
    "$HOME",
    "`id`",
    "x;y",
    "two\nlines",
    "",
    "--config",
    "é\\",
    "#",
    "%j",
]


def probes(output):
    found = (json.loads(text) for text in re.findall(r"^probe (.*)$", output, re.MULTILINE))
    return sorted(found, key=lambda probe: probe["rank"])


def layout(output):
    """Each rank's host, by rank."""
    return [probe["host"] for probe in probes(output)]
