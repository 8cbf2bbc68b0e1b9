"""`zero3_init_flag: false`: transformers builds models whole, and the engine shards them.

Alone the flag has no effect, since transformers asks only for the stage:
https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/integrations/deepspeed.py
"""

import functools
from typing import Any

from ..runtime.callers import Scope
from ..runtime.seams import replaces, wraps

MODULE = "transformers.modeling_utils"
_building = Scope()


@replaces(MODULE, "PreTrainedModel.from_pretrained")
@replaces(MODULE, "PreTrainedModel._from_config")
def note_the_build(original: Any) -> Any:
    @functools.wraps(original.__func__)
    def build(*args: Any, **kwargs: Any) -> Any:
        with _building.entered():
            return original.__func__(*args, **kwargs)

    return classmethod(build)


@wraps("transformers.integrations.deepspeed", "is_deepspeed_zero3_enabled")
def not_while_building(original: Any) -> bool:
    return original() and not _building.active
