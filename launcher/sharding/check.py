"""Stop a job whose ranks gather or reduce different weights, and say where they parted.

ZeRO hangs then or, where the sizes agree, mixes the weights up without a word. Its own check,
`enable_sanity_checks`, is off by default because it syncs the device for each bucket.

Here the host notes a number for each collective, and `comparison` does the rest in a thread.
"""

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from ..errors import Refusal
from ..runtime import ranks
from ..runtime.zero import Module, is_released, splits_the_model
from .block import BLOCK, block_of
from .comparison import BOUNDARY, Comparison, entry_for
from .suspects import suspects
from .weight import RECORD, record_of

GATHER, REDUCE, TRACE, FORWARD_ENDS, STEP, BACKWARD, VOTE = range(7)
# The use that stands for the end of a forward or backward.
END = -1
SECONDS_AT_THE_END = 2


class PathCheck:
    """One for the job, since the collectives of all its engines share one order."""

    def __init__(self) -> None:
        self.comparison = Comparison(self._stop_the_job, self._stop_a_rank_that_has_left)
        # For each use from END - 1 downwards: the model, and the module's path in it.
        self._modules: list[tuple[weakref.ref[Module], str]] = []
        self._gathers = 0

    def add(self, model: Module) -> None:
        for path, module in model.named_modules():
            self._modules.append((weakref.ref(model), path))
            use = vars(module)[BLOCK].use = END - len(self._modules)
            for weight in module.parameters(recurse=False):
                vars(weight)[RECORD].use = use

    def note(self, *entries: int) -> None:
        self.comparison.entries += entries

    def note_gather(self, weights: list[Any]) -> None:
        self._gathers += 1
        self.note(_collective(GATHER, sorted(weight.ds_id for weight in weights)))

    def note_reduce(self, weights: list[Any], numbers: list[int]) -> None:
        uses = [getattr(record_of(weight), "use", None) or END for weight in weights]
        self.note(*uses, END, _collective(REDUCE, numbers))

    def note_backward(self) -> None:
        self.note(_collective(BACKWARD, ()))

    def note_step(self, changes: int) -> None:
        """`changes` stands for what the script has done to the gradients."""
        self.note(_collective(STEP, [changes]), BOUNDARY)

    @contextlib.contextmanager
    def forward(self) -> Iterator[None]:
        gathers = self._gathers
        yield
        if self._gathers > gathers:  # one rank may run a forward alone, if it needs no gather
            self.note(END, _collective(FORWARD_ENDS, ()) if torch.is_grad_enabled() else BOUNDARY)

    def _stop_a_rank_that_has_left(self, comparison: Comparison) -> None:
        place = "the end of the script" if comparison.has_ended else ranks.waits_at
        ranks.end_job(
            Refusal(
                f"Rank {comparison.own.rank} has run fewer batches than rank "
                f"{comparison.peer.rank}: it waits at {place}, while that rank goes on "
                "with the model. ZeRO needs every rank in every step, and join_uneven_inputs does "
                "nothing under DeepSpeed. Give all ranks the same number of batches, as a prepared "
                "DataLoader or a fixed number of steps does."
            )
        )

    def _stop_the_job(self, comparison: Comparison) -> None:
        first, second = sorted([comparison.own, comparison.peer], key=lambda log: log.rank)
        found = f"Ranks {first.rank} and {second.rank} gather or reduce different weights"
        for segment in comparison.agreed_boundaries, comparison.agreed_boundaries - 1:
            pairs = list(zip(first.uses[segment], second.uses[segment], strict=False))
            if parted := next((pair for pair in pairs if pair[0] != pair[1]), None):
                shared = [use for use, _ in pairs[: pairs.index(parted)]]
                pair = first.rank, second.rank
                ranks.end_job(Refusal(_explain(self._modules, found, pair, shared, parted)))
        ranks.end_job(
            Refusal(
                f"{found}. Every rank must run the same forwards, backwards, gathers "
                "and steps, and make the same changes to gradients."
            )
        )


_of_the_job: PathCheck | None = None


def watch(engine: Any) -> PathCheck | None:
    """Under model parallelism ranks differ by design, and DeepCompile has its own collectives."""
    global _of_the_job
    differ = splits_the_model(engine) or engine._config.compile_config.deepcompile
    if differ or ranks.world_size() == 1:
        return None
    _of_the_job = _of_the_job or PathCheck()
    _of_the_job.add(engine.module)
    return _of_the_job


def settle() -> None:
    """Before a checkpoint or the job's end, which must not pass for a good one."""
    if _of_the_job:
        _of_the_job.comparison.compare(patience=SECONDS_AT_THE_END)


def script_has_ended() -> None:
    settle()
    if _of_the_job:
        _of_the_job.comparison.has_ended = True


def watcher_of(weights: Iterable[Any]) -> PathCheck | None:
    return _of_the_job if any(map(_is_watched, weights)) else None


def note_gather(weights: Iterable[Any]) -> None:
    absent = [weight for weight in weights if is_released(weight) and _is_watched(weight)]
    if _of_the_job and absent:
        _of_the_job.note_gather(absent)


def note_vote() -> None:
    if _of_the_job:
        _of_the_job.note(_collective(VOTE, ()))


def note_trace(modules: list[Module]) -> None:
    """Before DeepSpeed compares the order of modules itself, and fails without naming any."""
    block = block_of(modules[0]) if modules else None
    if _of_the_job and block and block.use is not None:
        _of_the_job.note(_collective(TRACE, (vars(module)["ds_id"] for module in modules)))
        _of_the_job.comparison.compare()


def _is_watched(weight: Any) -> bool:
    record = record_of(weight)
    return record is not None and record.use is not None


def _collective(kind: int, numbers: Iterable[int]) -> int:
    return entry_for(hash((kind, *numbers)))


def _explain(
    modules: Any, found: str, pair: tuple[int, int], shared: list[int], parted: Any
) -> str:
    def paths(uses: Iterable[int]) -> list[str]:
        return [modules[END - 1 - use][1] for use in uses if use != END]

    def went(use: int) -> str:
        return "had finished" if use == END else f"used {paths([use])[0] or 'the model'}"

    model: Any = modules[END - 1 - min(parted)][0]()
    blocks = ((path, block_of(module)) for path, module in model.named_modules())
    named = [path for path, block in blocks if block and block.is_optional]
    more = [path for path in suspects(model, paths(shared), paths(parted)) if path not in named]
    if more:
        fix = f"start the job with --set 'optional_modules=[{', '.join(named + more)}]'"
    else:
        fix = "give each its own module, and checkpoint them with use_reentrant=False"
    return (
        f"{found}: rank {pair[0]} {went(parted[0])} where rank {pair[1]} {went(parted[1])}. ZeRO "
        f"would hang, or mix them up. If ranks are meant to use different weights, {fix}."
    )
