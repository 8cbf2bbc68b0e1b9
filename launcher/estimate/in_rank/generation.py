"""`generate` at its longest. All but its last tokens are added to the prompt, to take two calls."""

import copy
from typing import Any

import torch

from ...runtime.seams import wraps
from .observer import current

LAST_TOKENS = 2
# With these the prompt cannot simply be made longer, and every token is generated.
ALONG_THE_PROMPT = ("inputs_embeds", "token_type_ids", "position_ids", "decoder_input_ids")


@wraps("transformers.generation.utils", "GenerationMixin.generate")
def at_its_longest(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    observer = current()
    kwargs = dict(zip(("inputs", "generation_config"), args, strict=False)) | kwargs
    name = "inputs" if kwargs.get("inputs") is not None else "input_ids"
    config = kwargs["generation_config"] = copy.deepcopy(
        kwargs.get("generation_config") or model.generation_config
    )
    asked = {key: kwargs.pop(key, None) for key in ("max_new_tokens", "max_length")}
    for key in asked:
        defaults = getattr(config, key), getattr(model.generation_config, key)
        asked[key] = next(filter(None, (asked[key], *defaults)), None)
    prompt: Any = kwargs.get(name)
    is_seq2seq = model.config.is_encoder_decoder
    length = 1 if is_seq2seq or prompt is None else prompt.shape[1]
    new = asked["max_new_tokens"] or max((asked["max_length"] or length + 20) - length, 1)
    observer.assume(f"generate makes all of its {new:,} tokens; their time is left out.")
    observer.evaluates()
    can_extend = prompt is not None and not any(key in kwargs for key in ALONG_THE_PROMPT)
    if can_extend and (extra := new - LAST_TOKENS) > 0:
        new = LAST_TOKENS
        if is_seq2seq:
            shape = len(prompt), 1 + extra
            kwargs["decoder_input_ids"] = torch.zeros(shape, dtype=torch.long, device=prompt.device)
        else:
            kwargs[name] = torch.cat([prompt, prompt[:, -1:].expand(-1, extra)], 1)
            if (mask := kwargs.get("attention_mask")) is not None:
                kwargs["attention_mask"] = torch.nn.functional.pad(mask, (0, extra), value=1)
    kwargs.pop("min_new_tokens", None)
    config.max_new_tokens = config.min_new_tokens = new
    return original(model, **kwargs)
