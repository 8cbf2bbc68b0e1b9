"""Files of weights with their true size, and holes where the tensors would be.

Those that the Hub's cache lacks are not downloaded, and those that the script saves take no room.
"""

import inspect
import json
import os
from typing import Any

from ...errors import Refusal
from ...runtime.seams import wraps

# Files of weights that have no header to go by.
OTHER_WEIGHTS = (".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack", ".onnx", ".ot")
LARGE_BYTES = 20 << 20


@wraps("huggingface_hub.file_download", "hf_hub_download", "repo_id", "filename")
def download(original: Any, *args: Any, **kwargs: Any) -> Any:
    given = dict(zip(("repo_id", "filename"), args, strict=False)) | kwargs
    is_weights = given["filename"].endswith((".safetensors", *OTHER_WEIGHTS))
    if not is_weights or given.get("repo_type") not in (None, "model") or given.get("dry_run"):
        return original(*args, **kwargs)
    from huggingface_hub import constants

    try:
        return original(**given | {"local_files_only": True, "force_download": False})
    except FileNotFoundError:
        if given.get("local_files_only") or constants.HF_HUB_OFFLINE:
            raise
    return _stand_in(given, original) or original(*args, **kwargs)


def _stand_in(given: dict[str, Any], original: Any) -> str | None:
    from huggingface_hub import HfApi

    # It also raises what a download would, and notes in the cache which commit a branch is at.
    found = original(**given | {"dry_run": True})
    is_safetensors = found.filename.endswith(".safetensors")
    if not is_safetensors and found.file_size < LARGE_BYTES:
        return None
    if is_safetensors:
        api = HfApi(given.get("endpoint"), token=given.get("token"))
        header = api.parse_safetensors_file_metadata(
            given["repo_id"], found.filename, revision=found.commit_hash
        )
        fields = ("dtype", "shape", "data_offsets")
        entries = {n: {f: getattr(t, f) for f in fields} for n, t in header.tensors.items()}
        os.makedirs(os.path.dirname(found.local_path), exist_ok=True)
        _write_header(found.local_path, entries, header.metadata)
    elif not any(frame.function == "_inner_hf_hub_download" for frame in inspect.stack(0)):
        # A download of a whole repository takes every format, and goes on without this one.
        raise Refusal(
            f"{found.filename} is not in safetensors, so its sizes cannot be read from a "
            f"header. Download it first: hf download {given['repo_id']} {found.filename}"
        )
    return str(found.local_path)


@wraps("torch", "save", "obj", "f")
def save(original: Any, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
    import torch

    from .observer import current

    if not (isinstance(f, str | os.PathLike) or hasattr(f, "name")):
        return original(obj, f, *args, **kwargs)
    current().saves()
    with torch.serialization.skip_data():
        return original(obj, f, *args, **kwargs)


@wraps("safetensors.torch", "save_file", "tensors", "filename", "metadata")
def save_file(original: Any, tensors: Any, filename: Any, metadata: Any = None, **_: Any) -> None:
    from safetensors.torch import _TYPES

    from .observer import current

    current().saves()
    names, entries, end = {dtype: name for name, dtype in _TYPES.items()}, {}, 0
    for name, tensor in tensors.items():
        offsets = [end, end := end + tensor.nbytes]
        entries[name] = {
            "dtype": names[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": offsets,
        }
    _write_header(filename, entries, metadata)


def _write_header(file: Any, entries: dict[str, Any], metadata: dict[str, str] | None) -> None:
    """https://github.com/huggingface/safetensors#format"""
    header = json.dumps(entries | {"__metadata__": metadata or {}}).encode()
    header += b" " * (-len(header) % 8)
    with open(file, "wb") as stream:
        stream.write(len(header).to_bytes(8, "little") + header)
        ends = [entry["data_offsets"][1] for entry in entries.values()]
        stream.truncate(stream.tell() + max(ends, default=0))
