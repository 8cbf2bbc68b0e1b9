"""Without overlays, a script still reads back what it has written."""

import subprocess
import sys

from tests.support import ROOT

OVERLAID = """
import glob, os, pathlib, shutil, sys, tempfile
from launcher.isolation.redirect import Redirect
os.chdir(sys.argv[1])
os.environ["MYLAUNCH_WRITABLE"] = sys.argv[2]
Redirect(sys.argv[2]).install()
os.makedirs("out/new/deep")
pathlib.Path("out/new/deep/file").write_text("new")
with open("out/old/file", "r+") as file:
    file.write("N")
assert pathlib.Path("out/old/file").read_text() == "Neal"
assert sorted(os.listdir("out")) == ["new", "old"]
shutil.copytree("out/new", "out/copy")
os.replace("out/copy", "out/moved")
assert open(glob.glob("out/moved/*/file")[0]).read() == "new"
os.symlink("moved", "out/latest")
tempfile.NamedTemporaryFile(dir="out").close()
os.rename("kept", "gone"), os.remove("kept"), shutil.rmtree("out/old"), shutil.rmtree("out")
open("missing/file", "w")
"""


def test_nothing_that_python_writes_or_deletes_is_real(tmp_path):
    (tmp_path / "real/out/old").mkdir(parents=True)
    for name in ("out/old/file", "kept"):
        (tmp_path / "real" / name).write_text("real")
    before = {path: path.is_file() and path.read_text() for path in tmp_path.glob("real/**/*")}
    command = [sys.executable, "-c", OVERLAID, tmp_path / "real", tmp_path / "scratch"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert done.stderr.splitlines()[-1].startswith("FileNotFoundError"), done.stderr
    assert "missing" in done.stderr.splitlines()[-1]
    assert {
        path: path.is_file() and path.read_text() for path in tmp_path.glob("real/**/*")
    } == before
