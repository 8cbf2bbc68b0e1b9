"""The rank's side of an estimate. A real job never imports it.

alone       answers for the ranks that do not exist
observer    follows the steps, and notes the memory of each moment
batches     finds the longest samples, and cuts loops short
trainer     takes a Trainer quickly to its evaluation and its save
generation  runs `generate` at its longest, in two tokens
harmless    keeps what the script writes, uploads and logs from getting out, with `overlay`
hub         takes only the headers of a model's files
"""

import os
import sys
from typing import Any

import wrapt

from ...runs.records import ESTIMATE_VARIABLE
from ...step import job
from ..observation import Request
from . import alone, flags, harmless, hub
from .overlay import Overlay


def begin() -> None:
    request = Request.model_validate_json(os.environ[ESTIMATE_VARIABLE])
    overlay = Overlay(request.folder)
    declared = flags.watch()
    alone.install(request)
    hub.install(overlay)
    harmless.install(overlay)

    # Like the patches, this waits for the script's own import of torch.
    def observe(torch: Any) -> None:
        from . import generation, trainer
        from .observer import Observer

        observer = Observer(request, sys.modules["_mylaunch_standin"], declared)
        job.current().watcher = observer
        harmless.save_without_values(overlay, observer.saves)
        trainer.install(observer)
        generation.install(observer)

    wrapt.register_post_import_hook(observe, "torch")
