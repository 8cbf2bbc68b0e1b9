"""A pytest plugin for tests that run inside the ranks of a real job.

A test marked `ranks(config)` runs on every rank of `mylaunch -m pytest`. A launch costs more than
a test, so all selected tests with an equal mark share one. With `--on-gpus` the ranks use CUDA.
"""

import gc
import json
import os
from pathlib import Path

import pytest

from tests.support import ROOT

REPORTS = "reports-{}.json"
_jobs, _reports = {}, {}


def in_a_rank():
    return "MYLAUNCH_JOB" in os.environ


def pytest_addoption(parser):
    parser.addoption("--on-gpus", action="store_true", help="run the `ranks` tests on CUDA")
    parser.addoption("--backend", help="compile the `ranks` tests with this backend instead")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    mark = pyfuncitem.get_closest_marker("ranks")
    if mark is None or in_a_rank():
        return None
    if repr(mark) not in _jobs:
        _jobs[repr(mark)] = _launch(pyfuncitem.session, mark)
    job = _jobs[repr(mark)]
    for rank in range(mark.kwargs.get("count", 2)):
        file = job.folder / REPORTS.format(rank)
        reports = json.loads(file.read_text()) if file.exists() else {}
        outcome, text = reports.get(pyfuncitem.nodeid.partition("@")[0], (None, None))
        if outcome == "skipped":
            pytest.skip(text)
        if outcome != "passed":
            pytest.fail(f"On rank {rank}:\n{text or job.stdout + job.stderr}", pytrace=False)
    return True


def _launch(session, mark):
    from tests.worker.gpus import launch_on_gpus
    from tests.worker.jobs import launch

    # pytest-xdist appends the name of its group to an id.
    together = [item for item in session.items if item.get_closest_marker("ranks") == mark]
    ids = [f"{ROOT}/{item.nodeid.partition('@')[0]}" for item in together]
    options = ["--quiet", "-p", "no:cacheprovider", "-m", "ranks"]
    folder = session.config._tmp_path_factory.mktemp("ranks")
    [config], count = mark.args, mark.kwargs.get("count", 2)
    if backend := session.config.getoption("backend"):
        config = config | {"dynamo": {"backend": backend}}
    command = [folder, config, "pytest", *options, *ids]
    # The variable keeps other plugins out, whose imports each rank would pay for.
    env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1, "PYTEST_ADDOPTS": None}
    if session.config.getoption("on_gpus"):
        return launch_on_gpus(*command, ranks=count, env=env)
    return launch(*command, flags=["--nproc-per-node", count], env=env)


def pytest_runtest_setup(item):
    if in_a_rank():
        import torch

        torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()
        torch.manual_seed(0)
        gc.collect()
        gc.freeze()  # or each collection walks all of the libraries again


def pytest_runtest_logreport(report):
    if in_a_rank() and (report.when == "call" or not report.passed):
        _reports[report.nodeid] = report.outcome, report.longreprtext
        Path(REPORTS.format(os.environ["RANK"])).write_text(json.dumps(_reports))


def pytest_sessionfinish(session):
    if in_a_rank():
        session.exitstatus = 0  # or a failing rank would stop the others before they report
