"""An estimate's weights and losses are not real, so none may be left, uploaded or logged."""

import json
import os
import re
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import wrapt

from ...cluster.isolation import READ_ONLY_VARIABLE
from .overlay import Overlay
from .patching import answer, around

TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "COMET_START_ONLINE": "0",
    "COMET_MODE": "DISABLED",
    "NEPTUNE_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "CLEARML_OFFLINE_MODE": "1",
    "DVCLIVE_TEST": "1",
    # transformers would ask a service on the Hub to convert a model.
    "DISABLE_SAFETENSORS_CONVERSION": "1",
}
# How the names of HfApi's methods begin that change something on the Hub.
UPLOADS = re.compile(
    "(create|upload|preupload|delete|update|move|add|copy|duplicate|super|sync|batch|run)_(?!as_)"
)


class Nothing(SimpleNamespace):
    """What an upload returns, also as a future."""

    def __getattr__(self, name: str) -> Any:
        return lambda *_, **__: name == "done"


def keep_to_this_machine(folder: str) -> None:
    """No uploads and no trackers. `compare` needs this too."""
    own = {name: f"{folder}/{name}" for name in ("MLFLOW_TRACKING_URI", "TRACKIO_DIR")}
    os.environ.update(TRACKERS_OFF | own)
    answer("accelerate.tracking", "filter_trackers", [])
    answer("transformers.integrations.integration_utils", "get_reporting_integration_callbacks", [])
    answer("transformers.utils.hub", "PushToHubMixin.push_to_hub", None)
    wrapt.register_post_import_hook(_upload_nothing, "huggingface_hub.hf_api")
    for name in ("init_hf_repo", "push_to_hub", "_push_from_checkpoint"):
        answer("transformers.trainer", f"Trainer.{name}", None)
    if READ_ONLY_VARIABLE in os.environ:
        wrapt.register_post_import_hook(lambda datasets: datasets.disable_caching(), "datasets")


def install(overlay: Overlay) -> None:
    keep_to_this_machine(overlay.folder)

    # These write and read in Rust, past the overlay.
    @around("transformers.tokenization_utils_base", "PreTrainedTokenizerBase.save_pretrained")
    def to_the_twin(original: Any, _: Any, args: Any, kwargs: Any) -> Any:
        folder = args[0] if args else kwargs.pop("save_directory")
        return original(overlay.twin(folder) or folder, *args[1:], **kwargs)

    @around("safetensors", "safe_open")
    def from_the_twin(original: Any, _: Any, args: Any, kwargs: Any) -> Any:
        file = args[0] if args else kwargs.pop("filename")
        return original(overlay.to_read(file), *args[1:], **kwargs)

    overlay.install()


def _upload_nothing(module: Any) -> None:
    def nothing(*args: Any, repo_id: str = "", **_: Any) -> Nothing:
        return Nothing(repo_id=next((arg for arg in args if isinstance(arg, str)), repo_id))

    for name in [name for name in vars(module.HfApi) if UPLOADS.match(name)]:
        setattr(module.HfApi, name, nothing)
        setattr(module, name, nothing)


def save_without_values(overlay: Overlay, on_save: Callable[[], None]) -> None:
    """The files have their true size, and holes where the tensors would be."""

    @around("torch", "save")
    def save(original: Any, _: Any, args: Any, kwargs: Any) -> None:
        import torch

        value, file = (*args, *(kwargs.pop(name) for name in ("obj", "f") if name in kwargs))[:2]
        is_path = isinstance(file, str | os.PathLike)
        if not (is_path or hasattr(file, "name")):
            return original(value, file, *args[2:], **kwargs)
        on_save()
        with torch.serialization.skip_data():
            return original(value, overlay.to_write(file) if is_path else file, *args[2:], **kwargs)

    @around("safetensors.torch", "save_file")
    def save_file(original: Any, _: Any, args: Any, kwargs: Any) -> None:
        from safetensors.torch import _TYPES

        given = dict(zip(("tensors", "filename", "metadata"), args, strict=False)) | kwargs
        on_save()
        names, entries, end = {dtype: name for name, dtype in _TYPES.items()}, {}, 0
        for name, tensor in given["tensors"].items():
            offsets = [end, end := end + tensor.nbytes]
            entries[name] = {
                "dtype": names[tensor.dtype],
                "shape": tensor.shape,
                "data_offsets": offsets,
            }
        write_header(given["filename"], entries, given.get("metadata"))


def write_header(file: Any, entries: dict[str, Any], metadata: dict[str, str] | None) -> None:
    """https://github.com/huggingface/safetensors#format"""
    header = json.dumps(entries | {"__metadata__": metadata or {}}).encode()
    header += b" " * (-len(header) % 8)
    with open(file, "wb") as stream:
        stream.write(len(header).to_bytes(8, "little") + header)
        ends = [entry["data_offsets"][1] for entry in entries.values()]
        stream.truncate(stream.tell() + max(ends, default=0))
