"""A ZeRO-3 engine without an optimizer can neither save nor load a checkpoint (DeepSpeed 0.20).

`accelerator.save_state` asks that of each prepared model, a teacher or reference model too:
https://github.com/huggingface/accelerate/issues/3140
"""

from pathlib import Path
from typing import Any

from ..weights import frozen
from .seam import wraps

ENGINE = "deepspeed.runtime.engine"


def _is_sharded_and_frozen(engine: Any) -> bool:
    return type(engine.optimizer).__name__ == "DeepSpeedZeRoOffload"


@wraps(ENGINE, "DeepSpeedEngine.save_checkpoint", "save_dir", "tag")
def save(original: Any, engine: Any, save_dir: Any, tag: Any = None, *a: Any, **k: Any) -> Any:
    if not _is_sharded_and_frozen(engine):
        return original(engine, save_dir, tag, *a, **k)
    frozen.save(engine, Path(save_dir, str(tag or frozen.DEFAULT_TAG)))
    return True


@wraps(ENGINE, "DeepSpeedEngine.load_checkpoint", "load_dir", "tag")
def load(original: Any, engine: Any, load_dir: Any, tag: Any = None, *a: Any, **k: Any) -> Any:
    folder = Path(load_dir, str(tag or frozen.DEFAULT_TAG))
    if not (_is_sharded_and_frozen(engine) and frozen.is_in(folder)):
        return original(engine, load_dir, tag, *a, **k)
    frozen.load(engine, folder)
    return str(folder), {}
