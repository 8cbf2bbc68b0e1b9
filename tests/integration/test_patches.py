"""Each patch checks its seam."""

import importlib.util
import re
import types
from collections import Counter
from pathlib import Path

import pytest
import torch

from launcher.config.load import load_plan
from launcher.errors import Refusal
from launcher.integration import patches, session
from launcher.runtime.seams import Seam
from tests.support import ROOT

PACKAGE = ROOT / "launcher"


def test_every_seam_is_in_the_installed_packages():
    assert [problem for _, problem in patches.check_seams() if problem] == []


@pytest.mark.parametrize("upstream", [{}, {"initialize": lambda renamed: None}])
def test_a_moved_seam_names_the_package_and_its_version(upstream):
    seam = Seam("example", "deepspeed", "initialize", ("config",), lambda original: original)
    with pytest.raises(Refusal, match=r"deepspeed \d+\.\d+\S* does not fit .*`example`"):
        seam.apply(types.SimpleNamespace(**upstream))


def test_every_patch_is_in_the_list():
    declares = re.compile(r"^@(wraps|replaces)\(", re.M)
    files = [file for file in PACKAGE.rglob("*.py") if declares.search(file.read_text())]
    found = [".".join(file.relative_to(PACKAGE).with_suffix("").parts) for file in files]
    of_real_jobs = (name for name in found if not name.startswith(("estimate.", "isolation.")))
    assert sorted(of_real_jobs) == sorted(patches.PATCHES)


def test_no_upstream_name_is_wrapped_twice():
    names = Counter((seam.module, seam.name) for seam in patches.seams())
    assert len(names) > 100 and [name for name, count in names.items() if count > 1] == []


@pytest.mark.parametrize("patch", patches.PATCHES)
def test_a_patch_links_what_it_mends(patch):
    text = importlib.import_module(f"launcher.{patch}").__doc__
    assert re.search(r"https://github.com/\S+/(blob|issues|pull)/", text)
    for package, path in re.findall(r"/blob/[^/]+/(?:src/)?(\w+)/(\S+)", text):
        if spec := importlib.util.find_spec(package):  # a front end need not be installed
            assert (Path(spec.origin).parent / path).exists()


def test_a_moved_seam_that_only_speed_needs_is_a_warning(capsys):
    seam = Seam("example", "peft", "gone", (), lambda original: original, optional=True)
    seam.apply(types.SimpleNamespace())
    assert "The job goes on without that patch" in capsys.readouterr().err


def test_an_optional_patch_is_left_out_whole(monkeypatch, capsys):
    module = types.SimpleNamespace(here=(here := lambda: None))
    seams = [Seam("example", "deepspeed", n, (), lambda _: None) for n in ("here", "gone")]
    monkeypatch.setattr(patches, "seams", lambda names: seams if "example" in names else [])
    monkeypatch.setattr(patches, "OPTIONAL", {"example": []})
    monkeypatch.setattr(patches, "applies", lambda _: True)
    monkeypatch.setattr(patches, "_located", lambda seam: seam.locate(module) and module)
    patches.apply_the_rest.__wrapped__()
    assert module.here is here
    assert "deepspeed.gone is gone" in capsys.readouterr().err


def test_a_job_without_an_engine_finds_torch_as_it_is(launch, tmp_path):
    job = launch(tmp_path, {"launch": {}}, "no_engine.py", ranks=1)
    assert job.stdout.split() == ["False", "True"], job.stderr


FOR_CPUS = {"sharding.gloo", "libraries.cpu_ranks"}
FOR_CPUS |= {"tuning.shared_memory", "tuning.instruction_sets"}
FOR_GPUS = {"compile.alignment", "tensors.side_stream"}
WITH_A_BUDGET = {"sharding.keeping"}
TUNING = {patch for patch in patches.PATCHES if patch.startswith("tuning.")}
TUNING |= {"compile.loss", *patches.OPTIONAL}


@pytest.mark.parametrize(
    ("device", "text", "left_out"),
    [
        ("cpu", "launch: {}", FOR_GPUS | WITH_A_BUDGET),
        ("cuda", "memory_budget: auto", FOR_CPUS),
        ("cpu", "tuning: false", FOR_GPUS | TUNING),
    ],
)
def test_a_patch_is_applied_only_where_it_belongs(device, text, left_out, tmp_path, monkeypatch):
    (tmp_path / "config.yaml").write_text(text)
    plan = load_plan(tmp_path / "config.yaml", [])
    monkeypatch.setattr(session, "_current", session.Session(plan, plan.settings, supervised=True))
    monkeypatch.setenv("DS_ACCELERATOR", device)
    monkeypatch.setenv("ACCELERATE_DEEPSPEED_ZERO3_INIT", "false")
    assert {patch for patch in patches.PATCHES if not patches.applies(patch)} == left_out


def test_the_alignment_of_weights_is_checked_at_each_call():
    from torch._inductor.compile_fx import get_input_idxs_to_check as upstream

    from launcher.compile.alignment import check_weights_too

    with torch._subclasses.FakeTensorMode():
        weight, activations = (torch.empty(8, device="cuda") for _ in range(2))
    assert upstream([weight, activations], [0]) == [1]
    assert check_weights_too(upstream, [weight, activations], [0]) == [0, 1]
