"""A Trainer resumes from a checkpoint of `save_only_model` as under DDP, with a new optimizer.

Under DeepSpeed it looks only for ZeRO's files, and says that there is no checkpoint:
https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/integrations/deepspeed.py
"""

from pathlib import Path
from typing import Any

from ..errors import Refusal
from ..runtime import ranks
from ..runtime.seams import wraps

TRAINER = "transformers.trainer"
WEIGHTS = ("*model*.safetensors", "*model*.bin", "*/adapter_model.*")
OF_OTHER_OPTIMIZERS = ("optimizer.pt", "optimizer.bin", "optimizer_0")


def _has_only_a_model(folder: Path) -> bool:
    return not any(folder.glob("global_step*")) and any(any(folder.glob(w)) for w in WEIGHTS)


@wraps(TRAINER, "deepspeed_load_checkpoint", "checkpoint_path")
def load_shards(
    original: Any, engine: Any, checkpoint_path: Any, *args: Any, **kwargs: Any
) -> None:
    if not _has_only_a_model(folder := Path(checkpoint_path)):
        return original(engine, checkpoint_path, *args, **kwargs)
    if state := next((name for name in OF_OTHER_OPTIMIZERS if (folder / name).exists()), None):
        raise Refusal(
            f"{folder} was saved without DeepSpeed, and ZeRO cannot load its {state}. Resume it "
            f"with the launcher that saved it. To go on with a new optimizer, move {state} away."
        )
    return None


@wraps(TRAINER, "Trainer._load_optimizer_and_scheduler", "checkpoint")
def load_the_model(original: Any, trainer: Any, checkpoint: Any) -> None:
    if not (checkpoint and trainer.is_deepspeed_enabled and _has_only_a_model(Path(checkpoint))):
        return original(trainer, checkpoint)
    ranks.tell(
        f"{checkpoint} holds only the model, as with save_only_model, so the optimizer and the "
        "scheduler start anew, as they do without DeepSpeed."
    )
    return trainer._load_from_checkpoint(checkpoint)
