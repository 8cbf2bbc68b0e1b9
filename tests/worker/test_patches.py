"""Each patch checks its seam."""

import types

import pytest
import torch

from launcher.config.load import load_plan
from launcher.errors import Refusal
from launcher.worker import patches, session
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


def test_a_moved_seam_that_only_speed_needs_is_a_warning(capsys):
    seam = Seam("example", "peft", "gone", (), lambda original: original, optional=True)
    seam.apply(types.SimpleNamespace())
    assert "The job goes on without that patch" in capsys.readouterr().err


FOR_CPUS = {"cpu_collectives", "cpu_overlap", "cpu_ranks", "instruction_sets"}
FOR_GPUS = {"weight_alignment"}
TUNING = FOR_CPUS - {"cpu_ranks"} | {
    "hook_costs", "leaf_gradients", "loss_function", "nvme_buffers", "optimizer_step",
    "packed_reduce",
}  # fmt: skip


@pytest.mark.parametrize(
    ("device", "text", "left_out"),
    [
        ("cpu", "launch: {}", FOR_GPUS),
        ("cuda", "launch: {}", FOR_CPUS),
        ("cpu", "tuning: false", FOR_GPUS | TUNING),
    ],
)
def test_a_patch_is_applied_only_where_it_belongs(device, text, left_out, tmp_path, monkeypatch):
    (tmp_path / "config.yaml").write_text(text)
    plan = load_plan(tmp_path / "config.yaml", [])
    monkeypatch.setattr(session, "_current", session.Session(plan, plan.settings))
    seams = patches.declared()
    monkeypatch.setenv("DS_ACCELERATOR", device)
    assert {seam.patch for seam in seams if not seam.wanted} == left_out


def test_the_alignment_of_weights_is_checked_at_each_call():
    from torch._inductor.compile_fx import get_input_idxs_to_check as upstream

    from launcher.worker.patches.weight_alignment import check_weights_too

    with torch._subclasses.FakeTensorMode():
        weight, activations = (torch.empty(8, device="cuda") for _ in range(2))
    assert upstream([weight, activations], [0]) == [1]
    assert check_weights_too(upstream, [weight, activations], [0]) == [0, 1]
