"""The arguments of accelerate's two plugins are inputs, read before it fills in its defaults.

Alone, a TorchDynamoPlugin's defaults look like typed values. A DeepSpeedPlugin knows only the
config that it is handed, fills stage 2 and `steps_per_print` over it, and fails on an unknown
`auto`:
https://github.com/huggingface/accelerate/blob/v1.16.0/src/accelerate/utils/dataclasses.py
"""

from typing import Any

from ..config.settings import AUTO, Setting, Settings, explicit
from ..runtime.callers import in_script
from ..runtime.seams import bind, wraps
from . import autos, session
from .resolve import STAGE

DATACLASSES = "accelerate.utils.dataclasses"
KEYS_OF_ARGUMENTS = {
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "gradient_clipping",
    "zero_stage": "zero_optimization.stage",
    "offload_optimizer_device": "zero_optimization.offload_optimizer.device",
    "offload_param_device": "zero_optimization.offload_param.device",
    "offload_optimizer_nvme_path": "zero_optimization.offload_optimizer.nvme_path",
    "offload_param_nvme_path": "zero_optimization.offload_param.nvme_path",
    "zero3_save_16bit_model": "zero_optimization.stage3_gather_16bit_weights_on_model_save",
}


@wraps(DATACLASSES, "TorchDynamoPlugin.__init__", "backend", "options")
def join_the_live_plugin(original: Any, plugin: Any, *args: Any, **kwargs: Any) -> None:
    if session.library_repeats.active:
        original(plugin, *args, **kwargs)
        return
    given = dict(bind(original, plugin, *args, **kwargs).arguments)
    del given["self"]
    current = session.current()
    current.read_plugin_arguments(session.dynamo_settings(given, in_script("TorchDynamoPlugin")))
    current.make_live(plugin)


@wraps(DATACLASSES, "KwargsHandler.to_kwargs")
def against_the_defaults(original: Any, handler: Any) -> Any:
    """It builds a second plugin, to see which fields differ from the defaults."""
    with session.library_repeats.entered():
        return original(handler)


@wraps(DATACLASSES, "DeepSpeedPlugin.__init__", "hf_ds_config", *KEYS_OF_ARGUMENTS)
def with_resolved_config(original: Any, plugin: Any, *args: Any, **kwargs: Any) -> None:
    call = bind(original, plugin, *args, **kwargs)
    given, current = call.arguments, session.current()
    holder: Any = given.get("hf_ds_config")
    own = None if holder == "none" else getattr(holder, "config", holder)
    settings = current.read_config(own, "DeepSpeedPlugin(hf_ds_config=)")
    settings = session.merged(settings, _typed(given))
    if own is None and explicit(current.plan.settings | settings, STAGE) is None:
        settings[STAGE] = Setting(2, "the default of DeepSpeedPlugin")
    resolved = current.resolve(settings)
    config = resolved.deepspeed
    if resolved.accumulation_is_implied:  # the Accelerator works it out again
        config["gradient_accumulation_steps"] = AUTO
    # Upstream would fill `auto` with False, and then the trained model cannot be saved.
    zero = config["zero_optimization"]
    if zero.get("stage3_gather_16bit_weights_on_model_save") == AUTO:
        zero["stage3_gather_16bit_weights_on_model_save"] = True
    steps_per_print = config.get("steps_per_print", AUTO)

    if hasattr(holder, "config"):  # the Trainer keeps this object, and fills it later
        holder.config = config
        holder.set_stage_and_offload()
    else:
        given["hf_ds_config"] = config
    original(*call.args, **call.kwargs)
    if steps_per_print != AUTO:
        plugin.deepspeed_config["steps_per_print"] = steps_per_print


def _typed(given: dict[str, Any]) -> Settings:
    return {
        ("deepspeed", *key.split(".")): Setting(given[name], in_script(f"DeepSpeedPlugin({name}=)"))
        for name, key in KEYS_OF_ARGUMENTS.items()
        if given.get(name) is not None
    }


@wraps(DATACLASSES, "DeepSpeedPlugin.deepspeed_config_process", "prefix", "config")
def fill_what_accelerate_cannot(original: Any, plugin: Any, *args: Any, **kwargs: Any) -> Any:
    if not args and not kwargs.get("prefix"):
        gather = "zero_optimization.stage3_gather_16bit_weights_on_model_save"
        autos.fill(plugin.deepspeed_config, leave=kwargs.keys() - {gather})
    return original(plugin, *args, **kwargs)
