"""The compile cache."""

import os
import shutil

import pytest

from launcher.config.load import load_plan
from launcher.worker.compile.cache import VARIABLE, folder_for
from tests.worker.jobs import launch


@pytest.mark.parametrize(
    ("text", "overrides", "variable", "expected"),
    [
        ("launch: {}", [], None, "/cache-home/mylaunch/inductor"),
        ("compile_cache: /file", [], None, "/file"),
        ("compile_cache: /file", [], "/variable", "/variable"),
        ("launch: {}", ["compile_cache=/flag"], "/variable", "/flag"),
    ],
)
def test_its_place(tmp_path, monkeypatch, text, overrides, variable, expected):
    monkeypatch.setenv("XDG_CACHE_HOME", "/cache-home")
    monkeypatch.setenv(VARIABLE, variable or "")
    (tmp_path / "config.yaml").write_text(text)
    assert str(folder_for(load_plan(tmp_path / "config.yaml", overrides))) == expected


def test_it_is_reused_and_survives_damage(tmp_path):
    cache = tmp_path / "cache"

    def run():
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        config = {"dynamo": {"backend": "inductor"}}
        job = launch(tmp_path, config, "situations.py", "one_kernel", env={VARIABLE: cache})
        assert job.case("one_kernel")["error"] < 1e-5
        return job.record["cache_hits"]

    run()
    # Only the graphs' pickles stay whole, so that torch believes it has everything.
    damaged = [f for f in cache.rglob("*") if f.suffix in (".py", ".cpp", ".so")]
    assert {".py", ".so"} <= {file.suffix for file in damaged}
    for file in damaged:
        os.truncate(file, file.stat().st_size // 2)
    assert run() >= 1
