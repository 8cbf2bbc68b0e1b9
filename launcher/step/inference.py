"""Calls of a ZeRO-3 model that need no gradients: on some ranks only, or many in a row.

Alone, each call gathers every weight anew, in collectives that wait for all ranks. Here the ranks
first find out whether all have come. `generate` does so once:
https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/generation/utils.py
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from .. import console
from ..runtime import ranks
from ..runtime.callers import in_script
from ..runtime.seams import changed
from ..runtime.zero import GATHERED_BY_SCRIPT, NEGLIGIBLE, full_bytes, is_gathered
from ..sharding.alone import Alone
from ..sharding.block import Block, is_kept
from ..sharding.model import ShardedModel
from ..tensors import guard, shard_server, shard_writes, side_stream
from ..tensors.rank_rendezvous import QUESTION_SECONDS, all_come
from ..tuning.budget.inference_planner import Offer
from .memory import Memory


class Inference:
    def __init__(self, model: ShardedModel, memory: Memory, offer: Offer | None) -> None:
        self._model, self._memory, self._offer = model, memory, offer
        self._weights = [weight for block in model.owners() for weight in block.weights]
        self._sharded = [weight for weight in self._weights if not weight.ds_persist]
        self._can_fetch = all(map(shard_server.can_fetch, self._weights))
        self._was_alone = self._has_told = False
        # While `generate` runs: how each of its calls is made.
        self._in_generate: Callable[[Block, Any], Any] | None = None

    def around_call(
        self, block: Block, args: Any, kwargs: dict[str, Any]
    ) -> contextlib.AbstractContextManager[None]:
        # Inside another model's lone call, this one has yet to find out who else is here.
        if guard.are_plain() and (self._model.alone or not shard_server.place.is_alone):
            return guard.plain_parameters()
        inputs: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        if self._in_generate:
            return self._in_generate(block, inputs)
        if torch.is_grad_enabled():
            shard_server.place.forwards += bool(self._sharded)
            self._memory.training_goes_on()
            return guard.plain_parameters()
        if self._needs_nobody():
            return self._one_call_alone(Alone(None))
        if not self._all_come(f"call/{block.use}"):
            return self._one_call_alone(Alone(_fetch))
        return self._together(block, inputs)

    @contextlib.contextmanager
    def generating(self, block: Block) -> Iterator[bool]:
        """Yields whether the ranks have to make the same number of calls."""
        if self._in_generate or guard.are_plain():
            yield self._in_generate in (None, self._together) and not shard_server.place.is_alone
            return
        has_all = self._needs_nobody()
        together = not has_all and self._all_come(f"generate/{block.use}")
        alone = Alone(None if has_all else _fetch)
        self._in_generate = self._together if together else partial(self._token_alone, alone)
        try:
            with self._memory.generating(together=together):
                yield together
        finally:
            self._in_generate = None
            alone.close()

    def _has_all(self) -> bool:
        """Only for reasons that are the same on all ranks, which a prefetch need not be."""
        return all(
            is_gathered(weight)
            and (weight.ds_persist or hasattr(weight, GATHERED_BY_SCRIPT) or is_kept(weight))
            for weight in self._weights
        )

    def _needs_nobody(self) -> bool:
        """Spare memory that is in use is voted on before each call."""
        return self._has_all() and not (self._sharded and self._memory.is_spent())

    def _all_come(self, call: str) -> bool:
        if not self._can_fetch:  # on NVMe, quantized, or sharded over a part of the job
            return True
        # A lone call leaves these counts as they are, so the ranks meet again after one.
        key = f"{call}/{side_stream.collectives()}/{shard_server.place.forwards}"
        have_come = all_come(key, ask_after=0 if self._was_alone else QUESTION_SECONDS)
        self._was_alone = not have_come
        if not (have_come or self._has_told):
            self._has_told = True
            self._tell_the_cost()
        return have_come

    def _tell_the_cost(self) -> None:
        absent = [weight for weight in self._weights if not is_gathered(weight)]
        if sum(weight.ds_numel for weight in absent) > NEGLIGIBLE:
            console.say(
                f"{in_script(f'Rank {ranks.rank()} calls the model')} without the other ranks, so "
                f"each call fetches up to {sum(map(full_bytes, absent)) >> 20} MiB from them over "
                "the hosts' network. It is faster to make the call on all ranks."
            )

    @contextlib.contextmanager
    def _together(self, block: Block, inputs: Any) -> Iterator[None]:
        shard_server.place.forwards += 1
        with _on_this_rank_only(False), guard.plain_parameters():
            if self._offer:
                self._memory.before_call_without_gradients(self._offer, block, inputs)
            # Outside a run, the call may yet have to give back what training has kept.
            needs_no_hooks = self._memory.is_in_a_run and self._has_all()
            with changed(self._model, "alone", Alone(None) if needs_no_hooks else None):
                yield

    def _token_alone(self, alone: Alone, block: Block, inputs: Any) -> Any:
        if self._offer and (alone.kept_bytes or not self._has_all()):
            wanted = sum(map(full_bytes, self._weights))
            alone.limit(self._memory.room_alone(block, inputs, alone.kept_bytes, wanted))
        return self._run_alone(alone)

    @contextlib.contextmanager
    def _one_call_alone(self, alone: Alone) -> Iterator[None]:
        with self._run_alone(alone), contextlib.closing(alone):
            yield

    @contextlib.contextmanager
    def _run_alone(self, alone: Alone) -> Iterator[None]:
        with (
            _on_this_rank_only(True),
            guard.plain_parameters(),
            changed(self._model, "alone", alone),
        ):
            yield


def _on_this_rank_only(is_alone: bool) -> contextlib.AbstractContextManager[None]:
    return changed(shard_server.place, "is_alone", is_alone)


def _fetch(weights: list[Any]) -> list[torch.Tensor]:
    for weight in weights:
        shard_writes.finish_prefetch(weight)
    return shard_server.current().fetch(weights)
