"""The Trainer's arguments are inputs, and they follow the resolved config.

Alone, `deepspeed=` replaces the launcher's config, `torch_compile=True` forces Inductor, defaults
count as choices, and on a CPU bf16 is taken only with `use_cpu`:
https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/training_args.py
https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/trainer.py
"""

import os
from typing import Any

from ..config.settings import Key, Setting, Settings, explicit
from ..errors import Refusal
from ..runtime import ranks
from ..runtime.callers import in_script
from ..runtime.seams import wraps
from . import engine, replaced, session
from .resolve import ENABLED, PRECISION, Resolved, auto_cast
from .typed_arguments import take_typed

ADAM = ("deepspeed", "optimizer", "params")
KEYS_OF_ARGUMENTS: dict[str, Key] = {
    "per_device_train_batch_size": ("deepspeed", "train_micro_batch_size_per_gpu"),
    "gradient_accumulation_steps": ("deepspeed", "gradient_accumulation_steps"),
    "max_grad_norm": ("deepspeed", "gradient_clipping"),
    "learning_rate": (*ADAM, "lr"),
    "adam_epsilon": (*ADAM, "eps"),
    "weight_decay": (*ADAM, "weight_decay"),
    "bf16": ("deepspeed", "bf16", "enabled"),
    "fp16": ("deepspeed", "fp16", "enabled"),
}


@wraps("transformers.training_args", "TrainingArguments.__post_init__")
def with_resolved_config(original: Any, arguments: Any) -> None:
    typed = take_typed(arguments)
    current = session.current()
    ranks.asked_timeout = max(ranks.asked_timeout, typed.get("ddp_timeout", 0))
    current.has_asked |= bool(arguments.deepspeed)
    if not session.uses_deepspeed():
        original(arguments)
        return
    replaced.note_arguments(typed)
    current.request(_compile_request(typed))
    current.read_parallelism(typed.get("parallelism_config"), "TrainingArguments")
    own = current.read_config(arguments.deepspeed or None, "TrainingArguments(deepspeed=)")
    without_arguments = current.resolve(own)
    known = without_arguments.settings
    for name, key in KEYS_OF_ARGUMENTS.items():
        # The Trainer builds the optimizer itself, unless the config has one.
        if name in typed and (key[:3] != ADAM or any(k[:2] == ADAM[:2] for k in known)):
            setting = Setting(typed[name], in_script(f"TrainingArguments({name}=)"))
            own = session.merged(own, {key: setting})
    if arguments.fp16:
        own |= auto_cast(known, in_script("TrainingArguments(fp16=)"))
    resolved = current.resolve(own)
    session.require_data_parallel(resolved)
    _follow(arguments, resolved.settings, typed)
    if arguments.torch_compile or "torch_compile_backend" in typed:
        arguments.torch_compile_backend = resolved.block["backend"]
    if ranks.device_type() == "cpu":
        arguments.use_cpu = True

    as_typed, arguments.deepspeed = arguments.deepspeed, _for_the_trainer(resolved)
    try:
        original(arguments)
    finally:
        # A search fills this config again for each trial, with that trial's arguments.
        arguments.deepspeed = as_typed or _for_the_trainer(without_arguments)
        os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    if explicit(resolved.settings, PRECISION):
        arguments.mixed_precision = resolved.settings[PRECISION].value


def _for_the_trainer(resolved: Resolved) -> dict[str, Any]:
    config = resolved.deepspeed
    for dtype in ("bf16", "fp16"):
        config.setdefault(dtype, {}).setdefault("enabled", "auto")
    return config


def _compile_request(typed: dict[str, Any]) -> Settings:
    request: Settings = {}
    for field in ("backend", "mode"):
        name = f"torch_compile_{field}"
        source = in_script(f"TrainingArguments({name}=)")
        request |= session.dynamo_settings({field: typed.get(name)}, source)
    source = in_script("TrainingArguments(torch_compile=)")
    if typed.get("torch_compile") or (request and typed.get("torch_compile_backend") != "no"):
        request[ENABLED] = Setting(True, source)
    elif "torch_compile" in typed:
        request |= session.dynamo_settings({"backend": "no"}, source)
    return request


def _follow(arguments: Any, settings: Settings, typed: dict[str, Any]) -> None:
    """Give the arguments the resolved values, so that the Trainer's loop agrees with the engine."""
    for name, key in KEYS_OF_ARGUMENTS.items():
        if explicit(settings, key) is not None:
            setattr(arguments, name, settings[key].value)
    for dtype, other in (("bf16", "fp16"), ("fp16", "bf16")):
        if explicit(settings, KEYS_OF_ARGUMENTS[dtype]):
            setattr(arguments, other, False)
    betas = explicit(settings, (*ADAM, "betas")) or ()
    for name, beta in zip(("adam_beta1", "adam_beta2"), betas, strict=False):
        if name not in typed or settings[*ADAM, "betas"].forced:
            setattr(arguments, name, beta)


@wraps("transformers.integrations.deepspeed", "HfTrainerDeepSpeedConfig.trainer_config_finalize")
def finalize(original: Any, holder: Any, args: Any, model: Any, *rest: Any, **kwargs: Any) -> None:
    engine.fill_auto_sizes(holder.config, model)
    try:
        original(holder, args, model, *rest, **kwargs)
    except ValueError as error:
        raise Refusal(f"{in_script('The Trainer')}: {error}") from None
