"""Lets one rank fetch or write whole weights while the others are busy elsewhere.

`if rank == 0: save(model)` cannot use a collective: the other ranks never enter it. So each rank
has a thread that watches a queue in the job's store. For each request in turn, these threads send
their shards to the rank that asked, or take a new value from it, in a gloo group of their own.
"""

import contextlib
import functools
import json
import math
import threading
import time
import weakref
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch

from . import shards

POLL_SECONDS = 0.05
# The queue is polled less and less often after a request, since they come in runs.
IDLE_POLL_SECONDS = 0.5

_parameters: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


@dataclass
class Place:
    """How far this rank's script has come since the weights last changed."""

    # Forwards, backwards, steps and gathers that it has begun, and whether it is in one now.
    calls: int = 0
    busy: bool = False
    # It has ended, or does nothing until all ranks have come.
    waiting: bool = False

    def mark(self, *, busy: bool) -> None:
        self.calls += busy
        self.busy = busy


place = Place()


def _collectives() -> float:
    world: Any = torch.distributed.group.WORLD
    return world._get_sequence_number_for_group() if world else math.inf


class Exchange:
    def __init__(self, timeout: float) -> None:
        dist = torch.distributed
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        # Holding the default store keeps its server up after destroy_process_group().
        self._default_store = dist.distributed_c10d._get_default_store()
        self.store = self._connect()
        self.timeout = timedelta(seconds=timeout)
        # How often the weights have changed, by a step or a write.
        self.steps = 0
        self.step_done: Any = None
        self._answer: Future[list[torch.Tensor]] = Future()
        self._pushed: Any = None
        self._roll_call: dict[str, Any] | None = None
        # Whether this rank takes part in the write that follows that many changes.
        self._takes_part: dict[int, bool] = {}
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="mylaunch-weights", daemon=True)
        self._thread.start()

    def fetch(self, parameters: list[Any]) -> list[torch.Tensor]:
        self._answer = Future()
        self._request(kind="fetch", ids=[p.ds_id for p in parameters])
        return self._answer.result()

    def push(self, parameter: Any, whole: torch.Tensor) -> None:
        self._answer, self._pushed = Future(), whole.detach().to("cpu", parameter.dtype)
        self._request(kind="push", ids=[parameter.ds_id])
        self._answer.result()

    def come_to_write(self) -> str | None:
        """The store's key for the next write. None if this rank was counted as having passed it."""
        return f"write/{self.steps}" if self._takes_part.setdefault(self.steps, True) else None

    def call_the_roll(self) -> None:
        """Have each rank say so, once it is past the point where it could join this write."""
        self._request(kind="roll call", calls=place.calls, collectives=_collectives())

    def changed(self) -> None:
        place.calls = 0
        self._takes_part.pop(self.steps - 1, None)
        self.steps += 1

    def _connect(self) -> Any:
        return torch.distributed.PrefixStore("mylaunch/weights", self._default_store.clone())

    def _request(self, **request: Any) -> None:
        request |= {"rank": self.rank, "steps": self.steps}
        self.store.set(f"request/{self.store.add('requests', 1)}", json.dumps(request))

    def close(self, linger: bool) -> None:
        place.waiting = True
        if linger:
            self.store.add("ended", 1)
            while self.store.add("ended", 0) < self.ranks:
                time.sleep(POLL_SECONDS)
            # Rank 0 may host the store, so it leaves last.
            self._stop.set()
            self._thread.join()
            self.store.add("left", 1)
            while self.rank == 0 and self.store.add("left", 0) < self.ranks:
                time.sleep(POLL_SECONDS)
        self._stop.set()
        self._thread.join(timeout=2)

    def _serve(self) -> None:
        store, number, last = self._connect(), 1, 0.0
        try:
            while not self._stop.is_set():
                if store.check([f"request/{number}"]):
                    self._answer_request(json.loads(store.get(f"request/{number}")))
                    number, last = number + 1, time.monotonic()
                else:
                    self._answer_roll_call(store)
                    self._stop.wait(min((time.monotonic() - last) / 4, IDLE_POLL_SECONDS))
        except Exception as error:  # a peer or the store is gone, and the job is ending
            if not self._answer.done():
                self._answer.set_exception(error)

    def _answer_roll_call(self, store: Any) -> None:
        call = self._roll_call
        if call is None or call["steps"] != self.steps:
            return
        is_busy = place.busy and place.calls > call["calls"]
        if is_busy or place.waiting or _collectives() > call["collectives"]:
            self._roll_call = None
            if not self._takes_part.setdefault(call["steps"], False):
                if is_busy:
                    store.add(f"write/{call['steps']}/busy", 1)
                store.add(f"write/{call['steps']}/passed", 1)

    @functools.cached_property
    def _group(self) -> Any:
        store = torch.distributed.PrefixStore("group", self._connect())
        return torch.distributed.ProcessGroupGloo(store, self.rank, self.ranks, self.timeout)

    def _answer_request(self, request: dict[str, Any]) -> None:
        if request["kind"] == "roll call":
            self._roll_call = request
            return
        # A slower rank may still be in the optimizer step that the asking rank has finished.
        while self.steps < request["steps"] or any(i not in _parameters for i in request["ids"]):
            if self._stop.wait(POLL_SECONDS):
                return
        transfer = self._send if request["kind"] == "fetch" else self._take
        wholes = [transfer(_parameters[i], self._group, request["rank"]) for i in request["ids"]]
        self._group.barrier().wait()
        if request["rank"] == self.rank:
            self._answer.set_result(wholes)

    def _take(self, parameter: Any, group: Any, sender: int) -> None:
        if self.rank == sender:
            whole, self._pushed = self._pushed.contiguous(), None
        else:
            whole = parameter.new_empty(parameter.ds_shape, device="cpu")
        group.broadcast(whole, sender).wait()
        with self._own_stream(parameter):
            shards.write(parameter, whole)
        self.changed()

    def _send(self, parameter: Any, group: Any, receiver: int) -> Any:
        with self._own_stream(parameter.ds_tensor):
            shard = parameter.ds_tensor.detach().cpu()
        if self.rank != receiver:
            return group.send([shard], receiver, 0).wait()
        # Not torch.empty, which an open zero.Init has replaced.
        whole = shard.new_empty((self.ranks, shard.numel()))
        whole[self.rank] = shard
        for peer in set(range(self.ranks)) - {self.rank}:
            group.recv([whole[peer]], peer, 0).wait()
        result = whole.view(-1)[: parameter.ds_numel].view(parameter.ds_shape)
        # safetensors refuses a tensor that covers only part of its storage.
        return result if result.numel() == whole.numel() else result.clone()

    @contextlib.contextmanager
    def _own_stream(self, tensor: torch.Tensor) -> Iterator[None]:
        """On a GPU the default stream may be held by a barrier that waits for the asking rank."""
        if not tensor.is_cuda:
            yield
            return
        with torch.cuda.device(tensor.device), torch.cuda.stream(stream := torch.cuda.Stream()):
            if self.step_done is not None:
                stream.wait_event(self.step_done)
            yield
            stream.synchronize()


