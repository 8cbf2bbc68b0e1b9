"""Lets one rank fetch or write whole weights while the others are busy elsewhere.

`if rank == 0: save(model)` cannot use a collective: the other ranks never enter it. So each rank
has a thread that watches a queue in the job's store. For each request in turn, these threads send
their shards to the rank that asked, or take a new value from it, in a gloo group of their own.
"""

import atexit
import contextlib
import json
import queue
import threading
import time
import weakref
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any

import torch

from .. import console
from ..errors import MylaunchError
from ..runtime import ranks, running_time
from . import shard_writes, side_group, side_stream
from .side_stream import collectives

POLL_SECONDS = 0.05
BROKEN = "broken"

_parameters: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
# A rank that has let go of a weight keeps its shard until all have: another may yet save it.
_shards: dict[int, torch.Tensor] = {}
# By name, each engine's gradients: another thing that a rank may read alone.
sources: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()
_dropped: "queue.SimpleQueue[int | None]" = queue.SimpleQueue()


@dataclass
class Place:
    """How far this rank's script has come since the weights last changed."""

    # Forwards, backwards, steps and gathers that it has begun, and whether it is in one now.
    calls: int = 0
    busy: bool = False
    # It has ended, or does nothing until all ranks have come.
    waiting: bool = False
    # The meeting at which it waits for all ranks.
    meeting: str | None = None
    # The calls of sharded models that it has made with the others, and whether it is in a lone one.
    forwards: int = 0
    is_alone: bool = False

    def mark(self, *, busy: bool) -> None:
        if not busy:
            side_stream.note_use()
        with _counting:
            self.calls += busy and not self.is_alone
            self.busy = busy
        if busy and _exchange:
            _exchange.await_write()


place = Place()
_counting = threading.Lock()


