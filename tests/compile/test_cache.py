"""The compile cache."""

import shutil

import pytest

from launcher.compile import archives
from launcher.compile.cache import VARIABLE, folder_for
from launcher.config.load import load_plan
from tests.jobs import launch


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


@pytest.mark.long
def test_another_node_starts_warm_and_survives_damage(tmp_path):
    lasting = tmp_path / "home"

    def run_on(node):
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        (tmp_path / node).mkdir(exist_ok=True)
        config = {"dynamo": {"backend": "inductor"}, "compile_cache": str(lasting)}
        # The headers would be precompiled for each node, which takes longer than all the rest.
        env = {"TMPDIR": tmp_path / node, "TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS": 0}
        job = launch(tmp_path, config, "one_kernel.py", ranks=1, env=env)
        assert job.status == 0, job.stderr
        return job.record["cache_hits"]

    run_on("first")
    [local] = (tmp_path / "first").glob("mylaunch-*-*/")
    assert {file.suffix for file in lasting.rglob("*") if file.is_file()} == {".zip"}

    # The second node has damaged code from an earlier job. It must fetch the graphs' pickles, and
    # with those torch believes that it has everything.
    damaged = [file for file in local.rglob("*") if file.suffix in (".py", ".cpp", ".so")]
    assert {".py", ".so"} <= {file.suffix for file in damaged}
    for file in damaged:
        copy = tmp_path / "second" / file.relative_to(tmp_path / "first")
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    assert run_on("second") >= 1


def node(tmp_path, name, **files):
    local, shared = tmp_path / name, tmp_path / "shared"
    for folder in local / "graphs", shared:
        folder.mkdir(parents=True, exist_ok=True)
    for file, text in files.items():
        (local / "graphs" / file).write_text(text)
    return archives.Archives(shared, local, began=0)


def fetched(cache):
    cache.fetch()
    return {file.name: file.read_text() for file in (cache.local / "graphs").iterdir()}


def test_nodes_add_archives_and_never_change_one(tmp_path):
    node(tmp_path, "a", one="1", two="2").keep()
    [first] = (tmp_path / "shared").iterdir()
    before = first.stat()
    node(tmp_path, "b", one="1").keep()
    assert list((tmp_path / "shared").iterdir()) == [first]
    node(tmp_path, "c", two="2, now whole", three="3").keep()
    assert (first.stat().st_ino, first.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)
    assert fetched(node(tmp_path, "d")) == {"one": "1", "two": "2, now whole", "three": "3"}


@pytest.mark.parametrize("damage", [lambda b: b[:60], lambda b: b[:45] + b"?" * 8 + b[53:]])
def test_a_damaged_archive_is_dropped(tmp_path, damage):
    node(tmp_path, "a", one=str(list(range(99)))).keep()
    [archive] = (tmp_path / "shared").iterdir()
    archive.write_bytes(damage(archive.read_bytes()))
    node(tmp_path, "b", two="2").keep()
    assert fetched(node(tmp_path, "c")) == {"two": "2"}
    assert not archive.exists()


def test_the_oldest_archives_go(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "MOST_BYTES", 300)
    for name in "abc":
        node(tmp_path, name, **{name: name}).keep()
    assert fetched(node(tmp_path, "d")) == {"b": "b", "c": "c"}
