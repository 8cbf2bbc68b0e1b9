"""Stop when DeepSpeed's config has an optimizer or a scheduler in place of the script's.

The Trainer then leaves its own out without a word:
https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/integrations/deepspeed.py
"""

from typing import Any

from ..config.settings import Settings
from ..errors import Refusal
from ..runtime import ranks
from ..runtime.callers import in_script
from . import session

ARGUMENTS = {"optimizer": ("optim", "optim_args"), "scheduler": ("lr_scheduler_type",)}
# The Trainer's names for what DeepSpeed's do too.
SAME = {
    "adamw": ("optim=adamw_torch ", "optim=adamw_torch_fused "),
    "warmupdecaylr": ("lr_scheduler_type=linear ",),
    "warmuplr": ("lr_scheduler_type=constant_with_warmup ",),
    "warmupcosinelr": ("lr_scheduler_type=cosine ",),
}
NO_DECAY = "the Trainer's group without weight decay"
METHODS = {"optimizer": "create_optimizer", "scheduler": "create_scheduler"}


def note_arguments(typed: dict[str, Any]) -> None:
    session.current().trainers_choices = {
        section: [
            in_script(f"{name}={getattr(typed[name], 'value', typed[name])}")
            for name in names
            if typed.get(name)
        ]
        for section, names in ARGUMENTS.items()
    }


def note_trainer(trainer: Any) -> None:
    choices = session.current().trainers_choices
    for section, name in METHODS.items():
        if not getattr(trainer, name).__module__.startswith(("transformers.", "trl.")):
            choices.setdefault(section, []).append(f"{type(trainer).__name__}.{name}")
    given = {"optimizer": trainer.optimizer, "scheduler": trainer.lr_scheduler}
    for section, own in given.items():
        if own is not None:
            choices.setdefault(section, []).append(f"the Trainer's {type(own).__name__}")
    if kind := getattr(trainer, "optimizer_cls_and_kwargs", None):
        choices.setdefault("optimizer", []).append(f"the Trainer's {kind[0].__name__}")
    if trainer.args.weight_decay:
        choices.setdefault("optimizer", []).append(NO_DECAY)


def refuse(settings: Settings, given: dict[str, Any]) -> None:
    """`given` are the arguments of `deepspeed.initialize`. What the script has not typed yields."""
    choices, conflicts = session.current().trainers_choices, []
    optimizer = given.get("optimizer")
    for section, own in ("optimizer", optimizer), ("scheduler", given.get("lr_scheduler")):
        kind = settings.get(("deepspeed", section, "type"))
        if kind is None or section not in given["config"]:
            continue
        if own is not None:
            if not session.library_repeats.active:  # accelerate has its own stop
                ranks.warn(f"The script passes its {section}, so DeepSpeed ignores the config's.")
            continue
        same = SAME.get(str(kind.value).lower(), ())
        lost = [c for c in dict.fromkeys(choices.get(section, ())) if not f"{c} ".startswith(same)]
        if section == "scheduler" and _flattens_rates(given["config"][section], given):
            lost.append("the groups' own rates")
        instead = f"in place of {' and '.join(lost)}"
        if lost and (kind.forced or lost == [NO_DECAY]):
            ranks.tell(f"The config's {section} {kind.value} runs {instead}.")
        elif lost:
            conflicts.append(
                f"The config's {section} {kind.value} ({kind.source}) would run {instead}. For the "
                f"script's, take `{section}` out of the DeepSpeed config. For the config's, pass "
                f"--set deepspeed.{section}.type={kind.value}."
            )
    if conflicts:
        raise Refusal(*conflicts)


def _flattens_rates(scheduler: dict[str, Any], given: dict[str, Any]) -> bool:
    """A scheduler's peak may be a list, with a rate for each group."""
    groups: Any = getattr(given.get("optimizer"), "param_groups", None) or given.get(
        "model_parameters"
    )
    is_listed = isinstance(groups, list | tuple)
    rates = {group.get("lr") for group in groups if isinstance(group, dict)} if is_listed else ()
    peaks = ("warmup_max_lr", "cycle_max_lr", "lr_range_test_min_lr")
    values = map(scheduler.get("params", {}).get, peaks)
    return len(rates) > 1 and any(isinstance(value, int | float) for value in values)
