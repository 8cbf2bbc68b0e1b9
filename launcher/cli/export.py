"""`mylaunch export`."""

import contextlib
import sys
from pathlib import Path

from ..console import say
from .parser import Parser


def main(argv: list[str]) -> int:
    parser = Parser("mylaunch export", "Turn a ZeRO checkpoint into fp32 safetensors.")
    parser.add_argument("checkpoint", metavar="CHECKPOINT_DIR", type=Path)
    parser.add_argument("output", metavar="OUTPUT_DIR", type=Path, help="a new or empty folder")
    args = parser.parse_args(argv)
    from ..weights.export import export

    with contextlib.redirect_stdout(sys.stderr):  # DeepSpeed prints its progress
        export(args.checkpoint, args.output)
    say(f"wrote {args.output}")
    return 0
