"""Start it with mylaunch on one rank: each case is then a job of two forks of that rank."""

import argparse
import importlib
import json
import sys
from collections import Counter
from dataclasses import asdict
from functools import partial
from pathlib import Path

import transformers

from .. import forks

SECONDS = 45


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweep", choices=["architectures", "adapters", "padding"])
    parser.add_argument("only", nargs="*", help="model types, or PEFT's methods; by default all")
    parser.add_argument("--results", type=Path, default=Path("build/sweep"))
    args = parser.parse_args()
    sweep = importlib.import_module(f".{args.sweep}", __package__)
    cases = sweep.cases()
    if unknown := [name for name in args.only if name not in cases]:
        parser.error(f"there is no case {unknown[0]}")
    transformers.logging.disable_progress_bar()

    jobs = (forks.Job(name, 2, partial(sweep.check, cases[name])) for name in args.only or cases)
    logs, counts = args.results / args.sweep, Counter[str]()
    args.results.mkdir(parents=True, exist_ok=True)
    with logs.with_suffix(".jsonl").open("w") as file:
        for name, result in forks.run(jobs, logs, SECONDS):
            print(json.dumps({"case": name, **asdict(result)}), file=file, flush=True)
            is_passed = result.outcome == "passed"
            counts[f"passed {result.message}".strip() if is_passed else result.outcome] += 1
            if result.outcome not in ("passed", "skipped"):
                print(f"{name} {result.outcome}: {result.message}\n  {forks.log_of(logs, name, 0)}")
    print(f"{args.sweep}: {', '.join(f'{count} {what}' for what, count in counts.most_common())}")
    sys.exit(any(not what.startswith(("passed", "skipped", "refused")) for what in counts))


main()
