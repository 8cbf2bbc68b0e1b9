"""`make gpu-bundle`: download wheels of what the GPU checks need beside the node's own stack."""

import argparse
import platform
import shutil
import subprocess
import sys
from importlib import metadata

from packaging.requirements import Requirement

from . import BUNDLE, REQUIREMENTS, ROOT

MOST_BYTES = 64 * 2**20
ON_THE_NODE = {"torch", "numpy", "accelerate", "transformers", "huggingface-hub"}
# Pure Python, and packed without their dependencies, since torch is among those.
BUILT_ON_TORCH = {"deepspeed", "peft"}
# DeepSpeed asks for nvidia-ml-py only when its wheel is built beside CUDA.
FOR_THE_CHECKS = ["peft", "pytest", "pytest-timeout", "pytest-xdist", "nvidia-ml-py"]


def needs_of(package: str) -> list[Requirement]:
    declared = map(Requirement, metadata.requires(package) or ())
    return [need for need in declared if not need.marker or need.marker.evaluate({"extra": ""})]


def pip(*arguments: object) -> None:
    command = [sys.executable, "-m", "pip", "--quiet", *map(str, arguments)]
    if subprocess.run(command).returncode:
        sys.exit("pip could not fetch the wheels: see above. The bundle is not complete.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="the node's Python version, such as 3.12")
    parser.add_argument("--machine", default=platform.machine(), help="x86_64 or aarch64")
    args = parser.parse_args()

    needs = [*needs_of("mylaunch"), *needs_of("deepspeed"), *map(Requirement, FOR_THE_CHECKS)]
    wheels = [need for need in needs if need.name not in ON_THE_NODE | BUILT_ON_TORCH]
    platforms = [f"--platform=manylinux_2_{glibc}_{args.machine}" for glibc in range(17, 29)]
    platforms.append(f"--platform=manylinux2014_{args.machine}")
    target = [f"--python-version={args.python}", "--only-binary=:all:", *platforms]
    shutil.rmtree(BUNDLE, ignore_errors=True)
    pip("download", "--dest", BUNDLE, *target, *wheels)
    pinned = ["--constraint", ROOT / "constraints.txt"]
    pip("wheel", "--wheel-dir", BUNDLE, "--no-deps", *pinned, *sorted(BUILT_ON_TORCH))

    size = sum(file.stat().st_size for file in BUNDLE.iterdir())
    if size >= MOST_BYTES:
        sys.exit(f"{BUNDLE} has {size >> 20} MiB, and may have under {MOST_BYTES >> 20}.")
    # Written last: its presence says that the bundle is whole.
    REQUIREMENTS.write_text("".join(f"{need}\n" for need in needs))
    print(f"{BUNDLE.name}: {size >> 20} MiB, for Python {args.python} on {args.machine}")


if __name__ == "__main__":
    main()
