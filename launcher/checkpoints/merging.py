"""`mylaunch export --merge`: an adapter and its base as one model, through PEFT."""

import contextlib
import importlib.util
import re
from pathlib import Path
from typing import Any

from ..errors import Refusal
from ..runs.directory import read_json
from .saving import BASE_CONFIG

# What PEFT adds to the name of a base model's weight.
WRAPPED = re.compile(r"^base_model\.model\.|\.base_layer(?=\.)|\.original_module(?=\.)")


def merge_adapter(folder: Path, saved: dict[str, Any], draft: Path, dtype: Any, base: Any) -> None:
    """Replace the adapter in `draft` by the merged model. `saved` has the checkpoint's weights."""
    if importlib.util.find_spec("peft") is None:
        raise Refusal("--merge needs PEFT. Install it: pip install peft.")
    import peft
    import transformers

    adapter = peft.PeftConfig.from_pretrained(str(draft))
    if adapter.is_prompt_learning:
        raise Refusal("A prompt-tuning adapter changes no weight, so it cannot be merged.")
    own = {WRAPPED.sub("", name): w for name, w in saved.items() if ".default" not in name}
    # Buffers are always saved, frozen weights not by the Trainer, nor at stage 1.
    saved_config = read_json(folder / BASE_CONFIG)
    # A quantized base is no use to merge into, so the model that it was made from is taken.
    is_quantized = saved_config.pop("quantization_config", None)
    has_base = any(".base_layer." in name for name in saved) and saved_config and not is_quantized
    source = base or (None if has_base else adapter.base_model_name_or_path)
    if not (source or has_base):
        raise Refusal(
            f"{folder} does not say what the adapter's base model is. Name it with --base."
        )
    try:
        if saved_config:  # it has the head that was trained, such as a classifier
            config = transformers.AutoConfig.for_model(**saved_config)
        else:
            config = transformers.AutoConfig.from_pretrained(source)
        weights = None if source else {name: w.contiguous().to(dtype) for name, w in own.items()}
        model = _model_class(config).from_pretrained(
            source, config=config, state_dict=weights, dtype=dtype
        )
    except Refusal:
        raise
    except (OSError, ValueError) as error:
        raise Refusal(f"Cannot load the base model {source}: {error} Use --base.") from None
    merged = peft.PeftModel.from_pretrained(model, str(draft)).merge_and_unload(safe_merge=True)
    for file in draft.glob("adapter_*"):
        file.unlink()
    merged.save_pretrained(draft)
    if (origin := source or adapter.base_model_name_or_path) and not any(
        draft.glob("*token*.json")
    ):
        with contextlib.suppress(OSError, ValueError):  # it has none, or is out of reach
            if transformers.utils.cached_file(origin, "tokenizer_config.json"):
                transformers.AutoTokenizer.from_pretrained(origin).save_pretrained(draft)


def _model_class(config: Any) -> Any:
    import transformers

    name = (config.architectures or [""])[0]
    if not hasattr(transformers, name):
        raise Refusal("The checkpoint does not name its model's class. Name the base with --base.")
    return getattr(transformers, name)
