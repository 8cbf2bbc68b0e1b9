"""`make bench`: each contender in turn, for some rounds, and the ratios between them.

The first round starts from an empty compile cache. Each later one runs in the opposite order, so
that a machine that drifts favours nobody.
"""

import argparse
import importlib.util
import json
import operator
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import loading
import torch
from launching import CONFIG, TORCHRUN, on_link
from workloads import BASE, WORKLOADS

HERE = Path(__file__).resolve().parent
ON_GPU = torch.cuda.is_available()
STOCK = ["stock-eager", "stock-compile", "accelerate-regional"]
# The config's changes for each. `mylaunch-half` gets a budget midway between the two before it.
OURS = {
    "mylaunch-eager": ["dynamo.backend=no"],
    "mylaunch-no-budget": ["memory_budget=no"],
    "mylaunch-least": ["memory_budget=1MiB"],
    # With stock's threshold. At DeepSpeed's default, a narrow model's weights stay whole.
    "mylaunch-releasing": [
        "deepspeed.zero_optimization.stage3_param_persistence_threshold={threshold}"
    ],
    "mylaunch-padded": ["tuning.skip_padding=false"],
    "mylaunch-muon": [],
    "mylaunch-adafactor": [],
    "mylaunch": [],
    "mylaunch-half": [],
}
CONTENDERS = [*STOCK, *OURS, "fsdp2", "fsdp2-best", "fsdp2-padding-free", "unsharded"]
FOR_FINE_TUNES = ("mylaunch-least", "mylaunch-half", "mylaunch-padded")
# ZeRO-3 records its order of modules in the first step and begins to prefetch in the second.
# DeepCompile recompiles once more, after five.
WARM_UP_STEPS = {"deepcompile": 7}
# What `tuning.allocator` does. It helps plain torch as much, so the others get it too.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
LOADS = ("load", "load4bit")
Rounds = dict[str, list[dict[str, Any]]]


def native_bf16() -> bool:
    if ON_GPU:
        return torch.cuda.is_bf16_supported(including_emulation=False)
    flags = Path("/proc/cpuinfo").read_text().split()
    return any(flag in flags for flag in ("avx512_bf16", "amx_bf16", "bf16"))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    everyone = CONTENDERS + ["deepcompile"] * ON_GPU
    main_work = [
        "ragged4",
        "ragged8",
        "finetune",
        "lora",
        "qlora",
        "dpo",
        "deep",
        "encoder",
        "grpo",
    ]
    parser.add_argument(
        "--workloads", nargs="+", choices=[*WORKLOADS, *LOADS], default=[*main_work, "load"]
    )
    parser.add_argument("--contenders", nargs="+", choices=everyone, default=everyone)
    parser.add_argument("--dtypes", nargs="+", default=["fp32"] + ["bf16"] * native_bf16())
    parser.add_argument("--ranks", type=int, default=torch.cuda.device_count() or 2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=20 if ON_GPU else 4, help="timed, a round")
    parser.add_argument("--link", metavar="RATE", help="limit all traffic, as in 1gbit")
    parser.add_argument("--profile", action="store_true", help="print one step's profile")
    parser.add_argument("--json", type=Path, help="a file that gets each run's figures as it ends")
    args = parser.parse_args()
    args.contenders = [name for name in everyone if name in args.contenders]
    if "mylaunch-half" in args.contenders and not {"mylaunch", "mylaunch-least"} < {
        *args.contenders
    }:
        parser.error("mylaunch-half needs mylaunch and mylaunch-least.")
    return args


def half(rounds: Rounds) -> int:
    return sum(rounds[name][0]["peak_bytes"] for name in ("mylaunch-least", "mylaunch")) >> 21


def run_once(
    args: argparse.Namespace,
    contender: str,
    workload: str,
    dtype: str,
    folder: Path,
    rounds: Rounds,
) -> dict[str, Any] | None:
    work = WORKLOADS[workload]
    if contender.startswith("mylaunch"):
        threshold = 10 * work.config["hidden_size"]
        launcher = ["launcher", "--config", str(CONFIG), "--run-dir", tempfile.mkdtemp(dir=folder)]
        launcher += [f"--set={change.format(threshold=threshold)}" for change in OURS[contender]]
        launcher += [f"--set=memory_budget={half(rounds)}MiB"] if "half" in contender else []
        launcher += ["--set", "mixed_precision=bf16"] * (dtype == "bf16")
    else:
        launcher = TORCHRUN
    warm_up, result = (
        WARM_UP_STEPS.get(contender, 4 if work.median_length or work.adapter else 2),
        folder / "result.json",
    )
    script = [HERE / "contender.py", contender, workload, dtype, result, warm_up + args.steps]
    command = [sys.executable, "-m", *launcher, "--nproc-per-node", args.ranks, *script]
    command = on_link(args.link, command)
    environment = os.environ | {
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "TORCHINDUCTOR_CACHE_DIR": str(folder / contender),
        "TMPDIR": str(folder / contender),  # where Inductor keeps its precompiled headers
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]),
    }
    environment[BASE] = str(folder / "base")
    if contender.startswith(("fsdp2", "unsharded")):
        environment |= KEEP_FREED_MEMORY
    (folder / contender).mkdir(exist_ok=True)
    done = subprocess.run(
        [*map(str, command), *["--profile"] * args.profile],
        env=environment,
        capture_output=True,
        text=True,
        timeout=1800,
    )
    if done.returncode:
        print(f"{contender} failed:\n{done.stderr[-3000:]}", file=sys.stderr)
        return None
    if args.profile:
        print(done.stdout)
    measured = json.loads(result.read_text())
    measured["generating"] = measured["generate_seconds"][warm_up:]
    return measured | {"first": measured["seconds"][0], "steady": measured["seconds"][warm_up:]}


