"""Once any extra output is asked for, a hook breaks the graph in every block (transformers 5.27).

Source: transformers/utils/output_capturing.py. See compile/collected_outputs.py.
"""

from typing import Any

from ..compile.collected_outputs import MODULE, postponing
from .seam import wraps


@wraps(MODULE, "install_output_capuring_hook", "module", "key", optional=True)
def outside_the_graph(original: Any, module: Any, key: str, *args: Any, **kwargs: Any) -> None:
    original(module, key, *args, **kwargs)
    hooks = module._forward_hooks
    newest = next(reversed(hooks))
    hooks[newest] = postponing(hooks[newest], key)
