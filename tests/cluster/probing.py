"""The probe script, and how to read what it printed."""

import json
import re
import subprocess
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


# It has eight devices, and hides them as the real one does.
DRIVER = """
#include <stdlib.h>
int cuInit(int flags) { return 0; }
int cuDeviceGetCount(int *count) {
    char *visible = getenv("CUDA_VISIBLE_DEVICES");
    *count = !visible ? 8 : *visible != 0;
    for (; visible && *visible; visible++) *count += *visible == ',';
    return 0;
}
"""


def with_a_driver(folder):
    """Variables with which the launcher finds GPUs. Ranks that import no torch cannot tell."""
    (folder / "torch-2.13.0.dist-info").mkdir(parents=True)
    (folder / "torch-2.13.0.dist-info/METADATA").write_text("Name: torch\nVersion: 2.13.0\n")
    build = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(build, input=DRIVER, text=True, check=True, timeout=60)
    return {"LD_LIBRARY_PATH": str(folder), "PYTHONPATH": str(folder)}


def probes(output):
    found = (json.loads(text) for text in re.findall(r"^probe (.*)$", output, re.MULTILINE))
    return sorted(found, key=lambda probe: probe["rank"])


def layout(output):
    """Each rank's host, by rank."""
    return [probe["host"] for probe in probes(output)]
