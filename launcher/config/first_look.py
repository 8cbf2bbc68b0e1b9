"""The commonest DeepSpeed mistakes, found from DeepSpeed's source text without importing it.

A config that is refused for other reasons never reaches the full checks in `worker.checks`. This
adds to that refusal what is certain at no cost, so that the user mends everything in one round.
"""

import re
from importlib.util import find_spec
from pathlib import Path

from .batches import check_batches
from .findings import Findings, misspelt
from .kinds import DEEPSPEED_MARKS
from .settings import Key, Setting, Settings, below

_SECTIONS: dict[Key, str] = {
    ("zero_optimization",): "runtime/zero/config.py",
    ("zero_optimization", "offload_param"): "runtime/zero/offload_config.py",
    ("zero_optimization", "offload_optimizer"): "runtime/zero/offload_config.py",
    ("fp16",): "runtime/precision_config.py",
    ("bf16",): "runtime/precision_config.py",
    ("compile",): "compile/config.py",
}
_TOP_LEVEL = ("runtime/constants.py", "runtime/config.py", "__init__.py")
_FIELD = re.compile(r'^    (\w+): (?:Optional\[)?(\w+)(?:.*alias="(\w+)")?', re.MULTILINE)


def first_look(settings: Settings, findings: Findings) -> None:
    typed = below(settings, "deepspeed")
    spec = find_spec("deepspeed") if typed else None
    if not spec or not spec.origin:
        return
    root = Path(spec.origin).parent
    texts = {path: _read(root / name) for path, name in _SECTIONS.items()}
    top_level = "".join(_read(root / name) for name in _TOP_LEVEL)
    for name in list(dict.fromkeys(key[1] for key in typed if len(key) > 1))[:200]:
        if name not in DEEPSPEED_MARKS and name not in top_level and top_level:
            key: Key = ("deepspeed", name)
            setting = typed.get(key) or Setting({}, next(iter(below(typed, *key).values())).source)
            _misspelling(key, setting, DEEPSPEED_MARKS, findings)
    for key, setting in list(typed.items())[:200]:
        if text := texts.get(key[1:-1]):
            _field(key, setting, text, findings)
    per_node, nodes = (settings.get(("launch", name)) for name in ("nproc_per_node", "nnodes"))
    check_batches(settings, per_node.value * nodes.value if per_node and nodes else None, findings)


def _field(key: Key, setting: Setting, text: str, findings: Findings) -> None:
    kinds = {n: kind for name, kind, alias in _FIELD.findall(text) for n in (name, alias) if n}
    kind, value = kinds.get(key[-1]), setting.value
    if not re.search(rf"\b{re.escape(key[-1])}\b", text):
        _misspelling(key, setting, tuple(kinds), findings)
    elif not setting.explicit:
        return
    elif key[1:] == ("zero_optimization", "stage") and value not in (0, 1, 2, 3):
        findings.refuse(key, setting, "expected one of 0, 1, 2, 3.")
    elif kind == "bool" and value not in (True, False):
        findings.refuse(key, setting, "expected true or false.")
    elif kind in ("int", "float") and not isinstance(value, int | float):
        findings.refuse(key, setting, "expected a number.")


def _misspelling(key: Key, setting: Setting, known: tuple[str, ...], findings: Findings) -> None:
    if match := misspelt(key[-1], known):
        findings.refuse(key, setting, f"unknown key. Did you mean {match}?")


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8")
    except OSError:
        return ""
