"""DeepSpeed's own accessors of gradients see what the script has done to `weight.grad`.

https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/utils/tensor_fragment.py
"""

import contextlib
from typing import Any

import torch
from torch.utils._pytree import tree_flatten

from ..runtime.seams import wraps
from .gradient_access import store_of
from .gradient_store import Phase

FRAGMENT = "deepspeed.utils.tensor_fragment"


@wraps(FRAGMENT, "safe_get_full_grad", "param")
@wraps(FRAGMENT, "safe_get_local_grad", "param")
def read_through_deepspeed(original: Any, param: Any) -> Any:
    """These would return `weight.grad`, and a script expects a tensor that outlasts the step."""
    store = store_of(param)
    if store is None:
        return original(param)
    with store.hidden():
        gradient = original(param)
    is_clipped = gradient is not None and store.phase is Phase.COMPLETE and store.factor is not None
    return gradient * store.factor if is_clipped else gradient


@wraps(FRAGMENT, "safe_set_full_grad", "param")
@wraps(FRAGMENT, "safe_set_local_grad", "param")
@wraps(FRAGMENT, "safe_update_full_grad_vectorized", "param_list")
def write_through_deepspeed(original: Any, *args: Any, **kwargs: Any) -> Any:
    weights = (w for w in tree_flatten((args, kwargs))[0] if isinstance(w, torch.nn.Parameter))
    with contextlib.ExitStack() as stack:
        for store in filter(None, dict.fromkeys(map(store_of, weights))):
            if store.phase is Phase.COMPLETE:
                store.apply_factor()
                stack.callback(store.changed_through_deepspeed)
            stack.enter_context(store.hidden())
        return original(*args, **kwargs)
