"""The commonest DeepSpeed mistakes, found from DeepSpeed's syntax tree without importing it.

A config that is refused for other reasons never reaches the full checks, which import torch. This
adds to that refusal what is certain at no cost, so that the user mends everything in one round.
"""

import ast
import functools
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


def first_look(settings: Settings, findings: Findings) -> None:
    typed = below(settings, "deepspeed")
    spec = find_spec("deepspeed") if typed else None
    if not spec or not spec.origin:
        return
    root = Path(spec.origin).parent
    fields = {path: _fields(root / name) for path, name in _SECTIONS.items()}
    top_level = {word for name in _TOP_LEVEL for word in _strings(root / name)}
    for name in list(dict.fromkeys(key[1] for key in typed if len(key) > 1))[:200]:
        if name not in DEEPSPEED_MARKS and name not in top_level and top_level:
            key: Key = ("deepspeed", name)
            setting = typed.get(key) or Setting({}, next(iter(below(typed, *key).values())).source)
            _misspelling(key, setting, DEEPSPEED_MARKS, findings)
    for key, setting in list(typed.items())[:200]:
        if kinds := fields.get(key[1:-1]):
            _field(key, setting, kinds, findings)
    per_node, nodes = (settings.get(("launch", name)) for name in ("nproc_per_node", "nnodes"))
    check_batches(settings, per_node.value * nodes.value if per_node and nodes else None, findings)


def _field(key: Key, setting: Setting, kinds: dict[str, str], findings: Findings) -> None:
    kind, value = kinds.get(key[-1]), setting.value
    if kind is None:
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


def _fields(path: Path) -> dict[str, str]:
    """Each key of the config classes in this file, with the name of its type, if it has one."""
    kinds = dict.fromkeys(_strings(path), "")
    for node in _nodes(path):
        if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
            kind = ast.unparse(node.annotation).removeprefix("Optional[").removesuffix("]")
            options = getattr(node.value, "keywords", ())
            aliases = [
                ast.literal_eval(option.value) for option in options if option.arg == "alias"
            ]
            kinds |= dict.fromkeys([node.target.id, *aliases], kind)
    return kinds


def _strings(path: Path) -> list[str]:
    values = (node.value for node in _nodes(path) if isinstance(node, ast.Constant))
    return [value for value in values if isinstance(value, str) and value.isidentifier()]


@functools.cache
def _nodes(path: Path) -> list[ast.AST]:
    try:
        return list(ast.walk(ast.parse(path.read_bytes())))
    except OSError:
        return []
