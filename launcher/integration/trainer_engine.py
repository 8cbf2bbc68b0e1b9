"""Each `Trainer.train()` gets an engine, with the optimizer that it would have without DeepSpeed.

Alone, transformers drops `optimizers=` and the state of an earlier `train()`, and an `evaluate()`
before it strips the config:
https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/integrations/deepspeed.py
"""

import copy
from typing import Any

from ..checkpoints import preemption
from ..errors import Refusal
from ..runtime.callers import in_script
from ..runtime.seams import changed, wraps
from ..step import job
from ..step.accelerate_hooks import MEMBER
from ..step.step import step_of
from . import engine, replaced

TRAINER = "transformers.trainer"
BEFORE = "_mylaunch_config_before_the_engine"


@wraps(TRAINER, "deepspeed_init", "num_training_steps", "inference")
def for_an_engine(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    holder = trainer.accelerator.state.deepspeed_plugin.hf_ds_config
    vars(trainer).setdefault(BEFORE, copy.deepcopy(holder.config))
    if not kwargs.get("inference"):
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


def _follow_the_arguments(holder: Any, arguments: Any) -> None:
    """These were filled in when the arguments were made, and the script may have changed them."""
    for key, value in {
        "gradient_clipping": arguments.max_grad_norm,
        "optimizer.params.lr": arguments.learning_rate,
        "optimizer.params.betas": [arguments.adam_beta1, arguments.adam_beta2],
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
    return optimizer, scheduler or own_scheduler


@wraps(TRAINER, "Trainer.train", "resume_from_checkpoint", "trial")
def with_a_new_engine(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """The arguments, the weights that train and the optimizer may differ from the last call's."""
    if BEFORE in vars(trainer) and trainer.deepspeed is not None:
        _refuse_to_lose_the_state(trainer)
        accelerator = trainer.accelerator
        engine.retire(trainer.deepspeed)
        accelerator._models = [m for m in accelerator._models if m is not trainer.deepspeed]
        accelerator.deepspeed_engine_wrapped = trainer.deepspeed = None
        trainer.model_wrapped = trainer.model
        live = accelerator.state.deepspeed_plugin.hf_ds_config.config
        live.clear()
        live.update(vars(trainer)[BEFORE])
    vars(trainer).pop(BEFORE, None)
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
