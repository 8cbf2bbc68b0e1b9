"""Wherever `save_state` is cut off, the folder resumes as one whole save."""

import itertools
import os

import pytest
import torch
from harness import whole
from loops import adamw, sharded, steps


class Killed(BaseException):
    pass


def with_a_scheduler(model):
    [optimizer] = adamw(model)
    return [optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)]


def save_until(job, folder, operations, monkeypatch):
    """Whether the save has ended. After the kill, no clean-up changes a file either."""
    count = itertools.count()

    def counted(original):
        def operation(*args, **kwargs):
            if next(count) >= operations:
                raise Killed
            return original(*args, **kwargs)

        return operation

    with monkeypatch.context() as patch:
        for name in "rename", "replace", "unlink", "rmdir":
            patch.setattr(os, name, counted(getattr(os, name)))
        patch.setattr(torch, "save", counted(torch.save))
        try:
            job.accelerator.save_state(folder)
        except Killed:
            return False
    return True


@pytest.mark.ranks({}, count=1)
def test_a_kill_at_every_file_operation(monkeypatch):
    job, resumed_at = sharded(with_a_scheduler), []
    scheduler = job.objects[1].scheduler
    steps(job, 1)
    job.accelerator.save_state("start")
    steps(job, 3, first=1)
    expected = whole(job.model)
    for operations in itertools.count():
        job.accelerator.load_state("start")
        job.accelerator.save_state(folder := f"cut-{operations}")
        steps(job, 1, first=1)
        has_ended = save_until(job, folder, operations, monkeypatch)
        job.accelerator.load_state(folder)
        resumed_at.append(step := scheduler.last_epoch)
        steps(job, 4 - step, first=step)
        torch.testing.assert_close(whole(job.model), expected)
        if has_ended:
            break
    assert resumed_at == sorted(resumed_at) and resumed_at.count(2) > 3 < resumed_at.count(1)
    assert not [name for name in os.listdir(folder) if name.startswith(".")]
