"""A ZeRO checkpoint does not say what model it holds (DeepSpeed 0.20), so an export cannot load.

This puts the transformers config, and a PEFT adapter's, beside the shards.
"""

from pathlib import Path
from typing import Any

from .seam import wraps


@wraps("deepspeed.runtime.engine", "DeepSpeedEngine._save_checkpoint", "save_dir", "tag")
def with_config(original: Any, engine: Any, save_dir: Any, tag: Any, *a: Any, **k: Any) -> Any:
    result = original(engine, save_dir, tag, *a, **k)
    if engine.global_rank == 0:
        adapter = getattr(engine.module, "peft_config", {}).get("default")
        config: Any = getattr(engine.module, "config", None)
        folder = Path(save_dir, str(tag))
        if adapter:
            adapter.save_pretrained(folder)
        elif hasattr(config, "to_json_file"):
            config.to_json_file(folder / "config.json")
    return result
