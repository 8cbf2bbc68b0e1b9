"""This process is the only rank. The others are taken to do what it does, at the same moment."""

import sys
from typing import Any

from ...runtime import host_memory
from ...runtime.seams import answers, apply_on_import, wraps
from ..observation import Request

OURS, ZERO = __name__.partition(".")[0], "deepspeed.runtime.zero"
answers(__name__, f"{OURS}.config.agreement", "agree", None)
answers(__name__, f"{OURS}.tensors.rank_rendezvous", "all_come", True)
answers(__name__, f"{OURS}.tensors.quorum", "_meet_to_write", (True, True))
answers(__name__, f"{OURS}.tensors.side_group", "connect", None)
answers(__name__, f"{OURS}.tensors.shard_server", "Exchange._wait_for_all", None)
answers(__name__, f"{OURS}.sharding.comparison", "Comparison.compare", None)
# There are no values that could show a gradient at a pad.
answers(__name__, f"{OURS}.tuning.padding.checks", "_read", [False, True])
# Filler can overflow, and a skipped step would leave out the optimizer's state.
answers(__name__, f"{ZERO}.stage3", "DeepSpeedZeroOptimizer_Stage3.has_overflow", False)
answers(__name__, f"{ZERO}.stage_1_and_2", "DeepSpeedZeroOptimizer.has_overflow", False)


@wraps(f"{OURS}.checkpoints.early", "_agreed", "own")
def as_this_rank_finds(original: Any, model: str, own: str | None) -> str | None:
    return own


@wraps(f"{OURS}.tuning.budget.meter", "GpuMeter.__init__")
def with_a_gpu_of_its_own(original: Any, meter: Any, *args: Any) -> None:
    original(meter, *args)
    meter._sharing = 1


def install(request: Request) -> None:
    answers(__name__, host_memory.__name__, "available", request.host_bytes)
    apply_on_import(sys.modules[__name__])
