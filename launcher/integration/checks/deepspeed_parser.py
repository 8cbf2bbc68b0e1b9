"""Running DeepSpeed's own config parser, without a process group or an engine."""

import itertools
import re
from typing import Any

from deepspeed.runtime import config as upstream
from pydantic import ValidationError

from ...config.findings import Findings, shorten
from ...config.settings import Settings, below, dotted, nest
from ...errors import Refusal

_BATCH = {"train_batch_size": 1, "train_micro_batch_size_per_gpu": 1}


class RefusedConfig(Refusal, upstream.DeepSpeedConfigError):
    """For a script that catches what DeepSpeed would have raised."""


def parse(tree: dict[str, Any], *, as_a_whole: bool = False) -> Exception | None:
    """What DeepSpeed raises for `tree`. The constructor is left out: it asks for the world size."""
    parsed = object.__new__(upstream.DeepSpeedConfig)
    parsed._param_dict, parsed.global_rank, parsed.world_size = tree, 0, 1
    try:
        parsed._initialize_params(tree)
        if as_a_whole:
            vars(parsed).update(_BATCH, gradient_accumulation_steps=1)
            parsed._do_sanity_check()
    except Exception as error:  # it uses assert, KeyError, TypeError and more for bad input
        return error
    return None


def why_removed(tree: dict[str, Any]) -> str | None:
    """DeepSpeed's reason, if `tree` holds a key of a feature that it no longer has."""
    try:
        getattr(upstream, "_reject_removed_config_keys", lambda _: None)(tree)
    except upstream.DeepSpeedConfigError as error:
        return re.sub(r"\s*See http\S*", "", str(error)).strip()
    return None


def check_by_parsing(settings: Settings, findings: Findings) -> None:
    """Whatever else DeepSpeed would reject, after the keys have been checked one by one."""
    typed = {key: s for key, s in below(settings, "deepspeed").items() if s.explicit}
    tree = nest(typed, ("deepspeed",))
    for name in ("enabled", "backend"):
        if isinstance(tree.get("compile"), dict):
            tree["compile"].pop(name, None)
    if all(isinstance(tree.get(d), dict) and tree[d].get("enabled") for d in ("fp16", "bf16")):
        del tree["fp16"]["enabled"]  # already reported
    error = _error(tree, as_a_whole=True)
    if error is None:
        return
    alone = {name: _error({name: value}) for name, value in tree.items()}
    for name, cause in alone.items():
        if cause:
            key, setting = next(iter(below(typed, "deepspeed", name).items()))
            advice = f"DeepSpeed rejects this: {_words(cause)}"
            if len(key) == 2:
                findings.refuse(key, setting, advice)
            else:
                findings.problems.append(f"{setting.source}: {dotted(key[:2])}: {advice}")
    if not any(alone.values()):
        words = _words(error)
        named = [s for key, s in typed.items() if key[-1].lower() in words.lower()]
        place = (named or list(typed.values()))[0].source
        findings.problems.append(f"{place}: DeepSpeed rejects this config: {words}")


def _error(tree: dict[str, Any], *, as_a_whole: bool = False) -> Exception | None:
    """The error, unless a stage or precision that the script may yet give would mend it."""
    zero = tree.get("zero_optimization", {})
    stages = [] if "stage" in zero else [{"zero_optimization": zero | {"stage": n}} for n in (3, 2)]
    open_types = [dtype for dtype in ("bf16", "fp16") if "enabled" not in tree.get(dtype, {})]
    dtypes = [{dtype: tree.get(dtype, {}) | {"enabled": True}} for dtype in open_types]
    errors = []
    for stage, dtype in itertools.product([{}, *stages], [{}, *dtypes]):
        error = parse(tree | stage | dtype, as_a_whole=as_a_whole)
        if error is None:
            return None
        errors.append(error)
    return errors[0]


def _words(error: Exception) -> str:
    text = str(error) or type(error).__name__
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        text = ": ".join(filter(None, (".".join(map(str, first["loc"])), first["msg"])))
        text = re.sub("Value error, |Assertion failed, ", "", text)
    return shorten(" ".join(text.split()), 300).rstrip(".") + "."