def against_ours(rounds: Rounds, name: str, key: str) -> str:
    """The median of the rounds' ratios, and their range."""
    pairs = zip(rounds[name], rounds.get("mylaunch", []), strict=False)
    # Each step has the same batches for all, and steps may differ in size.
    ratios = [statistics.median(map(operator.truediv, run[key], ours[key])) for run, ours in pairs]
    spread = f" ({min(ratios):.2f}-{max(ratios):.2f})" if len(set(ratios)) > 1 else ""
    return f"{statistics.median(ratios):.2f}x{spread}" if ratios else ""


def print_generation(rounds: Rounds) -> None:
    print("\n| `generate` alone | s | against mylaunch | sent MiB |\n" + "|---" * 4 + "|")
    for name, runs in rounds.items():
        seconds = statistics.median(s for run in runs for s in run["generating"])
        ratio, sent = against_ours(rounds, name, "generating"), runs[0]["generate_sent_bytes"] >> 20
        print(f"| {name} | {seconds:.3g} | {ratio} | {sent} |")


def print_table(rounds: Rounds) -> None:
    medians = {
        name: statistics.median(s for run in runs for s in run["steady"])
        for name, runs in rounds.items()
    }
    print(
        "| | step, s (range) | against mylaunch | first step cold, s | warm, s "
        "| peak MiB | sent MiB | last loss | graphs | breaks |\n" + "|---" * 10 + "|"
    )
    for name, runs in rounds.items():
        steady = [seconds for run in runs for seconds in run["steady"]]
        cells = [
            name,
            f"{medians[name]:.3g} ({min(steady):.3g}-{max(steady):.3g})",
            against_ours(rounds, name, "steady"),
            f"{runs[0]['first']:.1f}",
            f"{runs[1]['first']:.1f}" if runs[1:] else "",
            f"{max(run['peak_bytes'] for run in runs) / 2**20:.0f}",
            runs[0]["sent_bytes"] >> 20,
            f"{runs[0]['losses'][-1]:.4f}",
            runs[0]["graphs"],
            runs[0]["breaks"],
        ]
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def compete(args: argparse.Namespace, workload: str, dtype: str, runs: list[Any]) -> bool:
    """Print one table. False if a contender failed."""
    work, rounds, passed = WORKLOADS[workload], Rounds(), True
    has_choices = work.is_fine_tune or work.generated
    names = [name for name in args.contenders if has_choices or name not in FOR_FINE_TUNES]
    if not (work.median_length and importlib.util.find_spec("trl")):
        names = [name for name in names if name != "fsdp2-padding-free"]
    with tempfile.TemporaryDirectory() as folder:
        if work.adapter == "qlora":
            replace(work, adapter="").build().bfloat16().save_pretrained(f"{folder}/base")
        for number in range(args.rounds):
            for name in names[:: -1 if number % 2 else 1]:
                print(f"{workload} {dtype}, round {number + 1}: {name}", file=sys.stderr)
                if measured := run_once(args, name, workload, dtype, Path(folder), rounds):
                    rounds.setdefault(name, []).append(measured)
                    runs.append(
                        {"workload": workload, "dtype": dtype, "contender": name} | measured
                    )
                if args.json:
                    args.json.write_text(json.dumps(runs))
                passed &= measured is not None
    device = torch.cuda.get_device_name() if ON_GPU else "CPU"
    link = f", at {args.link}" if args.link else ""
    print(f"\n{workload}, {dtype}, {args.ranks} ranks on {device}{link}\n")
    print_table(rounds)
    if padding := next((runs[0]["padding"] for runs in rounds.values()), 0):
        print(f"\n{padding:.0%} of rank 0's batches is padding.")
    if work.generated:
        print_generation(rounds)
    if "mylaunch-half" in rounds:
        print(f"\nmylaunch-half had a budget of {half(rounds)} MiB.")
    return passed


def main() -> int:
    args, runs = parse_arguments(), list[Any]()
    steps = [work for work in args.workloads if work not in LOADS]
    results = [compete(args, work, dtype, runs) for work in steps for dtype in args.dtypes]
    for work in filter(LOADS.__contains__, args.workloads):
        loading.compete(work, args.contenders, args.ranks, args.rounds, args.link)
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
