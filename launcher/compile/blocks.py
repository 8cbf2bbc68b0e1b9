"""Which modules of a model are its blocks, told from the structure alone."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

from ..runtime.zero import NEGLIGIBLE, Module, full_shape, max_live_parameters, size


def kind(module: Module) -> tuple[Any, ...]:
    """Modules of one kind share their compiled graphs."""
    return type(module), *((name, full_shape(p)) for name, p in module.named_parameters())


def find_blocks(model: Module, config: dict[str, Any]) -> dict[str, Module]:
    """The blocks by name: the repeated modules, else the model's parts, else the model itself."""
    # A block is gathered whole, so it must fit in what ZeRO-3 may hold at once.
    limit = max_live_parameters(config) if config["zero_optimization"]["stage"] == 3 else math.inf
    if found := list(repeated(model)):
        # DeepSpeed itself gathers its largest weight whole, whatever the limit says.
        largest = max(math.prod(full_shape(parameter)) for parameter in model.parameters())
        found = [
            part for block in found for part in _within(block, max(limit, largest, NEGLIGIBLE))
        ]
    else:
        parts = [part for part in _parts(model) if _is_compound(part)]
        found = [part for part in parts or [model] if size(part) <= limit]
        found = found or list(_parts(model))
    chosen = set(found)
    return {name: module for name, module in model.named_modules() if module in chosen}


def _within(block: Module, limit: float) -> Iterator[Module]:
    """`block`, or its largest parts that fit. Experts must be gathered together in any case."""
    if size(block) <= limit or getattr(block, "_z3_leaf", False) or _holds_experts(block):
        yield block
    else:
        for part in filter(_is_compound, _parts(block)):
            yield from _within(part, limit)


def repeated(parent: Module) -> Iterator[Module]:
    """The outermost repeated modules below `parent`."""
    parts = list(_parts(parent))
    direct = set(parent.children())
    kinds = Counter(kind(part) for part in parts)
    classes = Counter(type(part) for part in parts)
    for part in parts:
        in_sequence = part not in direct or isinstance(parent, torch.nn.Sequential)
        has_twin = kinds[kind(part)] > 1
        if not _is_compound(part) or _is_list_of_repeats(part):
            is_block = False
        elif any(_is_list_of_repeats(module) for module in part.modules()):
            # Equal layers that hold a list of experts are blocks; stacks and stages are not.
            is_block = in_sequence and has_twin
        else:
            in_list_of_its_class = in_sequence and classes[type(part)] > 1
            is_block = has_twin or in_list_of_its_class or _alone_in_list(parent, part)
        yield from [part] if is_block else repeated(part)


def _holds_experts(parent: Module) -> bool:
    """Whether one of its children is a mere container of equal modules or weights."""
    for module in parent.children():
        if type(module).forward is Module.forward:
            kinds = Counter(kind(part) for part in _parts(module))
            kinds.update(full_shape(p) for p in module.parameters(recurse=False))
            if max(kinds.values(), default=0) > 1:
                return True
    return False


def parts_beside(block: Module, avoided: set[str]) -> dict[str, Module]:
    """The largest parts of `block` that are worth compiling and hold no module at those paths."""
    paths = {module: path for path, module in block.named_modules()}

    def below(parent: Module) -> Iterator[Module]:
        for part in _parts(parent):
            if any(paths[module] in avoided for module in part.modules()):
                yield from below(part)
            elif _is_compound(part) or not type(part).__module__.startswith("torch.nn."):
                yield part

    return {paths[part]: part for part in below(block)}


def _parts(parent: Module) -> Iterator[Module]:
    """The callable children that have weights, looking through lists and other mere containers."""
    for child in parent.children():
        if type(child).forward is Module.forward:
            yield from _parts(child)
        elif next(child.parameters(), None) is not None:
            yield child


def _is_compound(module: Module) -> bool:
    """More than one layer: there is nothing to fuse in a lone Linear or LayerNorm."""
    own = list(module.parameters(recurse=False))
    return next(_parts(module), None) is not None or sum(len(full_shape(p)) > 1 for p in own) > 1


def _is_list_of_repeats(module: Module) -> bool:
    if not isinstance(module, torch.nn.ModuleList | torch.nn.Sequential):
        return False
    classes = Counter(type(part) for part in _parts(module) if _is_compound(part))
    return max(classes.values(), default=0) > 1


def _alone_in_list(parent: Module, part: Module) -> bool:
    """The only layer of a one-layer model."""
    return any(isinstance(c, torch.nn.ModuleList) and list(c) == [part] for c in parent.children())
