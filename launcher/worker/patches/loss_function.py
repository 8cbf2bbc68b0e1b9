"""The loss of a transformers model lies outside its blocks, so nothing would compile it."""

from typing import Any

import torch

from .. import session
from ..compile import loss
from .seam import replaces


def applies() -> bool:
    return session.tuning().loss


@replaces("transformers.modeling_utils", "PreTrainedModel.loss_function")
def compiled_where_it_pays(original: Any) -> Any:
    def loss_function(model: Any) -> Any:
        eager = original.fget(model)
        return eager if torch.compiler.is_compiling() else loss.choose(model, eager)

    return original.getter(loss_function)
