"""Each `Trainer.train()` gets an engine, with the optimizer that it would have without DeepSpeed.

Alone, transformers drops `optimizers=` and the state of an earlier `train()`, and an `evaluate()`
before it strips the config:
https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/integrations/deepspeed.py
"""

import copy
from typing import Any

from ..checkpoints import preemption
from ..config.settings import AUTO
from ..errors import Refusal
from ..runtime.callers import in_script
from ..runtime.seams import changed, wraps
from ..step import job
from ..step.accelerate_hooks import MEMBER
from ..step.step import step_of
from . import engine, replaced, session
from .autos import DEFAULTS

TRAINER = "transformers.trainer"
# On transformers' holder of the config.
BEFORE = "_mylaunch_config_before_the_engine"


@wraps(TRAINER, "Trainer.create_accelerator_and_postprocess")
def with_arguments_read(original: Any, trainer: Any) -> Any:
    """The Trainer passes its arguments on to an Accelerator, with their defaults filled in."""
    from accelerate.state import AcceleratorState

    if plugin := trainer.args.deepspeed_plugin:
        _forget_the_last_engine(plugin.hf_ds_config)
        # accelerate takes a plugin only for the first Accelerator of its state.
        if AcceleratorState._shared_state.get("deepspeed_plugins"):
            AcceleratorState._reset_state()
    with session.library_repeats.entered():
        return original(trainer)


def _forget_the_last_engine(holder: Any) -> None:
    """What was filled in or taken out for one engine must not bind the next."""
    if before := vars(holder).pop(BEFORE, None):
        holder.config.clear()
        holder.config.update(before)


@wraps(TRAINER, "deepspeed_init", "num_training_steps", "inference")
def for_an_engine(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    holder = trainer.accelerator.state.deepspeed_plugin.hf_ds_config
    _forget_the_last_engine(holder)
    vars(holder)[BEFORE] = copy.deepcopy(holder.config)
    if not kwargs.get("inference"):
        _refuse_another_precision(trainer.args)
        job.current().planned_steps = kwargs.get("num_training_steps")
        _follow_the_arguments(holder, trainer.args)
        return _with_its_own_optimizer(trainer, holder, lambda: original(trainer, *args, **kwargs))
    holder.config.pop("scheduler", None)
    if holder.is_zero3():
        return original(trainer, *args, **kwargs)
    # Stages 1 and 2 shard only what training needs, so this engine has none.
    holder.config.pop("optimizer", None)
    holder.config["zero_optimization"] = {"stage": 0}
    return None, None


def _refuse_another_precision(arguments: Any) -> None:
    for dtype in "bf16", "fp16":
        if getattr(arguments, f"{dtype}_full_eval") and not getattr(arguments, dtype):
            raise Refusal(
                f"{in_script('trainer.train()')}: with {dtype}_full_eval, DeepSpeed would also "
                f"train in {dtype}. Drop that argument, or pass {dtype}=True as well."
            )


def _follow_the_arguments(holder: Any, arguments: Any) -> None:
    """transformers fills only keys that the config has, and only when the arguments are made."""
    betas = [arguments.adam_beta1, arguments.adam_beta2]
    if "optimizer" in holder.config and betas != DEFAULTS["optimizer.params.betas"]:
        holder.config["optimizer"].setdefault("params", {})["betas"] = betas
    scheduler = holder.config.get("scheduler", {})
    if arguments.warmup_steps and scheduler.get("type", "").startswith("Warmup"):
        scheduler.setdefault("params", {}).setdefault("warmup_num_steps", AUTO)
    for key, value in {
        "gradient_clipping": arguments.max_grad_norm,
        "optimizer.params.lr": arguments.learning_rate,
        "optimizer.params.betas": betas,
        "optimizer.params.eps": arguments.adam_epsilon,
        "optimizer.params.weight_decay": arguments.weight_decay,
        "scheduler.params.warmup_max_lr": arguments.learning_rate,
    }.items():
        section, name = holder.find_config_node(key)
        if name in (section or ()):
            section[name] = value


def _with_its_own_optimizer(trainer: Any, holder: Any, by_transformers: Any) -> tuple[Any, Any]:
    from accelerate.utils import DeepSpeedSchedulerWrapper

    if earlier := getattr(trainer.optimizer, MEMBER, None):
        trainer.optimizer = None
        holder.config.pop("optimizer", None)  # if the earlier one was the config's, it goes on
    if isinstance(trainer.lr_scheduler, DeepSpeedSchedulerWrapper):
        trainer.lr_scheduler = None
    replaced.note_trainer(trainer)
    own = earlier.optimizer if earlier else trainer.optimizer
    own_scheduler, create = trainer.lr_scheduler, trainer.create_optimizer

    def create_unless_it_has_one() -> Any:
        trainer.optimizer = own
        return create() or trainer.optimizer  # the Trainer never reads what an override returns

    with changed(trainer, "create_optimizer", create_unless_it_has_one):
        optimizer, scheduler = by_transformers()
    for group in own.param_groups if own and scheduler else ():
        group.pop("initial_lr", None)  # the script's scheduler will not run
    return optimizer, scheduler or own_scheduler


@wraps(TRAINER, "Trainer.train", "resume_from_checkpoint", "trial")
def with_a_new_engine(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """The arguments, the weights that train and the optimizer may differ from the last call's."""
    if trainer.deepspeed is not None:
        _refuse_to_lose_the_state(trainer)
        accelerator = trainer.accelerator
        engine.retire(trainer.deepspeed)
        accelerator._models = [m for m in accelerator._models if m is not trainer.deepspeed]
        accelerator.deepspeed_engine_wrapped = trainer.deepspeed = None
        trainer.model_wrapped = trainer.model
    return preemption.train(original, trainer, *args, **kwargs)


def _refuse_to_lose_the_state(trainer: Any) -> None:
    reason, state = step_of(trainer.deepspeed).fallback_reason, trainer.state
    if not hasattr(trainer.optimizer, MEMBER) or trainer.model_init:
        return
    if reason:
        problem = f"{reason} its state cannot move to a new engine"
    elif trainer.args.load_best_model_at_end and state.best_global_step not in (
        None,
        state.global_step,
    ):
        problem = "load_best_model_at_end has replaced its state with the best checkpoint's"
    else:
        return
    raise Refusal(
        f"{in_script('trainer.train()')} would go on with the last call's optimizer, but "
        f"{problem}. To start it anew, or to resume, first set trainer.optimizer = None."
    )
