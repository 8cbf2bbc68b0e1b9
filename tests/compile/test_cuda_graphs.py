"""What is left of a mode where CUDA graphs cannot be replayed."""

import pytest
import torch

from launcher.compile.cuda_graphs import left_out
from launcher.errors import Refusal

PLAIN = {"backend": "inductor", "mode": None, "options": None}


@pytest.mark.parametrize(
    ("asked", "kept"),
    [
        ({"mode": "reduce-overhead"}, {}),
        ({"mode": "max-autotune"}, {"max_autotune": True}),
        ({"options": {"triton.cudagraphs": True, "dce": True}}, {"dce": True}),
    ],
)
def test_the_rest_reaches_inductor(asked, kept):
    compiled = torch.compile(torch.nn.Identity(), **left_out(PLAIN | asked))
    config = compiled.get_compiler_config()
    assert not config["triton.cudagraphs"]
    assert {name: config[name] for name in kept} == kept


@pytest.mark.parametrize(
    "asked", [{}, {"mode": "max-autotune-no-cudagraphs"}, {"backend": "eager"}]
)
def test_other_settings_are_left_alone(asked):
    assert left_out(PLAIN | asked) == PLAIN | asked


def test_the_backend_that_is_nothing_else_is_refused():
    with pytest.raises(Refusal, match="use_regional_compilation"):
        left_out(PLAIN | {"backend": "cudagraphs"})