class Exchange:
    def __init__(self, timeout: float) -> None:
        dist = torch.distributed
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        self.store = ranks.side_store("weights")
        # The thread that serves has a connection of its own, since it blocks in it.
        self._queue = dist.PrefixStore(
            "mylaunch/weights", dist.distributed_c10d._get_default_store().clone()
        )
        self._link: Future[Any] = Future()
        self.launch_timeout = timeout
        # How often the weights have changed, by a step or a write.
        self.steps = 0
        self._answer: Future[list[Any]] = Future()
        self._pushed: Any = None
        self._transfers = 0
        self._roll_call: dict[str, Any] | None = None
        # Whether this rank takes part in the write that follows that many changes.
        self._takes_part: dict[int, bool] = {}
        # The write that this rank has passed, by the changes before it, and must not overtake.
        self._awaited: int | None = None
        self._stop = threading.Event()
        self._threads = [
            threading.Thread(target=work, name="mylaunch-weights", daemon=True)
            for work in (self._serve, self._report_dropped)
        ]
        for thread in self._threads:
            thread.start()
        atexit.register(self.close, linger=False)
        with ranks.waiting():
            is_late = not wait([self._link], side_group.CONNECT_SECONDS + 5).done
        problem = side_group.dead("no answer") if is_late else self._link.exception()
        if problem and ranks.is_first_to("find the link dead"):
            console.warn(str(problem))

    @property
    def timeout(self) -> float:
        return max(self.launch_timeout, ranks.asked_timeout)

    def fetch(self, parameters: list[Any]) -> list[torch.Tensor]:
        return self._ask(kind="fetch", ids=[p.ds_id for p in parameters])

    def fetch_pieces(self, source: str, number: int, version: int, lengths: list[int]) -> Any:
        """All ranks' pieces in a row, or None if a rank no longer has that version of its own."""
        return self._ask(kind="pieces", source=source, id=number, version=version, lengths=lengths)[
            0
        ]

    def push(self, parameter: Any, whole: torch.Tensor) -> None:
        self._pushed = whole.detach().to("cpu", parameter.ds_tensor.dtype)
        ids, shape = [parameter.ds_id], list(whole.shape)
        self._ask(kind="push", ids=ids, shape=shape, collectives=collectives())

    def _ask(self, **request: Any) -> list[torch.Tensor]:
        """Waits for as long as weights keep arriving."""
        if self._link.done():
            self._link.result()
        answer: Future[list[Any]] = Future()
        self._answer = answer
        self._request(**request)
        transfers, since = self._transfers, running_time.now()
        while not wait([answer], timeout=0.5).done:
            if self.store.check([BROKEN]):
                raise MylaunchError(self.store.get(BROKEN).decode())
            if transfers != self._transfers:
                transfers, since = self._transfers, running_time.now()
            if running_time.now() - since > self.timeout:
                raise MylaunchError(
                    f"Another rank has not sent its shards for {self.timeout:g} s (launch.timeout)."
                )
        self._answer = Future()  # or it would hold on to the weights
        return answer.result()

    def ask_who_has_passed(self, meeting: str, *, can_go_alone: bool) -> None:
        """Have each rank say so if it has gone on to something that needs this rank."""
        counts = {"calls": place.calls, "forwards": place.forwards, "collectives": collectives()}
        self._request(kind="passed", meeting=meeting, can_go_alone=can_go_alone, **counts)

    def come_to_write(self) -> str | None:
        """The store's key for the next write. None if this rank was counted as having passed it."""
        return f"write/{self.steps}" if self._takes_part.setdefault(self.steps, True) else None

    def call_the_roll(self) -> None:
        """Have each rank say so, once it is past the point where it could join this write."""
        self._request(kind="roll call", calls=place.calls, collectives=collectives())

    def await_write(self) -> None:
        """On a GPU a collective does not hold the host, which could go on to gather old shards."""
        since = running_time.now()
        while self._awaited == self.steps and running_time.now() - since < self.timeout:
            time.sleep(POLL_SECONDS / 10)
        self._awaited = None

    def changed(self) -> None:
        place.calls = place.forwards = 0
        self._takes_part.pop(self.steps - 1, None)
        self.steps += 1

    def _request(self, **request: Any) -> None:
        request |= {"rank": self.rank, "steps": self.steps}
        self.store.set(f"request/{self.store.add('requests', 1)}", json.dumps(request))

    def close(self, linger: bool) -> None:
        if self._stop.is_set():
            return
        if linger:
            side_stream.note_wait()
        place.waiting = True
        if linger:
            self._wait_for_all("ended")
        self._stop.set()
        _dropped.put(None)
        # A daemon thread that wakes inside torch's C++ while Python shuts down aborts the process.
        with contextlib.suppress(torch.distributed.DistError):
            self._request(kind="wake")
        for thread in self._threads:
            thread.join(timeout=2)
        if linger and self.rank:
            self.store.add("left", 1)
        elif linger:  # rank 0 may host the store, so it leaves last
            self._wait_for_all("left")

    def _wait_for_all(self, key: str) -> None:
        self.store.add(key, 1)
        while self.store.add(key, 0) < self.ranks:
            time.sleep(POLL_SECONDS)

    def _serve(self) -> None:
        store, number, last_request = self._queue, 1, 0.0
        try:
            links = torch.distributed.PrefixStore("group", store)
            self._link.set_result(side_group.connect(links, self.rank, self.ranks))
        except MylaunchError as error:
            self._link.set_exception(error)
        try:
            while not self._stop.is_set():
                key = f"request/{number}"
                if self._roll_call and not store.check([key]):
                    self._answer_roll_call(store)
                    # The write follows at once, and a loop over all weights makes many.
                    self._stop.wait(min((time.monotonic() - last_request) / 4, POLL_SECONDS))
                    continue
                store.wait([key], ranks.NEVER)
                if not self._stop.is_set():
                    request = json.loads(store.get(key))
                    if self._is_last_at(f"{key}/read"):
                        store.delete_key(key)
                    self._answer_request(request, store)
                number, last_request = number + 1, time.monotonic()
        except Exception as error:  # as a rule a peer or the store is gone, and the job is ending
            with contextlib.suppress(torch.distributed.DistError):
                store.compare_set(BROKEN, "", f"Rank {self.rank} cannot pass on weights: {error}")

    def _report_dropped(self) -> None:
        """Not in the finalizer itself, which may run in the middle of another call to the store."""
        with contextlib.suppress(torch.distributed.DistError):
            while (first := _dropped.get()) is not None:
                ids = [first, *(_dropped.get() for _ in range(_dropped.qsize()))]
                if None in ids:
                    return
                if by_all := [i for i in ids if self._is_last_at(f"dropped/{i}")]:
                    self._request(kind="forget", ids=by_all)

    def _is_last_at(self, key: str) -> bool:
        """Each rank asks once. The last one deletes the count."""
        is_last = self.store.add(key, 1) == self.ranks
        return is_last and self.store.delete_key(key)

    def _answer_roll_call(self, store: Any) -> None:
        call = self._roll_call
        if call is None or call["steps"] != self.steps:
            self._roll_call = call if call and call["steps"] > self.steps else None
            return
        is_held_up = place.calls > call["calls"] and not place.busy and side_stream.is_in_use()
        with _counting:
            is_busy = is_held_up or (place.busy and place.calls > call["calls"])
            if not (is_busy or place.waiting or collectives() > call["collectives"]):
                return
            self._roll_call = None
            if self._takes_part.setdefault(call["steps"], False):
                return
            self._awaited = None if is_busy else call["steps"]
        if is_busy:
            store.add(f"write/{call['steps']}/busy", 1)
        store.add(f"write/{call['steps']}/passed", 1)

    def _answer_request(self, request: dict[str, Any], store: Any) -> None:
        if request["kind"] == "roll call":
            self._roll_call = request
        elif request["kind"] == "passed":
            if self._has_passed(request):
                store.set(f"{request['meeting']}/passed", "")
        elif request["kind"] == "forget":
            for number in request["ids"]:
                _shards.pop(number, None)
        elif request["kind"] == "pieces":
            self._send_piece(request)
        elif request["kind"] != "wake":
            self._transfer(request)

    def _has_passed(self, question: dict[str, Any]) -> bool:
        if question["can_go_alone"]:
            if self.steps < question["steps"]:  # its counts are still those of the step before
                return False
            if place.meeting not in (None, question["meeting"]):
                return True
        went_on = place.busy and place.calls > question["calls"]
        went_on |= place.forwards > question["forwards"] or collectives() > question["collectives"]
        return (went_on or ranks.waited > self.launch_timeout / 4) and not place.waiting

    def _transfer(self, request: dict[str, Any]) -> None:
        # A slower rank may still be in the optimizer step that the asking rank has finished.
        while self.steps < request["steps"] or any(i not in _shards for i in request["ids"]):
            if self._stop.wait(POLL_SECONDS / 10):
                return
        transfer, wholes = self._send if request["kind"] == "fetch" else self._take, []
        group = self._link.result()
        for number in request["ids"]:
            wholes.append(transfer(number, group, request))
            self._transfers += 1
        if request["kind"] == "push":
            group.barrier().wait()
        if request["rank"] == self.rank:
            self._answer.set_result(wholes)

    def _send_piece(self, request: dict[str, Any]) -> None:
        source, lengths, group = sources[request["source"]], request["lengths"], self._link.result()
        while not source.has_reached(request["version"]):
            if self._stop.wait(POLL_SECONDS / 10):
                return
        piece = source.piece_for_a_reader(request["id"], request["version"])
        # The last element says whether the others are valid.
        messages = [
            torch.zeros(n + 1, dtype=torch.float32, device="cpu")
            for n in (lengths if self.rank == request["rank"] else [lengths[self.rank]])
        ]
        own = messages[self.rank if self.rank == request["rank"] else 0]
        if piece is not None:
            own[:-1], own[-1] = piece, 1
        if self.rank != request["rank"]:
            group.send([own], request["rank"], 0).wait()
            return
        peers = set(range(self.ranks)) - {self.rank}
        for transfer in [group.recv([messages[peer]], peer, 0) for peer in peers]:
            transfer.wait()
        is_valid = all(message[-1] for message in messages)
        self._answer.set_result([torch.cat([m[:-1] for m in messages]) if is_valid else None])

    def _take(self, number: int, group: Any, request: dict[str, Any]) -> None:
        if self.rank == request["rank"]:
            whole, self._pushed = self._pushed.contiguous(), None
        else:
            whole = _shards[number].new_empty(request["shape"], device="cpu")
        group.broadcast(whole, request["rank"]).wait()
        if (parameter := _parameters.get(number)) is not None:
            with side_stream.entered(parameter.device, writer_at=request["collectives"]):
                shard_writes.write(parameter, whole)
        self.changed()

    def _send(self, number: int, group: Any, request: dict[str, Any]) -> Any:
        with side_stream.entered(shard(number).device):
            own = shard(number).detach().cpu()
        if self.rank != request["rank"]:
            return group.send([own], request["rank"], 0).wait()
        # Not torch.empty, which an open zero.Init has replaced.
        whole = own.new_empty((self.ranks, own.numel()))
        whole[self.rank] = own
        peers = set(range(self.ranks)) - {self.rank}
        for transfer in [group.recv([whole[peer]], peer, 0) for peer in peers]:
            transfer.wait()
        return without_padding(whole, _parameters[number])


