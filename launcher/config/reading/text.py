"""A file's text, whatever editor saved it."""

import json
import os
import re
from pathlib import Path

from ...errors import Refusal
from ..findings import Findings, nearest
from ..limits import MAX_BYTES

_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f\x7f]")


def read_text(path: Path, findings: Findings) -> str:
    try:
        with open(path, "rb") as file:  # may be a pipe, as in --config <(envsubst < template)
            data = file.read(MAX_BYTES + 1)
    except IsADirectoryError:
        raise Refusal(f"{path}: this is a directory. Name the config file in it.") from None
    except FileNotFoundError:
        raise Refusal(f"{path}: no such config file. {where_is(path)}") from None
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise Refusal(f"{path}: cannot read this file: {cause}.") from None
    if len(data) > MAX_BYTES:
        raise Refusal(f"{path}: larger than the limit of {MAX_BYTES:,} bytes. Is it the config?")
    return decode(data, str(path), findings)


def decode(data: bytes, name: str, findings: Findings) -> str:
    encoding = json.detect_encoding(data)  # UTF-8, -16 or -32, by the mark or the zero bytes
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        fault = f"{name}:{line}: the byte {data[error.start]:#04x} is not {encoding.upper()}"
        # Configs that Windows editors saved as "ANSI" have no UTF-8 at all, and must keep working.
        if encoding != "utf-8" or not data.decode(errors="ignore").isascii():
            raise Refusal(f"{fault}. Type that character again, and save as UTF-8.") from None
        findings.notes.append(f"{fault}, so the file is read as Windows-1252.")
        text = data.decode("cp1252", errors="replace")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    text = text.lstrip("\ufeff").rstrip("\x1a")
    if control := _CONTROL.search(text):
        line = text.count("\n", 0, control.start()) + 1
        raise Refusal(
            f"{name}:{line}: holds the control character {control[0]!r}, so it is not a text "
            "file. A config is YAML or JSON."
        )
    return text


def where_is(path: Path) -> str:
    """Advice for a path that does not exist."""
    try:
        match = nearest(path.name, os.listdir(path.parent)[:2000], cutoff=0.75)
    except OSError:
        match = None
    if match and match != path.name:
        return f"Did you mean {path.parent / match}?"
    return "Check the path." if path.is_absolute() else f"Check the path from {Path.cwd()}."
