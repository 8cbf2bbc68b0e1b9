"""A TorchDynamoPlugin fills in its defaults, and then nobody can tell them from typed values.

In accelerate 1.16 its `options` and `disable` have no environment variable either.
"""

from typing import Any

from .. import session
from ..origin import calling_module, in_script
from .seam import bind, wraps


@wraps("accelerate.utils.dataclasses", "TorchDynamoPlugin.__init__", "backend", "options")
def watch(original: Any, plugin: Any, *args: Any, **kwargs: Any) -> None:
    given = dict(bind(original, plugin, *args, **kwargs).arguments)
    del given["self"]
    if calling_module() == "accelerate.utils.dataclasses":  # `to_kwargs` wants the defaults
        return original(plugin, *args, **kwargs)
    if calling_module() == "transformers.trainer":  # its arguments have been read already
        given = {}
    typed = session.dynamo_settings(given, in_script("TorchDynamoPlugin"))
    session.current().resolve(typed)  # refuses an unknown backend in our words
    original(plugin, *args, **kwargs)
    session.current().watch(plugin, typed)
    return None
