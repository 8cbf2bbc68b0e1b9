"""Each patch checks its seam."""

import types

import pytest

from launcher.errors import Refusal
from launcher.worker import patches
from launcher.worker.patches.seam import Seam
from tests.support import ROOT


def test_every_seam_is_in_the_installed_packages():
    assert [problem for _, problem in patches.check_seams() if problem] == []


@pytest.mark.parametrize("upstream", [{}, {"initialize": lambda renamed: None}])
def test_a_moved_seam_names_the_package_and_its_version(upstream):
    seam = Seam("example", "deepspeed", "initialize", ("config",), lambda original: original)
    with pytest.raises(Refusal, match=r"deepspeed \d+\.\d+\S* does not fit .*`example`"):
        seam.apply(types.SimpleNamespace(**upstream))


def test_the_table_of_patches_is_complete():
    page = (ROOT / "docs/architecture.md").read_text()
    assert [seam.patch for seam in patches.declared() if f"| `{seam.patch}` |" not in page] == []
