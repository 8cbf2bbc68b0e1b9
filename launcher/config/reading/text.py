"""A file's text, whatever editor saved it."""

import codecs
import os
import re
from pathlib import Path

from ...errors import Refusal
from ..findings import nearest
from ..limits import MAX_BYTES

# UTF-32 first: its little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f\x7f]")


def read_text(path: Path) -> str:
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
    return decode(data, str(path))


def decode(data: bytes, name: str) -> str:
    try:
        text = data.decode(_encoding(data))
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")  # what Windows editors call ANSI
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


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero half of its first character.
    if len(data) >= 2 and data[:2].count(0) == 1:
        return "utf-16-be" if data[0] == 0 else "utf-16-le"
    return "utf-8"
