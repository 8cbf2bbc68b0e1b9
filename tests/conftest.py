import gc

import pytest

pytest_plugins = ["tests.worker.on_ranks"]
gc.set_threshold(300_000, 50, 50)  # see site/sitecustomize.py


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Two lanes for pytest-xdist. The rank tests compute; the launcher's tests mostly wait."""
    for item in items:
        lane = "ranks" if item.nodeid.startswith("tests/worker/") else "launcher"
        if not item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.xdist_group(lane))
