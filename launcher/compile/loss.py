"""The loss of a transformers language model, compiled.

Eager, it keeps several float32 copies of the logits, which are the largest tensors of a step.
https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/loss/loss_utils.py
"""

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ..runs import recorder
from ..runtime.seams import replaces
from ..runtime.zero import SMALLEST_VOCABULARY, Module, init_suspended

# Inductor in torch 2.11 counts a negative label from the vocabulary's end, where eager raises.
CHECKS_LABELS = torch.__version__ >= "2.13"
# The other losses branch on their data. Any function that a script has set is left as it is.
MODULE, NAMES = "transformers.loss.loss_utils", ("ForCausalLMLoss", "ForMaskedLMLoss")
Loss = Callable[..., torch.Tensor]

# Not kept on the model, which has to be copied and pickled as before.
_options: "weakref.WeakKeyDictionary[Module, dict[str, Any]]" = weakref.WeakKeyDictionary()


def compile_for(model: Module, options: dict[str, Any]) -> None:
    for module in model.modules():
        if hasattr(type(module), "loss_function"):
            _options[module] = options


def choose(model: Module, eager: Loss) -> Loss:
    options = _options.get(model, {})
    known = any(eager is getattr(sys.modules.get(MODULE), name, None) for name in NAMES)
    if not (known and CHECKS_LABELS) or options.get("backend") != "inductor":
        return eager

    @functools.wraps(eager)
    def loss(logits: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        from torch._dynamo.exc import TorchDynamoException

        # The lazy logits of `tuning.head` are a subclass, and have their own way to the loss.
        if type(logits) is not torch.Tensor or logits.shape[-1] < SMALLEST_VOCABULARY:
            return eager(logits, *args, **kwargs)
        try:
            with init_suspended():
                result = _compiled(eager, options)(logits, *args, **kwargs)
        except TorchDynamoException:
            _options.pop(model, None)
        else:
            recorder.tuned("compiled loss", True)
            return result
        result = eager(logits, *args, **kwargs)  # a mistake in the labels shows as its own error
        recorder.ran_eager("The loss runs eager, since it cannot be compiled.")
        return result

    return loss


_graphs: dict[tuple[Loss, str], Loss] = {}


def _compiled(eager: Loss, options: dict[str, Any]) -> Loss:
    key = eager, repr(options)
    if key not in _graphs:
        _graphs[key] = torch.compile(eager, **options)
    return _graphs[key]


@replaces("transformers.modeling_utils", "PreTrainedModel.loss_function")
def compiled_where_it_pays(original: Any) -> Any:
    def loss_function(model: Any) -> Any:
        eager = original.fget(model)
        return eager if torch.compiler.is_compiling() else choose(model, eager)

    return original.getter(loss_function)
