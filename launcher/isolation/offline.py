"""A trial run's weights and losses must not be uploaded or logged."""

import os
import re
import sys
from types import SimpleNamespace
from typing import Any

import wrapt

from ..runtime.seams import Seam, answers, apply_on_import

TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "COMET_START_ONLINE": "0",
    "COMET_MODE": "DISABLED",
    "NEPTUNE_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "CLEARML_OFFLINE_MODE": "1",
    "DVCLIVE_TEST": "1",
    # transformers would ask a service on the Hub to convert a model.
    "DISABLE_SAFETENSORS_CONVERSION": "1",
}
# How the names of HfApi's methods begin that change something on the Hub.
UPLOADS = re.compile(
    "(create|upload|preupload|delete|update|move|add|copy|duplicate|super|sync|batch|run)_(?!as_)"
)
INTEGRATIONS = "transformers.integrations.integration_utils"
answers(__name__, "accelerate.tracking", "filter_trackers", [])
answers(__name__, INTEGRATIONS, "get_reporting_integration_callbacks", [])
answers(__name__, "transformers.utils.hub", "PushToHubMixin.push_to_hub", None)
for method in "init_hf_repo", "push_to_hub", "_push_from_checkpoint":
    answers(__name__, "transformers.trainer", f"Trainer.{method}", None)


class Nothing(SimpleNamespace):
    """What an upload returns, also as a future."""

    def __getattr__(self, name: str) -> Any:
        return lambda *_, **__: name == "done"


def install(folder: str) -> None:
    own = {name: f"{folder}/{name}" for name in ("MLFLOW_TRACKING_URI", "TRACKIO_DIR")}
    os.environ.update(TRACKERS_OFF | own)
    apply_on_import(sys.modules[__name__])
    wrapt.register_post_import_hook(_upload_nothing, "huggingface_hub.hf_api")


def _upload_nothing(module: Any) -> None:
    def nothing(*args: Any, repo_id: str = "", **_: Any) -> Nothing:
        return Nothing(repo_id=next((arg for arg in args if isinstance(arg, str)), repo_id))

    for name in [name for name in vars(module.HfApi) if UPLOADS.match(name)]:
        # The module's functions are methods of one HfApi, bound when it was imported.
        for path in [f"HfApi.{name}", *[name] * hasattr(module, name)]:
            Seam("isolation.offline", module.__name__, path, (), lambda _: nothing).apply(module)
