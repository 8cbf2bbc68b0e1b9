"""The rank's side of an estimate. A real job never imports it, nor these patches.

alone       answers for the ranks that do not exist
observer    follows the steps, and notes the memory of each moment
batches     finds the longest samples, and cuts loops short
trainer     takes a Trainer quickly to its evaluation and its save
generation  runs `generate` at its longest, in two tokens
weights     takes only the headers of a model's files, and saves only those
"""

import os
import sys
from typing import Any

import wrapt

from ... import isolation
from ...runs.records import ESTIMATE_VARIABLE
from ...runtime.seams import apply_on_import
from ...step import job
from ..observation import Request
from . import alone, flags, weights


def begin() -> None:
    request = Request.model_validate_json(os.environ[ESTIMATE_VARIABLE])
    isolation.in_rank(request.folder)
    alone.install(request)
    apply_on_import(flags)

    # Like the patches, this waits for the script's own import of torch.
    def observe(torch: Any) -> None:
        from . import batches, budget, generation, observer, trainer

        job.current().watcher = observer.Observer(request, sys.modules["_mylaunch_standin"])
        for patch in observer, batches, budget, generation, trainer:
            apply_on_import(patch)

    apply_on_import(weights)
    wrapt.register_post_import_hook(observe, "torch")
