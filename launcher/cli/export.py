"""`mylaunch export`."""

import contextlib
import sys
from pathlib import Path

from ..console import say
from .parser import Parser


def main(argv: list[str]) -> int:
    parser = Parser("mylaunch export", "Turn a ZeRO checkpoint into safetensors.")
    parser.add_argument("checkpoint", metavar="CHECKPOINT_DIR", type=Path)
    parser.add_argument("output", metavar="OUTPUT_DIR", type=Path, help="a new or empty folder")
    parser.add_argument("--dtype", choices=["fp32", "bf16", "fp16"], help="default: fp32")
    parser.add_argument("--merge", action="store_true", help="merge a PEFT adapter into its base")
    parser.add_argument("--base", metavar="MODEL", help="that base, if not the checkpoint's own")
    args = parser.parse_args(argv)
    from ..checkpoints.export import export

    with contextlib.redirect_stdout(sys.stderr):  # DeepSpeed prints its progress
        export(args.checkpoint, args.output, args.dtype, args.merge or bool(args.base), args.base)
    say(f"wrote {args.output}")
    return 0
