"""What a safetensors file holds, and where. The library does not tell the offsets.

https://github.com/huggingface/safetensors#format
"""

import json
from typing import Any


def header_of(file: str) -> tuple[dict[str, Any], int]:
    """Each tensor's entry, and the place in the file from which its `data_offsets` count."""
    with open(file, "rb") as stream:
        entries = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        entries.pop("__metadata__", None)
        return entries, stream.tell()
