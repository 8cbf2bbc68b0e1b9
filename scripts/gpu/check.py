"""`make test-gpu`: run the parts in order with this Python, and keep their results in one JSON.

It imports only the standard library, and changes nothing in the node's environment.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from . import BUNDLE, REQUIREMENTS, ROOT

FORMAT = 1
# A part is interrupted after this long, and then has a moment to report: under 8 minutes in all.
SECONDS, SECONDS_TO_REPORT = 440, 20
FLASH, EVERYDAY = "tests/compile/test_flash_attention.py", "tests/compile/test_everyday.py"
GPU_ONLY, INDUCTOR = "tests/test_gpu.py", "--backend=inductor"
# The most telling first. Each is the arguments of pytest, or the contenders of the benchmark.
PARTS = {
    "main-job": [GPU_ONLY, "-k", "main_job or odd_offsets"],
    "flash": [INDUCTOR, FLASH, "-k", "padded-True or packed-True"],
    "benchmark": ["mylaunch", "mylaunch-eager", "stock-eager", "fsdp2-best"],
    "two-ranks": [
        *(INDUCTOR, EVERYDAY, "tests/tuning/test_tuning.py", "-k"),
        "tied or adamw or accumulation or offload or experts or 16_bits or vocabulary or packed",
    ],
    "saving": [
        "tests/checkpoints",
        "tests/tensors",
        f"{GPU_ONLY}::test_a_rank_that_stalls_is_named",
    ],
    "budget": ["tests/tuning/test_budget.py", "tests/tuning/test_head.py"],
    "padding": ["tests/tuning/test_padding.py", "-k", "not left and (llama-3 or not more_lengths)"],
    "estimate": [GPU_ONLY, "-k", "an_estimate"],
    "benchmark-budget": ["mylaunch", "mylaunch-no-budget", "fsdp2-best"],
    "benchmark-ragged": ["mylaunch", "mylaunch-padded", "fsdp2-best"],
    "everyday": [EVERYDAY],
    "step": ["tests/step"],
    "paths": ["tests/sharding"],
    "graphs": [FLASH, "tests/compile/test_graphs.py", "tests/compile/test_recompute.py"],
    "styles": ["tests/integration/test_styles.py", "-k", "from_the_config"],
    "scripts": ["-m", "ranks", "tests/integration", "tests/runs", "tests/tuning/test_tuning.py"],
    "modes": [GPU_ONLY, "-k", "cuda_graphs or deepcompile"],
    "benchmark-stock": ["mylaunch", "stock-compile", "deepcompile"],
}
# With `--rehearse` this part comes first, and those that take timings are left out.
STAND_IN = {"stand-in": ["tests/standin"]}
ON_STAND_IN = ["-m", "launcher.standin", "--gpus", "3", sys.executable]
DESCRIBE = """
import importlib.metadata, json, platform, torch
names = "torch", "deepspeed", "accelerate", "transformers"
print(json.dumps({
    "gpus": [torch.cuda.get_device_name(n) for n in range(torch.cuda.device_count())],
    "python": platform.python_version(),
    **{name: importlib.metadata.version(name) for name in names},
}))
"""


def unpack_what_is_missing(site: Path) -> None:
    """pip says what the node lacks, and only that is taken: the node's own packages stay in use."""
    if not REQUIREMENTS.exists():
        return
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index"]
    asked = [*pip, "--dry-run", "--report", "-", "--find-links", BUNDLE, "-r", REQUIREMENTS]
    done = subprocess.run(asked, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        version = f"{sys.version_info.major}.{sys.version_info.minor}"
        sys.exit(
            f"{sys.executable} and the bundle do not add up: see above. It needs torch, accelerate "
            f"and transformers of its own, and a bundle from `make gpu-bundle FOR={version}`."
        )
    if wheels := [item["download_info"]["url"] for item in json.loads(done.stdout)["install"]]:
        subprocess.run([*pip, "--no-deps", "--no-compile", "--target", site, *wheels], check=True)


def environment_with(site: Path) -> dict[str, str]:
    search = filter(None, [str(site), str(ROOT), os.environ.get("PYTHONPATH")])
    programs = [*os.get_exec_path(), str(site / "bin")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(search), "PATH": os.pathsep.join(programs)}


def run(command: list[Any], env: dict[str, str], seconds: float) -> str:
    process = subprocess.Popen([sys.executable, *command], cwd=ROOT, env=env, process_group=0)
    try:
        return "failed" if process.wait(seconds) else "passed"
    except subprocess.TimeoutExpired:
        return "out of time"
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(SECONDS_TO_REPORT)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def run_tests(arguments: list[str], report: Path, env: dict[str, str], rehearses: bool) -> Any:
    # A stand-in job waits much of its time, so two share the cores.
    workers = min(max(len(os.sched_getaffinity(0)) // 4, 1 + rehearses), 4)
    options = ["--on-gpus", f"--numprocesses={workers}", "--dist=loadgroup", f"--junitxml={report}"]
    command = ["-m", "pytest", "--quiet", "-m", "not download and not triton", *options, *arguments]
    if rehearses:
        outcome = run([*ON_STAND_IN, *command], {"DRAWS": "12"} | env, 4 * SECONDS)
    else:
        outcome = run(command, env, SECONDS)
    tests = {}
    for case in ElementTree.parse(report).iter("testcase") if report.exists() else ():
        problem = next(iter(case), None)
        tests[case.get("name", "").partition("@")[0]] = {
            "outcome": "passed" if problem is None else problem.tag,
            "seconds": float(case.get("time", 0)),
            **({} if problem is None else {"text": (problem.text or "")[-4000:]}),
        }
    return {"outcome": outcome, "tests": tests}


def run_benchmark(contenders: list[str], report: Path, env: dict[str, str]) -> Any:
    workload = "finetune1b" if "mylaunch-no-budget" in contenders else "llama1b"
    workload = "ragged1b" if "mylaunch-padded" in contenders else workload
    options = ["--workloads", workload, "--dtypes", "bf16", "--rounds", "1", "--json", report]
    outcome = run(["scripts/benchmark/run.py", *options, "--contenders", *contenders], env, SECONDS)
    return {"outcome": outcome, "runs": json.loads(report.read_text()) if report.exists() else []}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; by default all")
    parser.add_argument("--results", type=Path, default=Path("gpu-results.json"))
    parser.add_argument("--rehearse", action="store_true", help="on stand-in GPUs")
    args = parser.parse_args()
    known = STAND_IN | PARTS if args.rehearse else PARTS
    if unknown := [part for part in args.parts if part not in known]:
        parser.error(f"there is no part {unknown[0]}. The parts are {', '.join(known)}.")
    args.parts = {part: known[part] for part in args.parts or known}
    return args


def check(args: argparse.Namespace, scratch: Path) -> bool:
    unpack_what_is_missing(scratch / "site")
    env = environment_with(scratch / "site")
    python = [sys.executable, *ON_STAND_IN * args.rehearse]
    described = subprocess.run([*python, "-c", DESCRIBE], env=env, capture_output=True)
    if described.returncode:
        cause = described.stderr.decode().strip().rpartition("\n")[2]
        sys.exit(f"{cause}. Set PYTHON to the node's own, and bring `make gpu-bundle`'s folder.")
    machine = json.loads(described.stdout)
    if not machine["gpus"]:
        sys.exit("torch finds no CUDA GPU, so nothing was run. `make test-standin` needs none.")
    if not args.rehearse and machine["gpus"][0].startswith("Stand-in"):
        sys.exit("These GPUs are stand-ins, so nothing was run. Use `make test-standin` for them.")

    # The parts of earlier calls stay, if they are from such a machine.
    results = {"format": FORMAT, "machine": machine, "parts": {}}
    earlier = json.loads(args.results.read_text()) if args.results.exists() else {}
    if (earlier.get("format"), earlier.get("machine")) == (FORMAT, machine):
        results = earlier
    all_passed = True
    for part, arguments in args.parts.items():
        began, report = time.monotonic(), scratch / f"{part}.report"
        if not part.startswith("benchmark"):
            result = run_tests(arguments, report, env, args.rehearse)
        elif args.rehearse:
            print(f"{part}: left out, since a stand-in's timings mean nothing", flush=True)
            continue
        else:
            result = run_benchmark(arguments, report, env)
        result["seconds"] = round(time.monotonic() - began)
        results["parts"][part] = result
        args.results.write_text(json.dumps(results, indent=1))
        print(f"{part}: {result['outcome']} in {result['seconds']} s", flush=True)
        all_passed &= result["outcome"] == "passed"
    return all_passed


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="mylaunch-gpu-") as folder:
        sys.exit(not check(parse_arguments(), Path(folder)))
