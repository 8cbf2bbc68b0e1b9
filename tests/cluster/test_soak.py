"""The soak has to see the faults that it counts."""

from types import SimpleNamespace

import pytest

from scripts.soak.__main__ import Soak


@pytest.mark.parametrize(
    ("saves", "resumed", "lost"),
    [
        (False, (4, 4.0), False),
        (False, (1, 1.0), True),
        (False, (4, 9.9), True),
        (True, (6, 6.0), False),
        (True, (4, 4.0), True),
    ],
)
def test_a_lost_checkpoint_is_seen(tmp_path, saves, resumed, lost):
    soak = Soak(tmp_path / "soak", tmp_path / "counting.py")
    soak.reference = {step: float(step) for step in range(1, 9)}
    first = SimpleNamespace(losses=lambda: list(soak.reference.items())[:5])
    assert soak.check_losses(first, saves=saves) == []
    assert bool(soak.check_losses(SimpleNamespace(losses=lambda: [resumed]), saves=False)) == lost
