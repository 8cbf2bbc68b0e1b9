"""Leave the frozen layers below the first trainable one out of the backward.

When checkpointing is turned on, transformers and PEFT make the embeddings' output require a
gradient. Only a reentrant checkpoint needs that, and with it the backward runs through all layers.
"""

from collections.abc import Callable
from typing import Any

from ..runs import recorder
from ..runtime.callers import KNOW_OF_SHARDS
from ..runtime.zero import Module
from ..sharding.block import block_of
from ..sharding.model import ShardedModel, model_of
from .budget.activations import FUNCTION

HOOK = "make_inputs_require_grad"


def stop_the_backward_at(model: ShardedModel) -> bool:
    """True if it may. Where ranks take different paths, only some might reach a frozen layer."""
    if any(block.is_optional for block in model.blocks.values()):
        return False
    has_changed = False
    for embeddings, hooks in ((module, module._forward_hooks) for module in model.blocks):
        for key in [key for key, hook in hooks.items() if _makes_it_require_one(hook)]:
            if (layers := _layers_after(embeddings, model)) and not _trains(layers[0]):
                hooks[key], has_changed = _unless_needless(hooks[key]), True
    return has_changed


def _makes_it_require_one(hook: Any) -> bool:
    is_a_librarys = str(getattr(hook, "__module__", "")).startswith(
        ("transformers.", "peft.", "trl.")
    )
    return is_a_librarys and getattr(hook, "__name__", "").startswith(HOOK)


def _unless_needless(hook: Callable[..., None]) -> Callable[..., None]:
    def unless_needless(embeddings: Module, args: Any, output: Any) -> None:
        # A copy of the model has no blocks, and a script may call the embeddings itself.
        model = model_of(embeddings)
        if (
            model
            and model.is_running
            and _is_needless(embeddings, _layers_after(embeddings, model))
        ):
            recorder.tuned("backward through frozen layers", False)
        else:
            hook(embeddings, args, output)

    return unless_needless


def _layers_after(embeddings: Module, model: ShardedModel) -> list[Module]:
    """The repeated blocks of the module that has these embeddings as its own."""
    parent = next((m for m in model.blocks if embeddings in m._modules.values()), None)
    lists = (child for child in parent.children()) if parent else ()
    parts = (part for child in lists for part in child.children())
    return [part for part in parts if (block := block_of(part)) and block.is_repeated]


def _is_needless(embeddings: Module, layers: list[Module]) -> bool:
    first = next((number for number, layer in enumerate(layers) if _trains(layer)), None)
    functions = [getattr(layer, FUNCTION, None) for layer in layers]
    options = (getattr(function, "keywords", {}) for function in functions)
    if not first or any(each.get("use_reentrant") is not False for each in options):
        return False
    # A script's hook may want the gradient of an activation there.
    below = [embeddings, *(part for layer in layers[:first] for part in layer.modules())]
    return not any(map(_has_a_foreign_hook, [*below, layers[first]]))


def _trains(module: Module) -> bool:
    return any(weight.requires_grad for weight in module.parameters())


def _has_a_foreign_hook(module: Module) -> bool:
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    hooks += module._backward_hooks.values()
    return not all(str(getattr(h, "__module__", "")).startswith(KNOW_OF_SHARDS) for h in hooks)
