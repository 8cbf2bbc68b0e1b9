"""Run one project's tests in this process's forks: on stock, or under mylaunch if that started it.

python -m scripts.upstream.side SUITE CHECKOUT RESULTS [--only FILE] [--sets N]
"""

import argparse
import hashlib
import json
import os
import random
import sys
from collections import Counter, defaultdict
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import pytest
import torch
from _pytest import runner, tmpdir

from .. import forks
from .suites import SUITES, Suite

SECONDS = 60


def sample(items: list[Any], sets: int) -> list[Any]:
    """Some parameter sets of each test. Each next one has the values that have been used least."""
    of_function, chosen = defaultdict(list), []
    for item in items:
        of_function[item.nodeid.partition("[")[0]].append(item)
    for cases in of_function.values():
        cases.sort(key=lambda item: hashlib.sha1(item.nodeid.encode()).digest())
        used: Counter[Any] = Counter()
        for _ in range(min(sets, len(cases))):
            best = min(cases, key=lambda item, used=used: sum(used[v] for v in _values(item)))
            cases.remove(best)
            used.update(_values(best))
            chosen.append(best)
    return chosen


def _values(item: Any) -> list[tuple[str, str]]:
    parameters = getattr(getattr(item, "callspec", None), "params", {})
    plain = int | str | torch.dtype
    return [(name, str(value)) for name, value in parameters.items() if isinstance(value, plain)]


def run_test(suite: Suite, item: Any) -> forks.Result | None:
    def shared_by_the_ranks(_: Any, name: str, numbered: bool = True) -> Path:
        (folder := work / name).mkdir(exist_ok=True)
        return folder

    work, tmpdir.TempPathFactory.mktemp = Path.cwd(), shared_by_the_ranks
    torch.manual_seed(int(os.environ["RANK"]))
    random.seed(0)
    suite.before_test(item)
    for report in runner.runtestprotocol(item, log=False):
        if not report.passed:
            print(report.longreprtext)
            return report.result if report.failed else forks.Result("skipped")
    return None


class InForks:
    def __init__(self, args: argparse.Namespace) -> None:
        self._args, self._suite = args, SUITES[args.suite]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, call: Any) -> Any:
        report = yield
        report.result = call.excinfo and forks.result_of(call.excinfo.value)
        return report

    def pytest_runtestloop(self, session: Any) -> bool:
        args, suite = self._args, self._suite
        if args.only:
            wanted = set(args.only.read_text().splitlines())
            items = [item for item in session.items if item.nodeid in wanted]
        else:
            items = sample([i for i in session.items if "nvme" not in i.nodeid.lower()], args.sets)
        jobs = (
            forks.Job(item.nodeid, suite.ranks_of(item), partial(run_test, suite, item))
            for item in items
        )
        with args.results.open("w") as file:
            for name, result in forks.run(jobs, args.results.with_suffix(""), SECONDS):
                print(json.dumps({"test": name, **asdict(result)}), file=file, flush=True)
        return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("--only", type=Path, help="a file with a test's id in each line")
    parser.add_argument("--sets", type=int, default=3)
    args = parser.parse_args()
    os.chdir(args.checkout / "tests")
    sys.path.insert(0, os.getcwd())
    SUITES[args.suite].prepare()
    folders = [folder for folder in SUITES[args.suite].folders if os.path.exists(folder)]
    options = ["--quiet", "--capture=no", "--tb=native", "--continue-on-collection-errors"]
    options += [f"-pno:{name}" for name in ("cacheprovider", "faulthandler", "warnings")]
    pytest.main([*folders, *options, "--rootdir=."], plugins=[InForks(args)])


if __name__ == "__main__":
    main()
