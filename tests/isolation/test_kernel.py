"""Nothing that a trial run writes, renames or deletes outlasts it."""

import ctypes
import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from launcher.errors import Refusal
from launcher.isolation import kernel

NOBODY, PR_SET_DUMPABLE = 65534, 4
DAMAGE = [
    "echo fake > file",
    ": > emptied",
    "rm -r folder",
    "mv moved elsewhere",
    "ln -s linked link && echo fake > link/file",
    "mkdir new",
]


def tree(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def folder():
    """Not pytest's, which another user cannot enter."""
    with tempfile.TemporaryDirectory(prefix="with, a comma ") as name:
        for file in "file", "emptied", "moved", "folder/file", "linked/file":
            (path := Path(name, "real", file)).parent.mkdir(parents=True, exist_ok=True)
            path.write_text("real")
        for own in "scratch", "kept":
            Path(name, own).mkdir()
        yield Path(name)


def refuse(*_):
    raise PermissionError


@pytest.mark.parametrize("user", ["the caller", "nobody"])
@pytest.mark.parametrize("has_namespaces", [True, False])
def test_a_childs_writes_change_no_real_file(folder, has_namespaces, user, monkeypatch):
    if user == "nobody" and os.getuid():
        pytest.skip("The caller is not root either.")
    if not has_namespaces:
        monkeypatch.setattr(kernel, "_unshare", refuse)
    for path in [folder, *folder.rglob("*")] if user == "nobody" else ():
        os.chown(path, NOBODY, NOBODY)
    before = tree(folder / "real")

    def work():
        if user == "nobody":
            os.environ["HOME"] = str(folder)
            os.setgid(NOBODY), os.setuid(NOBODY)
            ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 1)  # as after a login
        os.chdir(folder / "real")
        if not kernel.enter(folder / "scratch", [folder / "kept"]):
            return 77
        failures = [subprocess.call(line, shell=True, timeout=30) != 0 for line in DAMAGE]
        assert failures == [kernel.WRITABLE_VARIABLE in os.environ] * len(DAMAGE)
        (folder / "kept/seen").write_text(Path("file").read_text())
        return 0

    if (status := kernel.in_a_child(work)) == 77:
        pytest.skip("This machine does not offer it.")
    assert status == 0 and tree(folder / "real") == before
    assert (folder / "kept/seen").read_text() in ("real", "fake\n")[: 1 + has_namespaces]


def test_without_any_protection_it_refuses_and_names_the_flag(monkeypatch):
    for way in "_unshare", "_forbid_writes":
        monkeypatch.setattr(kernel, way, refuse)
    with pytest.raises(Refusal, match="pass --unprotected"):
        kernel.require(unprotected=False)
    kernel.require(unprotected=True)
