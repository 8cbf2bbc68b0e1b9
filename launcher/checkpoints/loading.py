"""How a state dict gets into a sharded model, and a way of loading one that cannot work.

transformers takes no notice of `ignore_mismatched_sizes` under ZeRO-3, and sharding a model inside
`main_process_first` waits for the ranks that are kept out:
https://github.com/huggingface/transformers/issues/17336
https://github.com/huggingface/accelerate/issues/3709
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

from ..errors import Refusal
from ..runtime import ranks
from ..runtime.callers import Scope, in_script
from ..runtime.seams import bind, wraps
from ..runtime.zero import full_shape
from . import own_part

INTEGRATION = "transformers.integrations.deepspeed"
_one_rank_first = Scope()
State = dict[str, Any]
# During a load: what to do with weights once they have the model's names.
_named: contextvars.ContextVar[Callable[[State], State] | None] = contextvars.ContextVar(
    "named", default=None
)


@wraps(INTEGRATION, "_load_state_dict_into_zero3_model", "model_to_load", "load_config")
def load(original: Any, *args: Any, **kwargs: Any) -> Any:
    call = bind(original, *args, **kwargs)
    given, loaded = call.arguments, set[str]()
    model, config = given["model_to_load"], given.get("load_config")

    def with_its_name(state: State) -> State:
        if getattr(config, "ignore_mismatched_sizes", False):
            state = _fitting(model, state)
        if own_part.reading.active:
            state, names = own_part.take(model, state)
            loaded.update(names)
        return state

    if not getattr(config, "weight_mapping", None):
        given["state_dict"] = with_its_name(given["state_dict"])
    token = _named.set(with_its_name)
    try:
        errors, missing = original(*call.args, **call.kwargs)
    finally:
        _named.reset(token)
    if conversions := getattr(model, "_weight_conversions", None):
        # A save undoes these. With all that there are, BERT's would have names from TensorFlow.
        model._weight_conversions = [c for c in conversions if getattr(c, "_was_used", True)]
    return errors, missing - loaded


@wraps(INTEGRATION, "_apply_weight_conversions_to_state_dict", "model")
def convert(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Some weights get the model's names only here. Later releases yield several dicts."""
    converted, with_its_name = original(*args, **kwargs), _named.get()
    if with_its_name is None:
        return converted
    return (
        with_its_name(converted) if isinstance(converted, dict) else map(with_its_name, converted)
    )


def _fitting(model: Any, state: dict[str, Any]) -> dict[str, Any]:
    """What is left out counts as missing, and transformers initialises it."""
    own, fitting = model.state_dict(keep_vars=True), state.copy()
    for name, value in state.items():
        weight = own.get(f"{model.base_model_prefix}.{name}", own.get(name))
        if weight is not None and full_shape(weight) != tuple(value.shape):
            del fitting[name]
    return fitting


@wraps("accelerate.state", "PartialState._goes_first")
def goes_first(original: Any, *args: Any, **kwargs: Any) -> Iterator[None]:
    with _one_rank_first.entered():
        yield from original(*args, **kwargs)


@wraps("transformers.training_args", "TrainingArguments.main_process_first")
@contextlib.contextmanager
def main_process_first(original: Any, *args: Any, **kwargs: Any) -> Iterator[None]:
    with _one_rank_first.entered(), original(*args, **kwargs):
        yield


def all_ranks_may_come() -> bool:
    return not _one_rank_first.active or ranks.world_size() == 1


def require_all_ranks() -> None:
    if not all_ranks_may_come():
        raise Refusal(
            f"{in_script('A model is built')} inside main_process_first, but ZeRO-3 shards it "
            "over all ranks at once. Only download there, with huggingface_hub.snapshot_download, "
            "and load the model after that block."
        )