def shard(number: int) -> torch.Tensor:
    parameter = _parameters.get(number)
    return _shards[number] if parameter is None else parameter.ds_tensor


def without_padding(shards: torch.Tensor, parameter: Any) -> torch.Tensor:
    whole = shards.view(-1)[: parameter.ds_numel].view(parameter.ds_shape).to(parameter.dtype)
    # safetensors refuses a tensor that covers only part of its storage.
    return whole if whole.numel() == shards.numel() else whole.clone()


_exchange: Exchange | None = None
_has_shards = False


def offer(parameter: Any, timeout: float) -> None:
    """Make a new ZeRO-3 parameter's shard available to the other ranks."""
    global _has_shards
    _parameters[parameter.ds_id], _shards[parameter.ds_id] = parameter, parameter.ds_tensor
    weakref.finalize(parameter, _dropped.put, parameter.ds_id).atexit = False
    side_stream.note_write()
    _has_shards = True
    start(timeout)


def start(timeout: float) -> None:
    """On all ranks."""
    global _exchange
    _exchange = _exchange or Exchange(timeout)


def is_running() -> bool:
    return _exchange is not None


def serving() -> bool:
    """Whether this job has sharded weights."""
    return _has_shards


def current() -> Exchange:
    assert _exchange, "only called when weights or gradients are sharded"
    return _exchange


def weights_changed() -> None:
    if _exchange:
        side_stream.note_write()
        _exchange.changed()


def can_fetch(parameter: Any) -> bool:
    shard = parameter.ds_tensor
    over_all_ranks = shard.ds_numel * current().ranks == parameter.ds_numel_aligned
    # `model.to(dtype)` casts only the placeholder. A quantized shard is no longer of floats.
    is_plain = shard.is_floating_point() or shard.dtype == parameter.dtype
    return over_all_ranks and shard.final_location != "nvme" and is_plain


def close(*, linger: bool) -> None:
    """With `linger`, stay until all ranks' scripts have ended: one of them may yet save."""
    if _exchange:
        _exchange.close(linger)
