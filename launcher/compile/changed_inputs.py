"""A compiled backward may need a buffer that has changed since, where an eager one has a copy.

torch saves the buffer itself, and recomputes from it what the forward had derived from its old
value. If the graph has changed it, the gradients are wrong. Here whatever is derived directly from
such an input is saved, and so is a copy of a buffer that the graph has made:
https://github.com/pytorch/pytorch/blob/v2.13.0/torch/_functorch/partitioners.py
"""

import contextlib
import traceback
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointPolicy

from ..errors import Refusal
from ..runtime.callers import in_script
from ..runtime.seams import wraps

MUST_SAVE = CheckpointPolicy.MUST_SAVE


@wraps("torch._functorch.partitioners", "force_save_bw_mutation_src", "joint_module")
def save_what_comes_from_them(original: Any, joint_module: torch.fx.GraphModule) -> None:
    original(joint_module)
    for write in joint_module.graph.find_nodes(
        op="call_function", target=torch.ops.aten.copy_.default
    ):
        if write.args[0].op == "placeholder":
            _save_users(write.args[0])
    _save_copies_of_new_buffers(joint_module.graph)


def _save_copies_of_new_buffers(graph: torch.fx.Graph) -> None:
    """Those are the results that get no gradient."""
    inputs, end = graph.find_nodes(op="placeholder"), graph.output_node()
    have_gradients = [getattr(node.meta.get("desc"), "output", None) for node in inputs]
    results: Any = end.args[0]
    for result, role in zip(results, end.meta.get("desc") or (), strict=False):
        if type(role).__name__ != "PlainAOTOutput" or role in have_gradients:
            continue
        is_computed = getattr(result, "op", None) == "call_function" and len(result.users) > 1
        if is_computed and torch.is_tensor(result.meta.get("val")):
            with graph.inserting_after(result):
                copy = graph.call_function(torch.ops.aten.clone.default, (result,))
            copy.meta = result.meta | {"val": result.meta["val"].clone(), "recompute": MUST_SAVE}
            for user in [user for user in result.users if user not in (copy, end)]:
                if not getattr(user.target, "is_view", False):
                    user.replace_input_with(result, copy)


def _save_users(node: torch.fx.Node) -> None:
    for user in node.users:
        if getattr(user.target, "is_view", False):
            _save_users(user)
        elif user.target is not torch.ops.aten.copy_.default and torch.is_tensor(
            user.meta.get("val")
        ):
            user.meta["recompute"] = MUST_SAVE


@contextlib.contextmanager
def refusing_the_rest(blocks: Iterable[Any]) -> Iterator[None]:
    """Round a backward. torch notices a change that was made outside the graph."""
    try:
        yield
    except RuntimeError as error:
        files = (frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__))
        if "an inplace operation" not in str(error) or not any("_aot_autograd" in f for f in files):
            raise
        names = ", ".join(dict.fromkeys(type(block.module).__name__ for block in blocks))
        way = f"'eager_blocks=[{names}]'" if names else "dynamo.disable=true"
        raise Refusal(
            f"{in_script('The backward')} of a compiled block needs a tensor that was changed in "
            f"place after its forward. Assign a new tensor there, or pass --set {way}. torch says: "
            + str(error).partition(" Hint:")[0]
        ) from error
