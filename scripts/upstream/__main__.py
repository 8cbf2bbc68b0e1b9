"""Fail on each test that passes on stock and not under mylaunch, unless its reason is listed."""

import argparse
import json
import os
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path
from typing import Any

from .. import forks

ROOT = Path(__file__).resolve().parents[2]
LISTED = Path(__file__).with_name("differences.toml")
ENVIRONMENT = {
    "PATH": os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]),
    "DS_ACCELERATOR": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    "PYTHONPATH": str(ROOT),
}


def run_side(launcher: list[Any], arguments: list[Any], results: Path, *options: Any) -> None:
    command = [sys.executable, *launcher, "-m", "scripts.upstream.side", *arguments, results]
    with results.with_suffix(".log").open("w") as log:
        done = subprocess.run(
            [*command, *options], env=os.environ | ENVIRONMENT, stdout=log, stderr=log
        )
    if done.returncode:
        results.unlink(missing_ok=True)
        sys.exit(f"The tests could not be run. See {log.name}.")


def read(results: Path) -> dict[str, Any]:
    return {line["test"]: line for line in map(json.loads, results.read_text().splitlines())}


def entry_for(result: dict[str, Any]) -> dict[str, Any] | None:
    """No reason excuses a crash or a hang, and each holds only for the messages that it names."""
    listed = tomllib.loads(LISTED.read_text())["difference"]
    for entry in listed if result["outcome"] in ("refused", "failed") else ():
        is_named = any(test in result["test"] for test in entry["tests"])
        if is_named and any(text in result["message"] for text in entry.get("messages", [""])):
            return entry
    return None


def under_mylaunch(
    suite: str, checkout: Path, tests: list[str], results: Path, *flags: str
) -> list[dict[str, Any]]:
    """The results of those that do not pass."""
    (only := results.with_suffix(".txt")).write_text("\n".join(tests))
    launcher = [ROOT / "scripts/mylaunch", "--nproc-per-node=1", f"--log_dir={results.parent}"]
    run_side([*launcher, *flags], [suite, checkout], results, f"--only={only}")
    found = {test: {"test": test, "outcome": "not run", "message": ""} for test in tests}
    return [
        result | {"log": forks.log_of(results.with_suffix(""), test, 0)}
        for test, result in (found | read(results)).items()
        if result["outcome"] != "passed"
    ]


def compare(suite: str, checkout: Path, args: argparse.Namespace) -> bool:
    stock, ours, untuned = (
        args.results / f"{suite}-{side}.jsonl" for side in ("stock", "mylaunch", "untuned")
    )
    if not (args.matching is not None and stock.exists()):
        run_side([], [suite, checkout], stock, f"--sets={args.sets}")
    passing = [test for test, result in read(stock).items() if result["outcome"] == "passed"]
    wanted = [test for test in passing if any(text in test for text in args.matching or [""])]
    if not wanted:
        print(f"{suite}: no test to compare. See {stock.with_suffix('.log')}.")
        return bool(passing)
    different = under_mylaunch(suite, checkout, wanted, ours)
    new = [result for result in different if not entry_for(result)]
    # Such a test stops at a look inside ZeRO. Without the tuning, its later checks run too.
    if tuned := [r["test"] for r in different if (entry_for(r) or {}).get("is_tuning")]:
        new += under_mylaunch(suite, checkout, tuned, untuned, "--set=tuning=false")
    for result in new:
        print(f"{result['test']}\n  {result['outcome']}: {result['message']}\n  {result['log']}")
    print(
        f"{suite}: of {len(wanted)} tests that pass on stock, {len(wanted) - len(different)} pass "
        f"under mylaunch, {len(different) - len(new)} differ for a listed reason, and {len(new)} "
        "without one."
    )
    return not new


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for suite in "deepspeed", "accelerate":
        parser.add_argument(f"--{suite}", type=Path, metavar="CHECKOUT")
    parser.add_argument("--results", type=Path, default=Path("build/upstream"))
    parser.add_argument("--sets", type=int, default=3, help="parameter sets to run of each test")
    parser.add_argument(
        "--matching", nargs="*", help="only tests with these in their id, against stock's last run"
    )
    args = parser.parse_args()
    checkouts = {name: path for name in ("deepspeed", "accelerate") if (path := vars(args)[name])}
    if not checkouts:
        parser.error("name a checkout: make test-upstream DEEPSPEED=PATH ACCELERATE=PATH")
    for path in checkouts.values():
        if not (path / "tests").is_dir():
            parser.error(f"{path} has no folder `tests`. Name the root of the project's checkout.")
    args.results = args.results.absolute()
    args.results.mkdir(parents=True, exist_ok=True)
    agree = [compare(name, path.absolute(), args) for name, path in checkouts.items()]
    sys.exit(not all(agree))


main()
