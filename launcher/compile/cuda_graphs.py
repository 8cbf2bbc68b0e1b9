"""Where CUDA graphs cannot be replayed, the rest of the user's mode holds without them.

A CUDA graph is tied to its weights' addresses. ZeRO-3 gathers them anew for each call, and torch
2.13 then records another graph, without limit. Under `no_grad` each compiled call also frees the
outputs of the one before, which are the next block's inputs.
"""

from typing import Any

from ..errors import Refusal
from ..runtime import ranks

OPTION = "triton.cudagraphs"
WHEN = (
    "CUDA graphs work only on a whole model whose weights stay in place: ZeRO stage 0 to 2, with "
    "dynamo.use_regional_compilation set to false."
)


def left_out(options: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `torch.compile`, less their CUDA graphs."""
    from torch._inductor import config, list_mode_options

    if options["backend"] == "cudagraphs":
        raise Refusal(f"dynamo.backend is cudagraphs. {WHEN} Or use inductor.")
    if options["backend"] != "inductor":
        return options
    chosen = list_mode_options(options["mode"]) if options["mode"] else options["options"] or {}
    if not chosen.get(OPTION, config.triton.cudagraphs):
        return options
    ranks.warn(f"Compiling without the CUDA graphs that were asked for. {WHEN}")
    return options | {"mode": None, "options": {**chosen, OPTION: False}}
