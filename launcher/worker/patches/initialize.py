"""`deepspeed.initialize` knows only the script's config, and never compiles (DeepSpeed 0.20)."""

import copy
from typing import Any

from ...errors import Refusal
from .. import engines
from .seam import bind, wraps


@wraps("deepspeed", "initialize", "args", "model", "optimizer", "config", "config_params")
def initialize(original: Any, *args: Any, **kwargs: Any) -> Any:
    call = bind(original, *args, **kwargs)
    given = call.arguments
    if given.get("model") is None:
        return original(*args, **kwargs)
    configs = [given.pop("config", None), given.pop("config_params", None)]
    for name in ("deepspeed_config", "deepscale_config"):
        if getattr(given.get("args"), name, None) is not None:
            configs.append(getattr(given["args"], name))
            # DeepSpeed takes no config beside this one, and the script may still read its args.
            given["args"] = copy.copy(given["args"])
            setattr(given["args"], name, None)
    configs = [config for config in configs if config is not None]
    if any(config != configs[0] for config in configs):
        raise Refusal("deepspeed.initialize is given two different configs. Pass only one.")
    own = configs[0] if configs else None
    return engines.build(given, own, lambda: original(*call.args, **call.kwargs))
