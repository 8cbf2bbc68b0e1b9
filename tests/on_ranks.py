"""A pytest plugin for tests that run inside the ranks of a real job.

A test marked `ranks(config, count=2)` runs on every rank of `mylaunch -m pytest`, as if the job had
been started with that config. A launch costs more than a test, so all selected tests with the same
count share one. With `--on-gpus` the ranks use CUDA.
"""

import gc
import json
import os
from pathlib import Path
from unittest import mock

import pytest

from tests import gpus, jobs
from tests.support import ROOT

IN_A_RANK = "MYLAUNCH_JOB" in os.environ
REPORTS = "reports-{}.json"
BATCH_SECONDS = 1500  # with the long tests, the batch of two ranks can take 15 minutes
_jobs, _reports = {}, {}


def pytest_addoption(parser):
    parser.addoption("--on-gpus", action="store_true", help="run the ranks of each job on CUDA")
    parser.addoption("--backend", help="compile the `ranks` tests with this in place of aot_eager")


def _mark(item):
    return item.get_closest_marker("ranks")


def _count(item):
    return _mark(item) and _mark(item).kwargs.get("count", 2)


def _id(item):
    return item.nodeid.partition("@")[0]  # pytest-xdist appends the name of the group


def _launcher(config):
    return gpus.launch_on_gpus if config.getoption("on_gpus") else jobs.launch


@pytest.fixture(scope="session")
def launch(pytestconfig):
    """For a test that needs a job of its own."""
    return _launcher(pytestconfig)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items if not IN_A_RANK else ():
        if _mark(item):
            item.add_marker(pytest.mark.xdist_group(f"ranks-{_count(item)}"))
            item.add_marker(pytest.mark.timeout(BATCH_SECONDS + 20))


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(fixturedef, request):
    """Outside the ranks a `ranks` test only reads their reports, so its own fixtures do not run."""
    is_the_modules = fixturedef.func.__module__ == getattr(request.node, "module", pytest).__name__
    if IN_A_RANK or not (is_the_modules and _mark(request.node)):
        return (yield)
    with mock.patch.object(fixturedef, "func", lambda **_: None):
        return (yield)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Outside the ranks, a `ranks` test passes if it has passed on all of them."""
    count = _count(pyfuncitem)
    if not count or IN_A_RANK:
        return None
    if count not in _jobs:
        _jobs[count] = _launch_batch(pyfuncitem.session, count)
    job = _jobs[count]
    files = [job.folder / REPORTS.format(rank) for rank in range(count)]
    reports = [json.loads(file.read_text()) if file.exists() else {} for file in files]
    own = [each.get(_id(pyfuncitem), (None, job.stderr[-4000:], 0)) for each in reports]
    # A rank that fails alone leaves the others waiting, with no report. Its own has the cause.
    for rank, (outcome, text, _) in sorted(enumerate(own), key=lambda pair: pair[1][0] is None):
        if outcome == "skipped":
            pytest.skip(text)
        if outcome != "passed":
            pytest.fail(f"On rank {rank}:\n{text}", pytrace=False)
    return True


def _launch_batch(session, count):
    ids = [f"{ROOT}/{_id(item)}" for item in session.items if _count(item) == count]
    options = ["--quiet", "--tb=short", "-p", "no:cacheprovider", "-m", "ranks"]
    if backend := session.config.getoption("backend"):
        options.append(f"--backend={backend}")
    folder = session.config._tmp_path_factory.mktemp(f"ranks-{count}-")
    # The first variable keeps other plugins out, whose imports each rank would pay for.
    env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1, "PYTEST_ADDOPTS": None}
    # The other cores are in use, and a failed check in a threaded Inductor kernel aborts the rank.
    env["OMP_NUM_THREADS"] = 1
    # The budget's patches are applied only if the job starts with one. A test's own config decides.
    config = {"dynamo": {"backend": "no"}, "memory_budget": "auto"}
    command = [folder, config, "pytest", *options, *ids]
    return _launcher(session.config)(*command, ranks=count, env=env, timeout=BATCH_SECONDS)


@pytest.fixture(autouse=True)
def _as_in_a_new_job(request):
    if not IN_A_RANK:
        yield
        return
    from harness import start_anew

    [config] = _mark(request.node).args or [{}]
    backend = request.config.getoption("backend")
    if backend and config.get("dynamo") == {"backend": "aot_eager"}:
        config = config | {"dynamo": {"backend": backend}}
    environment = os.environ.copy()
    gc.collect()
    gc.freeze()  # or each collection walks all of the libraries again
    start_anew(config)
    yield
    os.environ.clear()
    os.environ.update(environment)


def pytest_runtest_logreport(report):
    if IN_A_RANK and (report.when == "call" or not report.passed):
        _reports[report.nodeid] = report.outcome, report.longreprtext, report.duration
        Path(REPORTS.format(os.environ["RANK"])).write_text(json.dumps(_reports))


def pytest_sessionfinish(session):
    if IN_A_RANK:
        session.exitstatus = 0  # or a failing rank would stop the others before they report
