"""TrainingArguments replace the launcher's config with their own (transformers 5.27).

`torch_compile=True` forces Inductor, defaults count as choices against the config, and on a CPU
bf16 is taken only with `use_cpu`.
"""

import copy
import os
from typing import Any

from ...config.settings import Key, Setting, Settings, explicit
from ...errors import Refusal
from .. import ranks, session
from ..origin import in_script
from ..resolve import ENABLED, PRECISION, auto_cast
from ..tuning import sizes
from ..typed_arguments import parsed_names, typed_in
from .seam import replaces, wraps

MODULE = "transformers.training_args"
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
TYPED = "_mylaunch_typed"


@wraps("argparse", "ArgumentParser.parse_known_args")
def note_parsed_names(original: Any, *args: Any, **kwargs: Any) -> Any:
    namespace, rest = original(*args, **kwargs)
    parsed_names.update(getattr(namespace, "__dict__", ()))
    return namespace, rest


@replaces(MODULE, "TrainingArguments.__new__")
def remember_what_was_typed(_: Any) -> Any:
    """Each subclass has an `__init__` of its own, and some fill fields before they call ours."""

    def new(cls: Any, *args: Any, **kwargs: Any) -> Any:
        arguments = object.__new__(cls)
        if typed := typed_in(cls, kwargs):
            vars(arguments)[TYPED] = typed
        return arguments

    return staticmethod(new)


@wraps(MODULE, "TrainingArguments.__post_init__")
def with_resolved_config(original: Any, arguments: Any) -> None:
    typed = {k: v for k, v in vars(arguments).pop(TYPED, {}).items() if v is not None}
    current = session.current()
    current.request(_compile_request(typed))
    current.read_parallelism(typed.get("parallelism_config"), "TrainingArguments")
    own = current.read_config(arguments.deepspeed or None, "TrainingArguments(deepspeed=)")
    known = current.resolve(own).settings
    for name, key in KEYS_OF_ARGUMENTS.items():
        # The Trainer builds the optimizer itself, unless the config has one.
        if name in typed and (key[:3] != ADAM or any(k[:2] == ADAM[:2] for k in known)):
            setting = Setting(typed[name], in_script(f"TrainingArguments({name}=)"))
            own = session.merged(own, {key: setting})
    if arguments.fp16:
        own |= auto_cast(known, in_script("TrainingArguments(fp16=)"))
    resolved = current.resolve(own)
    _follow(arguments, resolved.settings, typed)
    if arguments.torch_compile or "torch_compile_backend" in typed:
        arguments.torch_compile_backend = resolved.block["backend"]
    if ranks.device_type() == "cpu":
        arguments.use_cpu = True

    config = copy.deepcopy(resolved.deepspeed)
    for dtype in ("bf16", "fp16"):
        config.setdefault(dtype, {}).setdefault("enabled", "auto")
    as_typed, arguments.deepspeed = arguments.deepspeed, config
    try:
        original(arguments)
    finally:
        arguments.deepspeed = as_typed or arguments.deepspeed
        os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    if explicit(resolved.settings, PRECISION):
        arguments.mixed_precision = resolved.settings[PRECISION].value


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
    sizes.fill_auto(holder.config, model)
    try:
        original(holder, args, model, *rest, **kwargs)
    except ValueError as error:
        raise Refusal(f"{in_script('The Trainer')}: {error}") from None