_exchange: Exchange | None = None


def offer(parameter: Any, timeout: float) -> None:
    """Make a new ZeRO-3 parameter's shard available to the other ranks."""
    global _exchange
    _parameters[parameter.ds_id] = parameter
    _exchange = _exchange or Exchange(timeout)


def serving() -> bool:
    return _exchange is not None


def current() -> Exchange:
    assert _exchange, "only called when there are ZeRO-3 parameters"
    return _exchange


def weights_changed() -> None:
    if _exchange:
        if torch.cuda.is_initialized():
            _exchange.step_done = torch.cuda.current_stream().record_event()
        _exchange.changed()


def can_fetch(parameter: Any) -> bool:
    shard = parameter.ds_tensor
    over_all_ranks = shard.ds_numel * current().ranks == parameter.ds_numel_aligned
    return over_all_ranks and shard.final_location != "nvme" and shard.dtype == parameter.dtype


def close(*, linger: bool) -> None:
    """With `linger`, stay until all ranks' scripts have ended: one of them may yet save."""
    if _exchange:
        _exchange.close(linger)


_calls: Counter[tuple[str, int]] = Counter()


def called_on_all_ranks(call: str, patience: float | None) -> bool:
    """Whether all ranks make this call, found out without a collective. All get the same answer.

    False after `patience` seconds, or when another rank's script has ended. Without a `patience`
    it is half of `launch.timeout`, so that the answer comes before the job counts as hung.
    """
    exchange = current()
    _calls[call, exchange.steps] += 1
    key = f"{call}/{exchange.steps}/{_calls[call, exchange.steps]}"
    deadline = time.monotonic() + (patience or exchange.timeout.total_seconds() / 2)
    present, place.waiting = exchange.store.add(key, 1), patience is None
    while (
        present < exchange.ranks
        and time.monotonic() < deadline
        and not exchange.store.add("ended", 0)
    ):
        if exchange.store.check([f"{key}/verdict"]):
            break
        time.sleep(POLL_SECONDS)
        present = exchange.store.add(key, 0)
    place.waiting = False
    verdict = "all" if present == exchange.ranks else "some"
    return exchange.store.compare_set(f"{key}/verdict", "", verdict) == b"all"
