"""Lets one rank fetch whole weights while the others are busy elsewhere.

`if rank == 0: save(model)` cannot use a collective: the other ranks never enter it. So each rank
has a thread that watches a queue in the job's store. For each request in turn, these threads form
a gloo group of their own and send their shards to the rank that asked.
"""

import json
import threading
import time
import weakref
from collections import Counter
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import torch

POLL_SECONDS = 0.05
IDLE_POLL_SECONDS = 0.5

_parameters: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


class Exchange:
    def __init__(self, timeout: float) -> None:
        dist = torch.distributed
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        # Holding the default store keeps its server up after destroy_process_group().
        self._default_store = dist.distributed_c10d._get_default_store()
        self.store = dist.PrefixStore("mylaunch/weights", self._default_store.clone())
        self.timeout = timedelta(seconds=timeout)
        self.steps = 0
        self.step_done: Any = None
        self._answer: Future[list[torch.Tensor]] = Future()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="mylaunch-weights", daemon=True)
        self._thread.start()

    def fetch(self, parameters: list[Any]) -> list[torch.Tensor]:
        self._answer = Future()
        request = {"rank": self.rank, "steps": self.steps, "ids": [p.ds_id for p in parameters]}
        self.store.set(f"request/{self.store.add('requests', 1)}", json.dumps(request))
        return self._answer.result()

    def close(self, linger: bool) -> None:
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
        store = torch.distributed.PrefixStore("mylaunch/weights", self._default_store.clone())
        number = 1
        try:
            while not self._stop.is_set():
                if store.check([f"request/{number}"]):
                    self._answer_request(store, number)
                    number += 1
                else:
                    self._stop.wait(IDLE_POLL_SECONDS)
        except Exception as error:  # a peer or the store is gone, and the job is ending
            if not self._answer.done():
                self._answer.set_exception(error)

    def _answer_request(self, store: Any, number: int) -> None:
        request = json.loads(store.get(f"request/{number}"))
        # A slower rank may still be in the optimizer step that the asking rank has finished.
        while self.steps < request["steps"] or any(i not in _parameters for i in request["ids"]):
            if self._stop.wait(POLL_SECONDS):
                return
        dist = torch.distributed
        group = dist.ProcessGroupGloo(
            dist.PrefixStore(f"group/{number}", store), self.rank, self.ranks, self.timeout
        )
        wholes = [self._send(_parameters[i], group, request["rank"]) for i in request["ids"]]
        group.barrier().wait()
        if request["rank"] == self.rank:
            self._answer.set_result(wholes)

    def _send(self, parameter: Any, group: Any, receiver: int) -> Any:
        shard = self._on_cpu(parameter.ds_tensor.detach())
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

    def _on_cpu(self, shard: torch.Tensor) -> torch.Tensor:
        if not shard.is_cuda:
            return shard.cpu()
        # The default stream may be held by a barrier that waits for the asking rank.
        with torch.cuda.stream(stream := torch.cuda.Stream(shard.device)):
            if self.step_done is not None:
                stream.wait_event(self.step_done)
            return shard.cpu()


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
        _exchange.steps += 1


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
    present = exchange.store.add(key, 1)
    while (
        present < exchange.ranks
        and time.monotonic() < deadline
        and not exchange.store.add("ended", 0)
    ):
        if exchange.store.check([f"{key}/verdict"]):
            break
        time.sleep(POLL_SECONDS)
        present = exchange.store.add(key, 0)
    verdict = "all" if present == exchange.ranks else "some"
    return exchange.store.compare_set(f"{key}/verdict", "", verdict) == b"all"
