"""The GPU checks, for a node that is offline and brings its own Python and torch.

`bundle` packs what such a node lacks, on a machine with a network. `check` runs there.
"""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUNDLE = ROOT / ".gpu-bundle"
REQUIREMENTS = BUNDLE / "requirements.txt"
