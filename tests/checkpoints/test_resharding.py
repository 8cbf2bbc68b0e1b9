"""A checkpoint resumes on another number of ranks."""

import pytest
import torch


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.long
def test_from_two_ranks_to_one_and_to_three(launch, tmp_path):
    first = launch(tmp_path, {}, "resumable.py", "save")
    assert first.status == 0, first.stderr
    saved = contents(tmp_path / "saved")
    assert not list(tmp_path.glob("saved/trainer/*/*.safetensors"))  # nobody asked for a gather
    for ranks in 1, 3:
        job = launch(tmp_path, {}, "resumable.py", f"on{ranks}", ranks=ranks)
        assert job.status == 0, job.stderr
        assert job.stderr.count(f"(step 2) from 2 ranks to {ranks}") == 10
        assert "global batch" not in job.stderr
        for file in tmp_path.glob("save-*.pt"):
            found = torch.load(file.with_name(file.name.replace("save", f"on{ranks}")))
            torch.testing.assert_close(found, torch.load(file), atol=2e-5, rtol=0, msg=file.name)
    assert contents(tmp_path / "saved") == saved
    assert not list(tmp_path.rglob(".mylaunch-*"))
