"""Inductor trusts any file that is in its cache, so a damaged one ends the job (torch 2.13).

Its pickles it checks by itself. Here a source is held to the text that it was made from, and a
library to a checksum from its build. A library that a kill has cut off has none.
https://github.com/pytorch/pytorch/blob/v2.13.0/torch/_inductor/codecache.py
"""

import os
import zlib
from pathlib import Path
from typing import Any

from filelock import FileLock

from ..runtime.seams import wraps
from .cache import VARIABLE

BUILDER = "torch._inductor.cpp_builder"


def _mend(path: str, content: str | bytes) -> None:
    from torch._inductor.codecache import write_atomic

    # Files are named by the hash of their stripped text.
    wanted = content.encode() if isinstance(content, str) else content
    if Path(path).read_bytes().strip() != wanted.strip():
        write_atomic(path, wanted)


@wraps("torch._inductor.codecache", "write", "content")
def write_source(original: Any, content: str | bytes, *args: Any, **kwargs: Any) -> Any:
    key, path = original(content, *args, **kwargs)
    _mend(path, content)
    return key, path


@wraps("torch._inductor.output_code", "CompiledFxGraph.write_to_disk")
def write_graph(original: Any, graph: Any) -> str:
    path = original(graph)
    _mend(path, graph.source_code)
    return path


def _cached_library(builder: Any) -> Path | None:
    path, cache = Path(builder._target_file), os.environ.get(VARIABLE)
    return path if cache and path.is_relative_to(cache) and path.suffix in (".so", ".o") else None


def _checksum(library: Path) -> bytes:
    return b"%08x" % zlib.crc32(library.read_bytes())


@wraps(BUILDER, "CppBuilder.build")
def build(original: Any, builder: Any) -> Any:
    library = _cached_library(builder)
    if library is None:
        return original(builder)
    with FileLock(f"{library}.lock", is_singleton=True):
        result = original(builder)
        Path(f"{library}.crc").write_bytes(_checksum(library))
    return result


@wraps(BUILDER, "CppBuilder.get_target_file_path")
def drop_if_damaged(original: Any, builder: Any) -> Any:
    """torch asks for this path in order to see whether it has to build."""
    library = _cached_library(builder)
    if library is not None and library.exists():
        with FileLock(f"{library}.lock", is_singleton=True):
            noted = Path(f"{library}.crc")
            if library.exists() and not (
                noted.exists() and noted.read_bytes() == _checksum(library)
            ):
                library.unlink()
    return original(builder)
