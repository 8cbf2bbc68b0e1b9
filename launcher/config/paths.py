"""Finding a file that another file names."""

import os
from pathlib import Path

from .findings import Findings, shorten
from .settings import Key, Setting, as_text


def locate(key: Key, setting: Setting, beside: Path | None, findings: Findings) -> Path | None:
    """The file beside the config that names it, else in the working directory."""
    text = as_text(setting)
    if not isinstance(text, str) or not text.strip() or setting.value in (True, False):
        findings.refuse(key, setting, "expected the path of a file.")
        return None
    folders = [beside.parent, Path(os.path.realpath(beside)).parent] if beside else []
    named = os.path.expanduser(text)
    places = [folder / named for folder in (*folders, Path())]
    for place in places:
        if os.path.exists(place):
            return place
    tried = dict.fromkeys(shorten(os.path.abspath(place), 300) for place in places)
    findings.refuse(key, setting, f"no such file. Looked for {' and '.join(tried)}.")
    return None
