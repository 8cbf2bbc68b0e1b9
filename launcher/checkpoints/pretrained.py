"""`save_pretrained` under ZeRO-3: a file at a time, on the rank that writes, and all or nothing.

Alone it writes empty placeholders, and deletes the previous model's files before it has new ones.
It can stream a model that is offloaded to disk, so a sharded one is presented to it as such:
https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/modeling_utils.py
"""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..runtime import ranks
from ..runtime.seams import bind, wraps
from ..runtime.zero import engines, full_shape
from ..tensors import collective_gather, shard_server
from ..tensors.rank_rendezvous import all_come
from .files import file_bytes, replacing
from .whole import is_streamable, one_whole, with_whole_weights

MODULE = "transformers.modeling_utils"
_streamed: dict[str, Any] = {}


@wraps(MODULE, "PreTrainedModel.save_pretrained", "state_dict", "max_shard_size")
def save_pretrained(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    call = bind(original, model, *args, **kwargs)
    given = call.arguments
    folder = Path(given["save_directory"])
    is_parallel = getattr(model.config, "distributed_config", None) or folder.is_file()
    if is_parallel or not (engines() or shard_server.serving()):
        return original(model, *args, **kwargs)
    if not _writes(model, given):
        folder.mkdir(parents=True, exist_ok=True)
        return None
    try:
        return _write(original, model, call, folder)
    finally:
        collective_gather.end_save()


def _write(original: Any, model: Any, call: Any, folder: Path) -> Any:
    given = call.arguments
    if given.get("state_dict") == {}:  # upstream would write a file without weights
        for config in model.config, getattr(model, "generation_config", None):
            if config:
                config.save_pretrained(folder)
        return None
    with contextlib.ExitStack() as stack:
        if given.get("state_dict") is None and shard_server.serving():
            given.setdefault("max_shard_size", file_bytes())
            given["state_dict"] = stack.enter_context(_weights_of(model))
        given["save_directory"] = str(stack.enter_context(replacing(folder)))
        named = {"repo_id": folder.name} if given.get("push_to_hub") else {}
        return original(*call.args, **named | call.kwargs)


def _writes(model: Any, given: dict[str, Any]) -> bool:
    """Older releases write on every rank that calls. If that is all of them, one does for all."""
    writes, is_older = (
        given.get("is_main_process", True),
        not hasattr(model, "should_save_on_this_rank"),
    )
    writes = writes if is_older else model.should_save_on_this_rank(writes)
    # `accelerator.get_state_dict` gives the other ranks None, which they then pass.
    if "state_dict" not in given:
        return collective_gather.begin_save(writes=writes)
    if is_older and writes and shard_server.serving() and not collective_gather.is_served():
        return (
            not all_come("save_pretrained", collective_gather.PATIENCE_SECONDS) or ranks.rank() == 0
        )
    return writes


@contextlib.contextmanager
def _weights_of(model: Any) -> Iterator[dict[str, Any]]:
    state = model.state_dict(keep_vars=True)
    if getattr(model, "_hf_peft_config_loaded", False) or not is_streamable(state):
        yield with_whole_weights(state, "save_pretrained", alone=True)
        return
    sharded = {id(weight): weight for weight in state.values() if hasattr(weight, "ds_id")}
    stand_ins = {key: w.new_empty(full_shape(w), device="meta") for key, w in sharded.items()}
    device_map = vars(model).get("hf_device_map")
    vars(model)["hf_device_map"] = {"": "disk", "shards": "cpu"}  # older releases want two places
    _streamed.update(state)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Attempting to save a model with offloaded modules")
            yield {name: stand_ins.get(id(value), value) for name, value in state.items()}
    finally:
        _streamed.clear()
        del vars(model)["hf_device_map"]
        vars(model).update({"hf_device_map": device_map} if device_map else {})


@wraps(MODULE, "load_offloaded_parameter", "model", "param_name")
def fetch_for_its_file(original: Any, model: Any, param_name: str, *args: Any) -> Any:
    if param_name in _streamed:
        return one_whole(_streamed[param_name])
    return original(model, param_name, *args)


@wraps("transformers.core_model_loading", "revert_weight_conversion", "model", "state_dict")
def convert_real_weights(original: Any, model: Any, state_dict: dict[str, Any]) -> Any:
    """Older releases convert all weights before the first file, so those are fetched for it."""
    converted = original(model, state_dict)
    stand_ins = {name for name, value in state_dict.items() if name in _streamed and value.is_meta}
    needed = [name for name in stand_ins if converted.get(name) is not state_dict[name]]
    if not needed:
        return converted
    wholes = with_whole_weights(
        {name: _streamed[name] for name in needed}, "save_pretrained", alone=True
    )
    return original(model, state_dict | wholes)
